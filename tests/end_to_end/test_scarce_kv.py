"""Real clusters whose KV is scarce, or whose prefill worker is busy with one very long prompt.

The tests compare the order of events, and never times.
"""

from tests.support.bare import Bare
from tests.support.live import concurrently, eventually, frozen, greedy, tokens_of


def flowing(cluster, prompt_ids, max_tokens):
    """Starts a stream and waits until it is decoding. Returns it, and how many tokens have been read."""
    stream = cluster.grpc.Generate(greedy(prompt_ids, max_tokens))
    return stream, len(next(stream).token_ids) + len(next(stream).token_ids)


def test_a_prompt_that_nearly_fills_the_free_pages_stops_no_stream(long_context_model):
    # The prefill worker is held frozen, as if the prompt took long, so the watchdog must be slow.
    with Bare(long_context_model, time_scale=4, kv_tokens=4096, disaggregate="always") as cluster:
        streams = concurrently(lambda number: flowing(cluster, [number] * 8, 500), range(4))
        with frozen(cluster.workers("prefill")[0]["pids"][0]):
            large = cluster.grpc.Complete.future(greedy([9] * 2800, 2))
            assert [read + len(tokens_of(stream)) for stream, read in streams] == [500] * 4
            assert not large.done()
        assert len(large.result().token_ids) == 2
        assert (
            cluster.metric("baton_preemptions_total") == cluster.metric("baton_request_migrations_total") == 0
        )
        cluster.assert_clean()


def test_prompts_go_to_the_decode_worker_that_has_room(long_context_model):
    with Bare(long_context_model, time_scale=1, decode=2, kv_tokens=65_536) as cluster:
        large, _ = flowing(cluster, [1] * 2600, 62_900)
        small, _ = flowing(cluster, [2] * 20, 30_000)
        answers = concurrently(lambda length: cluster.over_grpc([3] * length, 100), [2000, 10])
        assert list(map(len, answers)) == [100, 100]
        assert [worker["running"] for worker in cluster.workers("decode")] == [1, 1]
        assert large.cancel() and small.cancel()
        cluster.assert_clean()


def test_short_prompts_are_answered_during_a_prefill_of_100_000_tokens(long_context_model):
    with Bare(long_context_model, time_scale=1, kv_tokens=131_072, disaggregate="always") as cluster:
        long = cluster.grpc.Complete.future(greedy([1] * 100_000, 2))
        eventually(lambda: cluster.metric("baton_prefill_tokens_total"))
        answers = concurrently(lambda number: cluster.over_grpc([number] * 200, 4), range(2, 12))
        assert list(map(len, answers)) == [4] * 10
        assert cluster.metric("baton_prefill_tokens_total") < 100_000 and long.cancel()
        cluster.assert_clean()
