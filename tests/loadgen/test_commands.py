"""`baton load`, `report` and `soak` as processes, and the pages that they write."""

import asyncio
import json
import re
import signal
import socket
from array import array
from xml.etree import ElementTree

import pytest

from loadgen.errors import LoadError
from loadgen.load.config import LoadConfig
from loadgen.load.driver import Run
from loadgen.load.experiment import Step, outline, plan
from loadgen.load.results import gather, read
from loadgen.load.summary import summarise
from loadgen.records import Record
from loadgen.report.load import load_page
from loadgen.report.svg import Line, bar_chart, line_chart, span_chart

HOSTILE = '<script>alert("x")</script>[/bold]\x1b[2J'
SHORT = ("--prompt-tokens", 10, "--output-tokens", 4)


async def finish(process):
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


def summary(tmp_path):
    return json.loads((tmp_path / "out/summary.json").read_text())


def after_requests(mock, number):
    reached = asyncio.Event()
    mock.fault = lambda _: reached.set() if mock.served >= number else None
    return asyncio.wait_for(reached.wait(), 60)


async def test_a_trace_replays_into_results_and_a_report(mock, baton, tmp_path):
    mock.model, mock.context = HOSTILE, 100
    (tmp_path / "t.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,40,8\n1,4000,12\n2,8,8\n")
    flags = (
        "--trace",
        "t.csv",
        "--requests",
        2,
        "--time-scale",
        0.1,
        "--length-scale",
        0.5,
        "--label",
        HOSTILE,
    )
    code, out, _ = await finish(await baton("load", "--url", mock.url + "/v1/", *flags))
    assert code == 0 and "[/bold]" in out and "\x1b" not in out
    result = summary(tmp_path)
    assert [result[key] for key in ("format_version", "requests", "failed", "output_tokens")] == [1, 2, 0, 10]
    assert result["output_tokens_per_s"] > 0 and result["workload"]["clipped"] == 1
    assert all(
        result[name][p] >= 0 for name in ("ttft_ms", "itl_ms", "e2e_ms") for p in ("p50", "p90", "p99")
    )
    assert len((tmp_path / "out/requests.jsonl").read_text().splitlines()) == 2

    assert (await finish(await baton("report", "out", "out")))[0] == 0
    for name in ("out/report.html", "comparison.html"):
        page = (tmp_path / name).read_text()
        assert "<script" not in page and "&lt;script" in page
        assert not re.search(r"\b(src|href)=|url\(|@import", page)
        assert all(title in page for title in ("Time to first token", "Pool sizes", "Request timeline"))


async def test_a_dry_run_sends_nothing(baton, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        code, out, _ = await finish(await baton("load", "--url", url, "--dry-run", "--requests", 7, *SHORT))
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert code == 0 and "70 in all" in out and not (tmp_path / "out").exists()


async def test_a_server_that_is_down_is_one_line(baton):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        code, _, err = await finish(
            await baton("load", "--url", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        )
    assert code == 1 and re.fullmatch(r"baton: cannot reach .*\n", err)


async def test_a_run_with_no_success_is_written_and_fails(mock, baton, tmp_path):
    mock.fault = lambda _: "error"
    code, _, err = await finish(await baton("load", "--url", mock.url, "--requests", 3))
    assert code == 1 and "a worker died" in err and summary(tmp_path)["failed"] == 3


@pytest.mark.parametrize("command", [("load", "--requests", 5000), ("soak", "--duration", "1h")])
async def test_ctrl_c_still_writes_the_report(mock, baton, tmp_path, command):
    mock.itl_s, under_way = 0.01, after_requests(mock, 60)
    process = await baton(*command, "--url", mock.url, *SHORT)
    await under_way
    process.send_signal(signal.SIGINT)
    code, _, err = await finish(process)
    assert code == 130 and "Traceback" not in err
    assert summary(tmp_path)["requests"] > 0
    assert re.search("Interrupted|Unfinished", (tmp_path / "out/report.html").read_text())


async def test_a_soak_exits_by_its_verdict(mock, baton, tmp_path):
    command = (
        "soak",
        "--url",
        mock.grpc_url,
        "--metrics-url",
        f"{mock.url}/metrics",
        "--duration",
        "1s",
        *SHORT,
    )
    code, _, _ = await finish(await baton(*command, "--max-drift", 1000))
    assert code == 0 and summary(tmp_path)["passed"]
    assert summary(tmp_path)["rounds"][0]["memory/decode-1"] == 200e6
    mock.leaked_pages = 2
    code, _, err = await finish(await baton(*command, "--settle", 0.1))
    assert code == 1 and re.search(r"Page leak: .*decode-1 holds 2", err) and not summary(tmp_path)["passed"]


def test_the_report_of_a_long_run_stays_small(words):
    config = LoadConfig()
    run = Run(planned=20_000, duration_s=20_002, output_tokens=60_000)
    for at in range(run.planned):
        stages = dict.fromkeys(("queue", "prefill", "transfer", "decode"), 0.2)
        chunks = array("d", [at + 1, at + 1.5, at + 2])
        run.records.append(Record(at, at, at + 2, chunks, output_tokens=3, stages=stages))
        run.samples.add({"t": at, "waiting/prefill": at % 7, "workers/decode": 1 + at % 2})
    step = Step(outline(config, plan(config, words, None), None), run, summarise(run))
    assert (step.summary["ttft_ms"]["p99"], step.summary["itl_ms"]["p50"]) == (1000, 500)
    assert len(load_page([gather(config, [step], "model", None, [], "long")]).html()) < 150_000


def test_results_of_another_version_are_refused(tmp_path):
    (tmp_path / "summary.json").write_text('{"format_version": 2}')
    with pytest.raises(LoadError, match="format version 2"):
        read(tmp_path)


def test_charts_are_valid_svg_whatever_their_data():
    name = '<b>&"'
    charts = [
        line_chart([Line(name, points)], name, name, log_x=True, log_y=True, y_mark=(name, 3))
        for points in ([], [(0, 0)], [(0, 5), (1e-4, 5), (1e7, 0)])
    ]
    charts += [span_chart([[(name, 0, 1)], []], {name: "red"}, name), bar_chart({name: 0}, name)]
    for chart in charts:
        assert name in "".join(ElementTree.fromstring(chart).itertext())
