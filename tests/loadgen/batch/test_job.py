"""A job against a server that misbehaves on request."""

import asyncio
import signal
import sys

import pytest

from loadgen.batch.job import TRIES, Job, Options
from loadgen.batch.journal import open_journal
from loadgen.batch.pace import LEAST_OPEN
from loadgen.batch.source import open_source
from loadgen.clients import connect
from loadgen.clients.local_cluster import free_ports
from loadgen.errors import LoadError
from tests.loadgen.batch.jobs import read_rows, request, text_of, write_lines


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(echo, tmp_path, out):
    async def run(lines, show=lambda _: None, **options):
        path = write_lines(
            tmp_path / "in.jsonl", map(request, range(lines)) if isinstance(lines, int) else lines
        )
        with open_source(path) as source, open_journal(out, source, options.get("model")) as journal:
            async with connect(echo.url) as client:
                await Job(source, journal, client, Options(**options)).run(show)
        return read_rows(out)

    return run


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def assert_answered(rows, count):
    assert [(row["custom_id"], row["error"], text_of(row)) for row in rows] == [
        (f"id-{number}", None, f"ROW {number}") for number in range(count)
    ]


async def test_each_line_gets_an_answer_or_its_own_error(run, echo):
    echo.fault = lambda body: 400 if body["prompt"] == "row 2" else None
    good, broken, refused, unknown, again, unnamed = await run(
        [
            request(0, stream=True, stream_options={}, service_tier="auto", seed=3),
            b"{",
            request(2),
            request(3, model="another"),
            request(0),
            request(5, model=None),
        ]
    )
    assert good["response"] | {"body": None} == {"status_code": 200, "request_id": "cmpl-1", "body": None}
    assert (text_of(good), text_of(unnamed)) == ("ROW 0", "ROW 5")
    assert {"model": "mock", "prompt": "row 0", "seed": 3, "service_tier": "flex"} in echo.bodies
    assert len(echo.bodies) == 4
    assert (broken["response"], broken["error"]["line"], again["custom_id"]) == (None, 2, None)
    assert refused["error"] == {"code": "http_400", "message": "line 3: it went wrong (HTTP 400)", "line": 3}
    assert (refused["custom_id"], unknown["response"]["status_code"]) == ("id-2", 404)


async def test_a_file_for_another_model_needs_its_name_replaced(run):
    lines = [request(0, model="gpt-4o")]
    with pytest.raises(LoadError, match="serves mock, not gpt-4o: --model"):
        await run(lines)
    assert_answered(await run(lines, model="mock"), 1)


@pytest.mark.parametrize("odd", [0, 99])
async def test_one_row_for_another_model_among_rows_that_name_none_is_one_error_row(run, odd):
    rows = await run([request(number, model="gpt-4o" if number == odd else None) for number in range(100)])
    assert len(rows) == 100
    assert [(row["line"], row["error"]["code"]) for row in rows if row["error"]] == [(odd + 1, "http_404")]


@pytest.mark.parametrize(
    ("named", "served"),
    [(["a", None, None], None), (["a", "b", "b"], "b"), ([None, "a", "b"], "a"), ([None], None)],
)
def test_a_jobs_own_cluster_serves_what_most_rows_ask_for(tmp_path, named, served):
    lines = [request(number, model=model) for number, model in enumerate(named)]
    with open_source(write_lines(tmp_path / "in.jsonl", lines)) as source:
        assert source.usual_model == served


async def test_it_keeps_open_twice_what_the_cluster_runs(run, echo):
    echo.gate.clear()
    shown = []
    job = asyncio.create_task(run(300, shown.append))
    await eventually(lambda: echo.open == LEAST_OPEN)
    echo.running = 100
    await eventually(lambda: echo.open == 200)
    assert len(echo.bodies) == 200
    assert (shown[0].rows, shown[0].total, shown[0].seconds_left) == (0, 300, None)
    echo.gate.set()
    assert_answered(await job, 300)


async def test_it_backs_off_when_refused(run, echo):
    echo.room, shown = 8, []
    assert_answered(await run(400, shown.append), 400)
    assert 0 < echo.refused < LEAST_OPEN + 400 / 4
    assert any(0 < now.share < 1 and now.seconds_left > 0 and now.tokens_per_s > 0 for now in shown)


async def test_a_job_that_only_scores_prompts_has_an_estimate(run, echo):
    echo.fault, shown = lambda body: echo.gate.clear() if body["prompt"] == "row 0" else None, []
    lines = [request(number, echo=True, max_tokens=0) for number in range(2)]
    job = asyncio.create_task(run(lines, shown.append, concurrency=1))
    await eventually(lambda: shown and shown[-1].rows == 1)
    assert shown[-1].seconds_left > 0
    echo.gate.set()
    assert_answered(await job, 2)


async def test_it_outlasts_an_outage(run, echo):
    echo.healthy, echo.fault = False, lambda _: None if echo.healthy else 503
    job = asyncio.create_task(run(4))
    await eventually(lambda: len(echo.bodies) > 8 * TRIES)
    echo.healthy = True
    assert_answered(await job, 4)


@pytest.mark.parametrize(("fault", "code"), [(500, "http_500"), ("drop", "connection_error")])
async def test_a_row_that_alone_keeps_failing_gets_an_error(run, echo, fault, code):
    echo.fault = lambda body: fault if body["prompt"] == "row 9" else None
    *answered, failed = await run(10)
    assert_answered(answered, 9)
    assert failed["error"]["code"] == code
    assert len(echo.bodies) == 9 + TRIES


@pytest.mark.parametrize(
    ("fault", "healthy", "words"),
    [
        (401, True, "refused the API key"),
        (500, True, "fails every request: it went wrong"),
        (404, True, "fails every request"),
        ("drop", False, "out of service too long: no worker"),
    ],
)
async def test_a_failing_server_stops_the_job_and_leaves_no_error_rows(run, echo, out, fault, healthy, words):
    echo.fault, echo.healthy = lambda _: fault, healthy
    with pytest.raises(LoadError, match=words):
        await run(40, patience_s=0.1 if not healthy else 60)
    assert out.read_bytes() == b""
    echo.fault, echo.healthy = None, True
    assert_answered(await run(40), 40)


async def test_the_command_says_how_to_go_on(echo, baton, tmp_path, out):
    command = "batch", write_lines(tmp_path / "in.jsonl", [request(0), b"[bold]"]), out, "--url"
    status, said, err = await baton(*command, f"http://127.0.0.1:{free_ports(1)[0]}")
    assert (status, said, err.count("\n"), out.read_bytes()) == (1, "", 1, b"")
    assert "cannot reach" in err

    echo.gate.clear()
    process = await asyncio.create_subprocess_exec(  # A real process shows that Ctrl-C prints nothing else.
        *(sys.executable, "-m", "deploy.cli.main", *command, echo.url),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    await eventually(lambda: echo.open)
    process.send_signal(signal.SIGINT)
    said, _ = await process.communicate()
    assert (process.returncode, said) == (130, b"Interrupted after 1 of 2 rows. The same command resumes.\n")

    echo.gate.set()
    resumed = f"Resuming after 1 of 2 rows\nDone: {out} has 2 rows, 1 with an error\n"
    assert await baton(*command, echo.url) == (0, resumed, "")
