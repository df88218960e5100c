"""The prefix cache as clients see it. The real model's answers from it are checked with each topology."""

import random

from tests.support.checkpoints import reference_tokens
from tests.support.live import fresh_salt, greedy

KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4
TEXT = random.Random(0).choices(range(256), k=400)


def test_only_what_a_worker_lacks_is_computed_and_sent(tiny_cluster, tiny_model):
    """With two workers in each pool, this also needs the router to go back to those that hold the prefix."""
    salt = fresh_salt()
    for prompt, cached in ((TEXT[:200], 0), (TEXT[:200], 192), (TEXT[:100] + TEXT[300:], 96), (TEXT, 192)):
        computed = tiny_cluster.rise("baton_prefill_tokens_total")
        moved = tiny_cluster.rise("baton_kv_transfer_bytes_total")
        response = tiny_cluster.grpc.Complete(greedy(prompt, 5, salt))
        tiny_cluster.assert_clean()
        assert list(response.token_ids) == reference_tokens(tiny_model, prompt, 5)
        lacking = len(prompt) - cached
        kv_bytes = lacking * KV_BYTES_PER_TOKEN
        assert response.usage.cached_tokens == cached
        assert (computed(awaiting=lacking), moved(awaiting=kv_bytes)) == (lacking, kv_bytes)


def test_salts_keep_tenants_apart(tiny_cluster):
    prompt, ours, theirs = TEXT[::-1][:100], fresh_salt(), fresh_salt()

    def cached_tokens(**salt):
        answer = tiny_cluster.openai.completions.create(
            model=tiny_cluster.model, prompt=prompt, max_tokens=3, extra_body={"ignore_eos": True, **salt}
        )
        tiny_cluster.assert_clean()
        return answer.usage.prompt_tokens_details.cached_tokens

    tenants = [{"cache_salt": ours}, {"cache_salt": theirs}, {}]
    assert [cached_tokens(**tenant) for tenant in tenants] == [0, 0, 0]
    assert [cached_tokens(**tenant) for tenant in tenants] == [96, 96, 96]
