"""What the clients ask of Baton's own router, and what they learn from it."""

import asyncio
import sys

import pytest

from loadgen.clients import connect
from loadgen.load.driver import Run
from loadgen.load.summary import summarise
from loadgen.records import Record, Request
from tests.router.api.harness import serving
from tests.router.api.test_tls import tls  # noqa: F401


@pytest.mark.parametrize("scheme", ["http", "grpc"])
async def test_a_seed_and_a_salt_are_sent_and_cache_hits_are_noted(scheme):
    async with serving() as server:
        server.backend.play([70, 71])
        server.backend.cached_tokens, record = 4, Record(scheduled=0)
        async with connect(f"{scheme}://127.0.0.1:{getattr(server.listeners, f'{scheme}_port')}") as client:
            await client.send(Request("a b c d e f", 2, temperature=1, seed=7, cache_salt="ours"), record)
    assert (server.backend.last_request.sampling.seed, server.backend.last_request.cache_salt) == (7, "ours")
    summary = summarise(Run(1, [record], duration_s=1))
    assert summary["cached_tokens"] == 4
    assert any("prefix cache supplied" in note for note in summary["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "grpc"])
async def test_load_goes_over_tls(tls, tmp_path, summary, monkeypatch, scheme):  # noqa: F811
    """This needs a process of its own, because both client libraries read their trusted roots only once."""
    for variable in ("SSL_CERT_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    async with serving(tls=tls) as server:
        server.backend.play([70, 71])
        url = f"{scheme}s://127.0.0.1:{getattr(server.listeners, f'{scheme}_port')}"
        flags = f"--url {url} --requests 1 --prompt-tokens 2 --output-tokens 2 --tokenizer none --out out"
        load = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "deploy.cli.main", "load", *flags.split()),
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        assert (await load.communicate())[1] == b""
    assert summary()["output_tokens"] == 2
