"""The figures, against a server of known timings. A busy machine adds time, so most bounds are lower ones."""

import time
from dataclasses import replace

import pytest

from loadgen.clients import connect
from loadgen.errors import LoadError
from loadgen.load.config import LoadConfig
from loadgen.load.driver import run_workload
from loadgen.load.experiment import next_rate, run_experiment
from loadgen.load.results import gather
from loadgen.load.summary import Targets, summarise
from loadgen.workload.plan import chat_workload
from loadgen.workload.tokens import TokenCounter
from tests.router.api.harness import serving
from tests.support.mock_server import Mock, event

DONE = b"data: [DONE]\n\n"
both_apis = pytest.mark.parametrize("api", ["url", "grpc_url"])


def text(piece, **fields):
    return event(choices=[{"text": piece, **fields}])


async def steps_of(url, counter, **settings):
    config = LoadConfig(**{"url": url, "prompt_tokens": "20", "output_tokens": "4", **settings})
    async with connect(url, timeout_s=config.timeout) as client:
        return config, await run_experiment(config, client, counter)


async def measure(url, counter, **settings):
    _, (step,) = await steps_of(url, counter, **settings)
    return step


@both_apis
async def test_the_standard_workload_is_counted_exactly(mock, words, api):
    workload = chat_workload(words, seed=3)
    async with connect(getattr(mock, api)) as client:
        assert (client.model, client.context) == ("mock", 4096)
        summary = summarise(await run_workload(client, workload, concurrency=4))
    assert (summary["requests"], summary["failed"]) == (48, 0)
    assert summary["output_tokens"] == sum(turn.output_tokens for turn in workload.turns)
    assert summary["prompt_tokens"] == sum(turn.prompt_tokens for turn in workload.turns)
    assert sorted(mock.prompts) == sorted(workload.prompts())
    assert mock.peak <= 4


@pytest.mark.parametrize("scheme", ["http", "grpc"])
@pytest.mark.parametrize("chat", [False, True])
async def test_batons_own_router_is_understood(words, scheme, chat):
    async with serving() as server:
        server.backend.play([70, 71, 72])
        url = f"{scheme}://127.0.0.1:{getattr(server.listeners, f'{scheme}_port')}"
        workload = replace(chat_workload(words, requests=2, prompt_tokens="2", output_tokens="3"), chat=chat)
        async with connect(url) as client:
            summary = summarise(await run_workload(client, workload, concurrency=1))
            assert client.context and (await client.status()).workers[1].kv_pages_held == 41
    assert (summary["failed"], summary["output_tokens"], len(server.backend.streams)) == (0, 6, 2)
    assert summary["stage_ms"]["queue"]["p50"] == 250


@both_apis
async def test_latencies_follow_the_server(mock, words, api):
    mock.ttft_s, mock.itl_s = 0.2, 0.03
    summary = (await measure(getattr(mock, api), words, requests=4, output_tokens="21")).summary
    assert 200 <= summary["ttft_ms"]["p50"] <= summary["e2e_ms"]["p50"] - 300
    assert 15 <= summary["itl_ms"]["p50"] < 200
    assert 15 <= summary["tpot_ms"]["p50"] < 200
    assert summary["e2e_ms"]["p50"] >= 800
    assert summary["output_tokens_per_s"] <= 84 / 0.8
    assert summary["stage_ms"]["prefill"]["p50"] == 200


async def test_an_overloaded_server_shows_growing_latency(words):
    async with Mock(ttft_s=0.2, slots=1).serve() as mock:
        step = await measure(mock.url, words, requests=10, rate=20, arrivals="constant")
    records = step.run.records
    assert sorted(record.scheduled for record in records) == pytest.approx(
        [n / 20 for n in range(10)], abs=1e-6
    )
    assert all(record.ended >= 0.2 * served for served, record in enumerate(records, 1))
    assert step.summary["ttft_ms"]["max"] >= 2000 - 450
    assert mock.peak >= 5  # arrivals did not wait for answers
    assert max(sample["waiting/prefill"] for sample in step.run.samples.items) >= 1


