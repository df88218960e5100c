"""`baton batch` on real clusters."""

import json
import subprocess

import psutil
import pytest

from tests.loadgen.batch.jobs import read_rows, request, text_of, write_lines
from tests.support.live import BATON, eventually, survivors


def start(*arguments):
    return subprocess.Popen([*BATON, "batch", *map(str, arguments)])


def rows_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_a_job_that_is_killed_twice_completes_exactly(tiny_cluster, tmp_path):
    lines = [
        request(number, f"{number} " * (1 + number % 9), max_tokens=3, temperature=0) for number in range(200)
    ]
    lines[50], lines[150] = b'{"torn', request(150, max_tokens=-1)
    path, out = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    arguments = path, out, "--url", tiny_cluster.http_url, "--model", tiny_cluster.model
    for _ in range(2):
        more = rows_in(out) + 10
        with start(*arguments, "--concurrency", 2) as job:
            eventually(lambda more=more: rows_in(out) >= more)
            job.kill()
    assert rows_in(out) < len(lines)
    assert start(*arguments).wait() == 0

    rows = read_rows(out)
    assert [row["line"] for row in rows] == list(range(1, 201))
    assert [row["line"] for row in rows if row["error"]] == [51, 151]
    assert "max_tokens" in rows[150]["error"]["message"]
    for number in range(1, 200, 20):
        direct = tiny_cluster.openai.completions.create(
            **lines[number]["body"] | {"model": tiny_cluster.model}
        )
        assert (rows[number]["custom_id"], text_of(rows[number])) == (f"id-{number}", direct.choices[0].text)


@pytest.mark.long
def test_a_job_starts_a_cluster_that_does_not_outlive_it(tiny_model, tmp_path):
    lines = [request(number, model=str(tiny_model), max_tokens=50, ignore_eos=True) for number in range(100)]
    path, out = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    for killed in (True, False):
        more = rows_in(out) + 1
        with start(path, out, "--serve-flags", "--colocated 1", "--concurrency", 1) as job:
            eventually(lambda more=more: rows_in(out) >= more, seconds=240)
            cluster = psutil.Process(job.pid).children(recursive=True)
            if killed:
                job.kill()
        eventually(lambda cluster=cluster: not survivors(cluster))
    assert job.returncode == 0
    assert [(row["line"], row["error"]) for row in read_rows(out)] == [(n, None) for n in range(1, 101)]
    assert json.loads((tmp_path / "out.jsonl.progress").read_text())["format_version"] == 1
