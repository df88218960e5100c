import asyncio
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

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


@pytest.fixture
async def baton(word_tokenizer, tmp_path):
    """Starts `baton COMMAND` as a process, writing to tmp_path / "out"."""
    started = []

    async def start(command, *arguments):
        if command != "report":
            arguments = ("--tokenizer", word_tokenizer, "--out", "out", *arguments)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "deploy.cli.main", command, *map(str, arguments)),
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
            await process.wait()
