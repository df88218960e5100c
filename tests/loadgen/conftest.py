import asyncio
import json
import sys
from typing import NamedTuple

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from deploy.cli.main import main
from loadgen.workload.tokens import load_tokenizer
from tests.support.mock_server import Mock


@pytest.fixture(scope="session")
def word_tokenizer(tmp_path_factory):
    """The mock server's tokenizer: a word is a token."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(path))
    return str(path)


@pytest.fixture(scope="session")
def words(word_tokenizer):
    return load_tokenizer(word_tokenizer)


@pytest.fixture
async def mock():
    async with Mock().serve() as server:
        yield server


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
async def baton(word_tokenizer, tmp_path, monkeypatch, capsys):
    """Runs `baton COMMAND` in this process, with its results in tmp_path / "out".

    The command runs on a thread, and hands its coroutine to the test's event loop. That loop is on the main
    thread, so it can take signals, and it also runs the mock server.
    """
    loop = asyncio.get_running_loop()
    monkeypatch.setattr(asyncio, "run", lambda work: asyncio.run_coroutine_threadsafe(work, loop).result())
    monkeypatch.chdir(tmp_path)

    def run_main():
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code

    async def run(command, *arguments):
        if command in ("load", "soak"):
            arguments = ("--tokenizer", word_tokenizer, "--out", "out", *arguments)
        monkeypatch.setattr(sys, "argv", ["baton", command, *map(str, arguments)])
        code = await asyncio.to_thread(run_main)
        out, err = capsys.readouterr()
        # Python prints a message that is passed to sys.exit, and exits with 1.
        return Result(1, out, f"{err}{code}\n") if isinstance(code, str) else Result(code, out, err)

    return run


@pytest.fixture
def summary(tmp_path):
    """Reads the summary.json that `baton` wrote."""
    return lambda: json.loads((tmp_path / "out/summary.json").read_text())
