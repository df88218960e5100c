"""`baton load` and `baton report`, from their flags to the files that they write."""

import json
import re
import signal
import socket

import pytest

HOSTILE = '<script>alert("x")</script>[/bold]\x1b[2J'
SHORT = ("--prompt-tokens", 10, "--output-tokens", 4)


async def test_a_trace_replays_into_results_and_a_report(mock, baton, summary, tmp_path):
    mock.model, mock.context = HOSTILE, 100
    (tmp_path / "t.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,40,8\n1,4000,12\n2,8,8\n")
    flags = "--trace", "t.csv", "--requests", 2, "--time-scale", 0.1, "--length-scale", 0.5
    code, out, _ = await baton("load", "--url", mock.url + "/v1/", *flags, "--label", HOSTILE)
    assert code == 0 and "[/bold]" in out and "\x1b" not in out
    result = summary()
    assert [result[key] for key in ("format_version", "requests", "failed", "output_tokens")] == [1, 2, 0, 10]
    assert result["output_tokens_per_s"] > 0 and result["workload"]["clipped"] == 1
    assert all(
        result[name][p] >= 0 for name in ("ttft_ms", "itl_ms", "e2e_ms") for p in ("p50", "p90", "p99")
    )
    rows = map(json.loads, (tmp_path / "out/requests.jsonl").read_text().splitlines())
    assert (
        sorted(row["request_id"] for row in rows) == sorted(mock.request_ids) and len(mock.request_ids) == 2
    )
    assert result["server"]["settings"] == {"max_queue": "7"}
    assert mock.decode_worker in [worker["id"] for worker in result["server"]["workers"]]

    assert (await baton("report", "out", "out")).status == 0
    for name in ("out/report.html", "comparison.html"):
        page = (tmp_path / name).read_text()
        assert "<script" not in page and "&lt;script" in page
        assert not re.search(r"\b(src|href)=|url\(|@import", page)
        assert all(title in page for title in ("Time to first token", "Pool sizes", "Request timeline"))


async def test_a_dry_run_sends_nothing(baton, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        code, out, _ = await baton("load", "--url", url, "--dry-run", "--requests", 7, *SHORT)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert code == 0 and "70 in all" in out and not (tmp_path / "out").exists()


async def test_a_server_that_is_down_is_one_line(baton):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        code, _, err = await baton("load", "--url", f"http://127.0.0.1:{unheard.getsockname()[1]}")
    assert code == 1 and re.fullmatch(r"baton: cannot reach .*\n", err)


async def test_a_run_with_no_success_is_written_and_fails(mock, baton, summary):
    mock.fault = lambda _: "error"
    code, _, err = await baton("load", "--url", mock.url, "--requests", 3)
    assert code == 1 and "a worker died" in err and summary()["failed"] == 3


@pytest.mark.parametrize("command", [("load", "--requests", 5000), ("soak", "--duration", "1h")])
async def test_ctrl_c_still_writes_the_report(mock, baton, summary, tmp_path, command):
    mock.itl_s = 0.002
    mock.fault = lambda _: signal.raise_signal(signal.SIGINT) if mock.served == 60 else None
    code, _, err = await baton(*command, "--url", mock.url, *SHORT)
    assert code == 130 and "Traceback" not in err
    assert summary()["requests"] > 0
    assert re.search("Interrupted|Unfinished", (tmp_path / "out/report.html").read_text())


async def test_only_the_flags_that_are_given_override_the_file(mock, baton, summary, tmp_path):
    (tmp_path / "load.yaml").write_text(f"version: 1\nurl: {mock.url}\nrequests: 2\nseed: 5\nchat: on\n")
    assert (await baton("load", "--config", "load.yaml", "--seed", 0, *SHORT)).status == 0
    assert [summary()["config"][key] for key in ("requests", "seed", "chat")] == [2, 0, True]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--timeout", 0), "--timeout must be above 0, not 0.0"),
        (("--warmup", -1), "--warmup must be 0 or more, not -1"),
        (("--seed", -(2**63)), "--seed is too large"),
        (("--rate", 1, "--arrivals", "even"), "--arrivals: choose from poisson, bursty, constant, ramp"),
    ],
)
async def test_a_bad_flag_is_named(baton, flags, message):
    code, _, err = await baton("load", "--dry-run", *flags)
    assert code == 1 and err.startswith(f"baton: {message}")
