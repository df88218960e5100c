"""Writing a job's input and reading its output."""

import json


def request(number, prompt=None, **body):
    body = {"model": "mock", "prompt": prompt or f"row {number}", **body}
    return {"custom_id": f"id-{number}", "method": "POST", "url": "/v1/completions", "body": body}


def write_lines(path, lines):
    """A line is an object, or bytes to write as they are."""
    path.write_bytes(
        b"".join((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)
    )
    return path


def read_rows(path):
    return sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda row: row["line"])


def text_of(row):
    return row["response"]["body"]["choices"][0]["text"]
