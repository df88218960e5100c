"""Rollouts under load, with real workers, routers and control plane but without Ray."""

import shutil
import subprocess
from contextlib import suppress
from itertools import takewhile
from urllib.error import HTTPError

import anthropic
import grpc
import openai
import pytest
from transformers import AutoTokenizer

from cluster.model.checkpoint import weights_fingerprint
from protos.admin_pb2 import RolloutRequest
from protos.admin_pb2_grpc import AdminStub
from tests.support.bare import Bare
from tests.support.checkpoints import EOS_ID, reference_tokens, tiny_checkpoint
from tests.support.live import BATON, eventually, greedy, tokens_of
from tests.support.rollouts import broken_copy, checked_load, two_models

SMALL = {"kv_tokens": 8192, "disaggregate": "always", "time_scale": 0.2}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return two_models(tmp_path_factory.mktemp("models"))


def begin(cluster, model):
    with grpc.insecure_channel(cluster.grpc_url.removeprefix("grpc://")) as channel:
        AdminStub(channel).Rollout(RolloutRequest(model=str(model)))


def reaches(cluster, state):
    def look():
        with suppress(HTTPError):
            return (rollout := cluster.status()["rollout"])["state"] == state and rollout

    return eventually(look)


def weights(cluster):
    return [worker["weights"] for worker in cluster.workers()]


def test_a_broken_checkpoint_changes_nothing_and_a_sound_one_takes_over(models, tmp_path):
    old, new = models
    with Bare(old, places=4, **SMALL) as cluster, checked_load(cluster, old, new) as answers:
        before = cluster.worker_ids()
        command = [*BATON, "rollout", "broken", "--url", cluster.grpc_url]
        broken_copy(new, tmp_path / "broken")
        refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert refused.returncode == 1
        assert "the old model still serves" in refused.stderr and "model.norm.weight" in refused.stderr
        assert "model.norm.weight" in cluster.status()["rollout"]["detail"]
        assert before <= cluster.worker_ids()
        assert answers.orders() == {("old",)}

        assert cluster.baton("rollout", str(new)).endswith("is done\n")
        assert weights(cluster) == [weights_fingerprint(new)] * 2
        assert cluster.status()["model"] == str(new)
        assert cluster.metric("baton_request_migrations_total") == 0
    assert answers.orders() == {("old", "new")}


@pytest.mark.long
@pytest.mark.parametrize(
    ("places", "pools"),
    [
        (2, {}),
        (3, {}),
        (2, {"disaggregate": "auto"}),
        (1, {"colocated": 1}),
        (3, {"workers": 3}),
        (4, {"workers": 3}),
        (3, {"colocated": 3}),
        (4, {"prefill": 2, "decode": 2}),
        (6, {"decode": 3, "routers": 2}),
        (4, {"prefill_tp": 2}),
        (4, {"prefill": "1:2", "decode": "1:2"}),
    ],
    ids=str,
)
def test_no_request_fails_however_little_room_there_is(models, tmp_path, places, pools):
    old, new = models
    with Bare(old, places=places, **SMALL | pools) as cluster, checked_load(cluster, old, new) as answers:
        count = len(cluster.workers())
        begin(cluster, broken_copy(new, tmp_path / "broken"))
        assert "model.norm.weight" in reaches(cluster, "failed")["detail"]
        eventually(lambda: weights(cluster) == [weights_fingerprint(old)] * count)
        answers.wait_for_more()
        begin(cluster, new)
        reaches(cluster, "done")
        eventually(lambda: weights(cluster) == [weights_fingerprint(new)] * count)
    assert answers.orders() == {("old", "new")}


