import asyncio
import ipaddress
import signal
import socket

import aiohttp
import grpc
import psutil
import pytest

from cluster.errors import SetupError
from protos.inference_pb2 import GenerateRequest
from protos.inference_pb2_grpc import InferenceStub
from router.api.listeners import Listeners
from tests.router.api.harness import PATIENCE_S, WAYS, Refused, serving
from tests.support.fake_backend import HANG, FakeBackend
from tests.support.tokenizers import EOS, make_service


def listening():
    """(address, port) for each socket on which this process listens."""
    sockets = [c.laddr for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    return {(str(ipaddress.ip_address(ip.removeprefix("::ffff:"))), port) for ip, port in sockets}


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


async def under_way(server, way):
    server.backend.opened.clear()
    asking = asyncio.create_task(server.ask(way))
    await server.backend.opened.wait()
    return asking


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("localhost", "127.0.0.1"),
        pytest.param("::1", "::1", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback")),
    ],
)
async def test_exactly_two_ports_open_on_exactly_that_host_and_signals_are_left_alone(host, address):
    before, handler = listening(), signal.getsignal(signal.SIGTERM)
    async with serving(host=host) as server:
        server.backend.play([EOS])
        for way in WAYS:
            await server.ask(way)
        ports = (server.listeners.http_port, server.listeners.grpc_port)
        assert listening() - before == {(address, port) for port in ports}
        assert signal.getsignal(signal.SIGTERM) == handler
    assert listening() == before


async def test_a_port_that_cannot_be_had_is_a_setup_error_and_nothing_stays_open(server, capfd):
    service, before = make_service(FakeBackend()), listening()
    for ports, complaint in [
        ((server.listeners.http_port, 0), f"HTTP on port {server.listeners.http_port} .* in use"),
        ((0, server.listeners.grpc_port), f"gRPC on port {server.listeners.grpc_port} .* in use"),
        ((0, 65536), "from 0 to 65535"),
    ]:
        with pytest.raises(SetupError, match=complaint):
            await Listeners.start(service, "127.0.0.1", *ports)
    assert listening() == before
    assert capfd.readouterr().err == ""


async def test_they_run_on_a_loop_off_the_main_thread():
    async def serve_one():
        async with serving() as server:
            server.backend.play([EOS])
            return [(await server.ask(way)).finish for way in WAYS]

    assert await asyncio.to_thread(asyncio.run, serve_one()) == ["stop"] * len(WAYS)


async def test_stopping_lets_answers_finish(server):
    server.backend.play([50], resume := asyncio.Event(), [EOS])
    answers = [await under_way(server, way) for way in WAYS]
    stopping = asyncio.create_task(server.listeners.stop(PATIENCE_S))
    assert not (await asyncio.wait([stopping, *answers], timeout=0.4))[0]
    resume.set()
    assert [(await answer).finish for answer in answers] == ["stop"] * len(WAYS)
    await stopping


async def test_stopping_cuts_what_outlasts_the_grace(server, caplog):
    server.backend.play([50], HANG)
    answers = [await under_way(server, way) for way in WAYS]
    await asyncio.wait_for(server.listeners.stop(0.1), PATIENCE_S)
    for answer in answers:
        with pytest.raises((Refused, aiohttp.ClientError)):
            await answer
    assert all(stream.closed.is_set() for stream in server.backend.streams)
    assert not caplog.records


async def test_routers_share_their_ports_only_if_told_to():
    service = make_service(FakeBackend())
    first = await Listeners.start(service, "127.0.0.1", 0, 0, shared=True)
    ports = first.http_port, first.grpc_port
    with pytest.raises(SetupError, match="in use"):
        await Listeners.start(service, "127.0.0.1", *ports)
    second = await Listeners.start(service, "127.0.0.1", *ports, shared=True)
    await first.stop(0)
    assert {("127.0.0.1", port) for port in ports} <= listening()
    await second.stop(0)


@pytest.mark.slow
async def test_a_grpc_client_may_send_keepalive_pings_while_it_waits_for_a_token(server):
    server.backend.script = [[50], last_token := asyncio.Event(), [EOS]]
    options = {
        "grpc.keepalive_time_ms": 100,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.enable_http_proxy": 0,
    }
    async with grpc.aio.insecure_channel(
        f"127.0.0.1:{server.listeners.grpc_port}", [*options.items()]
    ) as channel:
        call = InferenceStub(channel).Complete(GenerateRequest(prompt="a"))
        await asyncio.sleep(5)  # This client pings once a second, and a default server hangs up within 4 s.
        last_token.set()
        assert (await call).usage.completion_tokens == 2
