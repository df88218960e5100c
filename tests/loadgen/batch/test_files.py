"""A job's input, its output, and the order of sending."""

import json
import os
import random

import pytest

from loadgen.batch import source as source_module
from loadgen.batch.grouping import grouped
from loadgen.batch.journal import Result, open_journal
from loadgen.batch.source import BadRow, Row, open_source
from loadgen.errors import LoadError
from tests.loadgen.batch.jobs import read_rows, request, write_lines


def rows_of(path):
    with open_source(path) as source:
        return list(source.rows())


def complete(path, out, model=None):
    with open_source(path) as source, open_journal(out, source, model) as journal:
        for row in source.rows():
            if not journal.has(row.line):
                journal.add(Result(row, 200, {"text": "é\n\u2028"}))


@pytest.fixture
def three(tmp_path):
    return write_lines(tmp_path / "in.jsonl", map(request, range(3)))


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        (b'{"custom_id": "a", ', "invalid_json_line", "column"),
        (b'{"custom_id": "caf\xe9"}', "invalid_json_line", "UTF-8"),
        (b'{"custom_id": "\\ud800"}', "invalid_json_line", "JSON"),
        (b'{"body": ' + b"[" * 400 + b"]" * 400 + b"}", "invalid_json_line", "nested"),
        (b"x" * 5000, "invalid_json_line", "limit"),
        (b"[1]", "invalid_json_line", "array"),
        (b"7", "invalid_json_line", "object"),
        (request(9) | {"custom_id": 9}, "invalid_custom_id", "custom_id is 9"),
        (request(9) | {"max_tokens": 5}, "unknown_parameter", "'max_tokens'"),
        (request(9) | {"method": "GET"}, "invalid_method", "POST"),
        (request(9) | {"url": "/v1/moderations"}, "invalid_url", "/v1/moderations"),
        (request(9) | {"body": "hello"}, "invalid_body", "object"),
        (request(0), "duplicate_custom_id", "line 1 already"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_spoils_no_other(tmp_path, monkeypatch, line, code, words):
    monkeypatch.setattr(source_module, "MAX_LINE_CHARACTERS", 1000)
    first, bad, last = rows_of(write_lines(tmp_path / "in.jsonl", [request(0), b" ", line, request(1)]))
    assert (first.custom_id, last.custom_id, last.line) == ("id-0", "id-1", 4)
    assert isinstance(bad, BadRow)
    assert (bad.line, bad.code) == (3, code)
    assert words in bad.message


def test_windows_files_and_azure_routes_are_read(tmp_path):
    lines = [request(0, "a\u2028b"), request(1) | {"url": "/chat/completions", "method": "post"}]
    path = tmp_path / "in.jsonl"
    path.write_bytes("\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines).encode("utf-8-sig"))
    assert [(row.route, row.body["prompt"]) for row in rows_of(path)] == [
        ("/v1/completions", "a\u2028b"),
        ("/v1/chat/completions", "row 1"),
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n", "it is empty"),
        (json.dumps(request(0)).encode("utf-16"), "line 1: not UTF-8"),
        (json.dumps([request(0)], indent=1).encode(), "line 1: a JSON array"),
    ],
    ids=["empty", "utf-16", "array"],
)
def test_a_file_of_another_kind_is_refused_whole(tmp_path, content, words):
    (tmp_path / "in.jsonl").write_bytes(content)
    with pytest.raises(LoadError, match=words):
        rows_of(tmp_path / "in.jsonl")


def test_an_input_that_changes_or_cannot_be_read_twice_is_refused(three, tmp_path):
    with open_source(three) as source, pytest.raises(LoadError, match="changed while"):
        write_lines(three, map(request, range(4)))
        list(source.rows())
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(LoadError, match="regular file"):
        rows_of(tmp_path / "pipe")


def test_an_output_cut_at_any_byte_is_completed_exactly(three, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    complete(three, out := tmp_path / "out.jsonl")
    whole = out.read_bytes()
    for length in range(len(whole) + 1):
        out.write_bytes(whole[:length])
        complete(three, out)
        assert out.read_bytes() == whole
    assert [row["custom_id"] for row in read_rows(out)] == ["id-0", "id-1", "id-2"]


def test_a_row_deleted_from_the_output_is_done_again(three, tmp_path):
    complete(three, out := tmp_path / "out.jsonl")
    before = read_rows(out)
    write_lines(out, before[::2])
    complete(three, out)
    assert read_rows(out) == before


def test_only_the_same_job_may_resume(three, tmp_path):
    def refused(words, *arguments):
        before = arguments[1].read_bytes()
        with pytest.raises(LoadError, match=words):
            complete(*arguments)
        assert arguments[1].read_bytes() == before

    complete(three, out := tmp_path / "out.jsonl")
    progress = tmp_path / "out.jsonl.progress"
    refused("different input", write_lines(tmp_path / "other.jsonl", map(request, (0, 1, 3))), out)
    refused("begun without --model", three, out, "another")
    refused("other than the input", three, three)
    with open_source(three) as source, open_journal(out, source, None):
        refused("another job is writing", three, out)
    out.write_bytes(out.read_bytes() * 2)
    refused("line 4 is damaged or repeated", three, out)
    progress.write_text('{"format_version": 2}')
    refused("format version 2", three, out)
    progress.unlink()
    refused("exists, and no out.jsonl.progress", three, out)


def test_a_file_that_has_the_progress_files_name_is_not_overwritten(three, tmp_path):
    path = three.rename(tmp_path / "out.progress")
    before = path.read_bytes()
    with pytest.raises(LoadError, match="is not a job's"):
        complete(path, tmp_path / "out")
    assert path.read_bytes() == before


def test_rows_are_grouped_by_prefix_then_length_within_a_window():
    short, long = "a system prompt " * 10, "the other, longer system prompt " * 10
    prompts = ["x", "y" * 40, f"{short}1", f"{short}2", f"{long}1", f"{long}2"]
    random.Random(0).shuffle(prompts)
    read = []

    def rows():
        for line, prompt in enumerate([*prompts, "z" * 999]):
            read.append(line)
            yield Row(line, len(prompt), "", "", {"messages": [{"role": "user", "content": prompt}]})

    order = grouped(rows(), window_rows=6)
    sent = [next(order).body["messages"][0]["content"] for _ in prompts]
    assert sent == [f"{long}1", f"{long}2", f"{short}1", f"{short}2", "y" * 40, "x"]
    assert len(read) == 6
    assert [row.line for row in order] == [6]