@pytest.mark.long
def test_an_old_stream_is_retried_on_old_weights_after_traffic_has_moved(models, long_context_model):
    with Bare(long_context_model, places=4, **SMALL | {"kv_tokens": 32_768}) as cluster:
        expected = cluster.over_grpc([4, 5], 12_000)
        stream, begun, worker = cluster.begin_decoding(greedy([4, 5], 12_000))
        begin(cluster, models[1])
        reaches(cluster, "draining")
        cluster.stop_control_plane()
        cluster.start_control_plane()
        assert cluster.over_grpc([4, 5], 8) == reference_tokens(models[1], [4, 5], 8)
        cluster.ranks_of(worker)[0].kill()
        assert begun + tokens_of(stream) == expected
        assert cluster.was_retried_from(worker)
        reaches(cluster, "done")
        cluster.assert_clean()


@pytest.mark.long
def test_weights_replaced_in_place_are_refused_with_the_cause_until_they_are_rolled_out(models, tmp_path):
    folder = shutil.copytree(models[0], tmp_path / "model")
    with Bare(folder, places=4, **SMALL) as cluster:
        shutil.copy(tiny_checkpoint(tmp_path / "other", seed=3) / "model.safetensors", tmp_path / "next")
        (tmp_path / "next").replace(folder / "model.safetensors")
        cluster.drain(*cluster.ready_ids("decode"))
        eventually(lambda: "workers fail to start: the weights in" in cluster.baton("status"))
        cluster.baton("rollout", str(folder))
        assert cluster.over_grpc([4, 5], 8) == reference_tokens(tmp_path / "other", [4, 5], 8)
        assert not any(pool["start_failure"] for pool in cluster.status()["pools"])


@pytest.mark.long
def test_pools_that_have_scaled_to_zero_roll_out_and_empty_again(models):
    old, new = models
    with Bare(old, places=4, prefill="0:1", decode="0:1", scale_down_delay=1, **SMALL) as cluster:
        begin(cluster, new)
        reaches(cluster, "done")
        eventually(lambda: not cluster.workers())
        assert cluster.over_grpc([4, 5], 8) == reference_tokens(new, [4, 5], 8)


@pytest.mark.long
def test_every_api_follows_a_model_of_another_family_template_and_context(models, tmp_path):
    shape = {"num_key_value_heads": 4, "num_hidden_layers": 3, "max_position_embeddings": 256}
    new = tiny_checkpoint(tmp_path / "new", "qwen3", seed=4, **shape)
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}[assistant]"
    (new / "chat_template.jinja").write_text(template)
    messages = [{"role": "user", "content": "Who runs the next leg?"}]

    def assert_serves(router, model, context):
        tokenizer = AutoTokenizer.from_pretrained(model)
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = takewhile(lambda token: token != EOS_ID, reference_tokens(model, prompt, 16))
        expected = (str(model), len(prompt), tokenizer.decode(list(answer)).strip())
        asked = {"model": str(models[0]), "extra_body": {"temperature": 0}}
        chat = router.openai.chat.completions.create(messages=messages, max_tokens=16, **asked)
        assert (chat.model, chat.usage.prompt_tokens, chat.choices[0].message.content.strip()) == expected
        response = router.openai.responses.create(input=messages, max_output_tokens=16, **asked)
        assert (response.model, response.usage.input_tokens, response.output_text.strip()) == expected
        with anthropic.Anthropic(base_url=router.http_url, api_key="unused", max_retries=0) as client:
            message = client.messages.create(messages=messages, max_tokens=16, **asked)
            counted = client.messages.count_tokens(model=str(model), messages=messages)
        assert (message.model, counted.input_tokens, message.content[0].text.strip()) == expected
        assert [(card.id, card.max_model_len) for card in router.openai.models.list()] == [
            (str(model), context)
        ]

    with Bare(models[0], places=4, routers=2, **SMALL) as cluster:
        assert_serves(cluster, models[0], 2048)
        begin(cluster, new)
        reaches(cluster, "done")
        cluster.restart_router(cluster.routers[1])
        for router in cluster.routers:
            assert_serves(router, new, 256)
            with pytest.raises(openai.BadRequestError, match="256"):
                router.openai.completions.create(model=str(new), prompt=[4] * 300)