async def test_a_cap_on_an_open_loop_does_not_hide_the_wait(mock, words):
    mock.ttft_s = 0.1
    summary = (await measure(mock.url, words, requests=5, rate=1000, concurrency=1)).summary
    assert mock.peak == 1 and summary["ttft_ms"]["max"] >= 490
    assert any("--concurrency" in note for note in summary["notes"])


async def test_the_clients_own_lag_is_counted_and_shown(mock, words):
    mock.fault = lambda _: time.sleep(0.6) if mock.served == 0 else None  # stalls the loop that both share
    workload = chat_workload(words, requests=3, output_tokens="2").arriving_at([0, 0.4, 0.4])
    async with connect(mock.url) as client:
        summary = summarise(await run_workload(client, workload))
    assert summary["ttft_ms"]["p50"] >= summary["client_lag_ms"]["p50"] >= 200
    assert any("client was busy" in note for note in summary["notes"])


@both_apis
async def test_the_server_sees_all_300_streams(words, api):
    async with Mock(gather=300).serve() as mock:
        step = await measure(getattr(mock, api), words, requests=300, concurrency=300, timeout=30)
    assert (mock.peak, step.summary["failed"]) == (300, 0)


async def test_tokens_come_from_usage_not_from_chunks(mock):
    usage = event(choices=[], usage={"prompt_tokens": 5, "completion_tokens": 7})
    mock.script = [text("abc"), text("de"), text("fg", finish_reason="length"), usage, DONE]
    step = await measure(mock.url, TokenCounter(), requests=1)
    assert (step.summary["output_tokens"], step.summary["prompt_tokens"]) == (7, 5)
    assert len(step.run.records[0].chunks) == 3


async def test_without_usage_the_tokenizer_counts_and_the_result_says_so(mock, words):
    mock.script = [text("a b c"), text(" d e"), text(" f g", finish_reason="length")]
    summary = (await measure(mock.url, words, requests=1)).summary
    assert (summary["output_tokens"], summary["failed"]) == (7, 0)
    assert any("no usage" in note for note in summary["notes"])


async def test_the_role_chunk_is_not_the_first_token(mock, words):
    role, word = ({"delta": delta} for delta in ({"role": "assistant", "content": ""}, {"content": "Hi"}))
    mock.script = [event(choices=[role]), 0.3, event(choices=[word]), 0.6, DONE]
    summary = (await measure(mock.url, words, requests=1, chat=True)).summary
    assert 300 <= summary["ttft_ms"]["p50"] <= summary["e2e_ms"]["p50"] - 200


async def test_events_may_be_split_anywhere_and_end_in_crlf(mock, words):
    stream = (
        (b": ping\n\n" + text("é 漢") + text(" 🚀") + DONE)
        .replace(b"\n", b"\r\n")
        .replace(b"data: ", b"data:")
    )
    mock.script = [part for byte in stream for part in (bytes([byte]), 0)]
    summary = (await measure(mock.url, words, requests=1)).summary
    assert (summary["failed"], summary["output_tokens"]) == (0, 3)


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ([event(error={"message": "a worker died"}), DONE], "stream_error"),
        ([b'error: {"message": "no slot"}\n\n', DONE], "stream_error"),
        ([text("", finish_reason="abort"), DONE], "stream_error"),
        ([], "truncated"),
        ([0.05, None], "truncated"),
        ([b"data: <html>\n\n"], "bad_response"),
        ([b"data: [1]\n\n"], "bad_response"),
        ([60], "timeout"),
    ],
)
async def test_a_broken_stream_fails_and_counts_against_goodput(mock, words, ending, kind):
    mock.script = [text("fine"), *ending]
    summary = (await measure(mock.url, words, requests=2, timeout=0.2 if kind == "timeout" else 30)).summary
    assert {name: tally["count"] for name, tally in summary["errors"].items()} == {kind: 2}
    assert (summary["failed"], summary["output_tokens"], summary["goodput_per_s"]) == (2, 0, 0)
    assert summary["ttft_ms"]["p50"] is None


