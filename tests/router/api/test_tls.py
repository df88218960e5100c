import asyncio
import os
import sys
from asyncio.subprocess import PIPE

import aiohttp
import pytest
import trustme

from cluster.errors import BatonError, SetupError
from deploy.cli.connection import Endpoint, fetch_status
from router.api.listeners import Tls
from tests.router.api.harness import Refused, serving

# This runs in a process of its own, because gRPC reads its trusted root certificates only once.
STATUS = """
import sys
from deploy.cli.connection import Endpoint, fetch_status
print(*(fetch_status(Endpoint(url, None, ("grpc", "http")))["model"] for url in sys.argv[1:]))
"""


@pytest.fixture
def tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    return Tls(str(tmp_path / "cert.pem"), str(tmp_path / "key.pem"))


async def test_both_ports_answer_only_clients_that_speak_tls_and_trust_the_authority(tls, tmp_path):
    async with serving(tls=tls) as server:
        urls = (
            f"https://127.0.0.1:{server.listeners.http_port}",
            f"grpcs://127.0.0.1:{server.listeners.grpc_port}",
        )
        variables = "SSL_CERT_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
        trusting = os.environ | dict.fromkeys(variables, str(tmp_path / "ca.pem"))
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", STATUS, *urls, env=trusting, stdout=PIPE
        )
        assert (await child.communicate())[0] == b"org/tiny org/tiny\n"

        for url, variable in zip(urls, variables, strict=True):
            with pytest.raises(BatonError, match=f"a private CA goes in {variable}"):
                await asyncio.to_thread(fetch_status, Endpoint(url, None, ("grpc", "http")))
        for way in ("http", "grpc"):
            with pytest.raises((aiohttp.ClientError, Refused)):
                await server.ask(way)
        assert not server.backend.streams


def test_a_missing_or_foreign_key_is_a_setup_error(tls, tmp_path):
    trustme.CA().private_key_pem.write_to_path(tmp_path / "other.pem")
    for name in ("missing.pem", "other.pem"):
        with pytest.raises(SetupError, match=f"--tls-key .*{name}"):
            Tls(tls.cert, str(tmp_path / name)).check()