@pytest.mark.parametrize(
    ("api", "kinds"),
    [
        ("url", {"stream_error", "truncated", "http_429"}),
        ("grpc_url", {"grpc_unavailable", "truncated", "grpc_resource_exhausted"}),
    ],
)
async def test_errors_are_told_apart(mock, words, api, kinds):
    faults = ["error", "close", "busy", None]
    mock.fault = lambda _: faults.pop()
    summary = (await measure(getattr(mock, api), words, requests=4, slo_ttft_ms=0, slo_tpot_ms=0)).summary
    assert set(summary["errors"]) == kinds
    assert summary["good_fraction"] == 0.25


async def test_goodput_needs_every_target(mock, words):
    mock.ttft_s, mock.itl_s = 0.05, 0.05
    run = (await measure(mock.url, words, requests=2, output_tokens="8")).run
    loose = Targets(60_000, 60_000, 60_000)
    assert summarise(run, loose)["good_fraction"] == 1
    for tight in ({"ttft_ms": 40}, {"tpot_ms": 5}, {"e2e_ms": 300}):
        assert summarise(run, replace(loose, **tight))["good_fraction"] == 0


async def test_a_chat_carries_its_history(mock, words):
    step = await measure(mock.url, words, requests=3, turns=3, think_time=0.05)
    first, second, third = (body["messages"] for body in mock.bodies)
    assert [message["role"] for message in third] == ["user", "assistant"] * 2 + ["user"]
    assert (third[:1], third[:3]) == (first, second)
    assert [record.prompt_tokens for record in step.run.records] == [20, 44, 68]
    assert step.run.records[1].sent - step.run.records[0].ended >= 0.049


async def test_a_sweep_brackets_the_capacity_with_new_prompts_at_each_step(words):
    async with Mock().serve() as mock:
        mock.fault = lambda _: "error" if 20 <= mock.served < 30 else None  # the third step fails
        config, steps = await steps_of(
            mock.url,
            words,
            sweep=True,
            sweep_steps=4,
            rate=50,
            requests=10,
            slo_ttft_ms=60_000,
            slo_tpot_ms=0,
        )
    result, _ = gather(config, steps, "mock", None, [], "sweep")
    assert [step.outline["offered_rate"] for step in steps] == pytest.approx([50, 100, 200, 141.42], abs=0.01)
    assert (result["sweep"]["max_rate"], result["sweep"]["failing_rate"]) == pytest.approx(
        (141.42, 200), abs=0.01
    )
    assert len({tuple(prompt.split()[:12]) for prompt in mock.prompts}) == 40


@pytest.mark.parametrize("capacity", [0.07, 1, 37])
def test_the_search_ends_within_a_tenth_of_the_capacity(capacity):
    verdicts, rate = {}, 1.0
    while rate:
        verdicts[rate] = rate <= capacity
        rate = next_rate(verdicts)
    assert capacity / 1.1 <= max(rate for rate, passed in verdicts.items() if passed) <= capacity
    assert len(verdicts) <= 10


async def test_warming_up_uses_other_prompts_and_is_not_measured(mock, words):
    step = await measure(mock.url, words, requests=4, warmup=3)
    assert (step.summary["requests"], len(set(mock.prompts))) == (4, 7)


@both_apis
async def test_the_key_is_sent_and_a_refusal_is_explained(mock, api):
    mock.api_key = "secret"
    async with connect(getattr(mock, api), api_key="secret") as client:
        assert client.model == "mock"
    with pytest.raises(LoadError, match="refused the API key"):
        async with connect(getattr(mock, api), api_key="wrong"):
            pass


@pytest.mark.parametrize(
    "url", ["localhost:8000", "ftp://127.0.0.1", "grpc://127.0.0.1", "http://127.0.0.1:x"]
)
async def test_a_malformed_url_is_refused(url):
    with pytest.raises(LoadError, match="not a URL"):
        async with connect(url):
            pass
