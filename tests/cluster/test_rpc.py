"""The cluster token, over real sockets."""

import asyncio
import os
import subprocess
import sys

import grpc
import pytest

from cluster import rpc
from protos.worker_pb2 import Commands, InspectRequest, Load, Report
from protos.worker_pb2_grpc import WorkerServicer, WorkerStub, add_WorkerServicer_to_server

TOKEN = "a token with spaces and 漢"


class Echo(WorkerServicer):
    def Inspect(self, request, context):
        return Load(waiting=7)

    def Session(self, commands, context):
        return (Report(admitted=message.cancels) for message in commands)


class AioEcho(WorkerServicer):
    async def Inspect(self, request, context):
        return Load(waiting=7)

    async def Session(self, commands, context):
        async for message in commands:
            yield Report(admitted=message.cancels)


def outcomes(channel):
    """Of a unary call and of a stream."""
    stub, results = WorkerStub(channel), []
    with channel:
        for call in (
            lambda: stub.Inspect(InspectRequest()).waiting,
            lambda: next(stub.Session(iter([Commands(cancels=[8])]))).admitted[0],
        ):
            try:
                results.append(call())
            except grpc.RpcError as error:
                assert rpc.TOKEN_VARIABLE in error.details()
                results.append(error.code())
    return results


@pytest.mark.parametrize("aio", [False, True])
def test_only_calls_with_the_token_are_answered(aio, monkeypatch):
    monkeypatch.setenv(rpc.TOKEN_VARIABLE, TOKEN)

    async def scenario():
        server = rpc.aio_server() if aio else rpc.server(2)
        add_WorkerServicer_to_server(AioEcho() if aio else Echo(), server)
        target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start() if aio else server.start()
        try:
            assert await asyncio.to_thread(outcomes, rpc.channel(target)) == [7, 8]
            async with rpc.aio_channel(target) as channel:
                assert (await WorkerStub(channel).Inspect(InspectRequest())).waiting == 7
            refused = [grpc.StatusCode.UNAUTHENTICATED] * 2
            assert await asyncio.to_thread(outcomes, grpc.insecure_channel(target)) == refused
            monkeypatch.setenv(rpc.TOKEN_VARIABLE, TOKEN + "x")
            assert await asyncio.to_thread(outcomes, rpc.channel(target)) == refused
        finally:
            await server.stop(None) if aio else server.stop(None)

    asyncio.run(scenario())


def test_an_empty_variable_gets_a_random_token_that_children_inherit(monkeypatch):
    monkeypatch.setenv(rpc.TOKEN_VARIABLE, "")
    token = rpc.cluster_token()
    script = f"import os; print(os.environ[{rpc.TOKEN_VARIABLE!r}])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == token
    assert len(token) == 64 and rpc.cluster_token() == token
    os.environ[rpc.TOKEN_VARIABLE] = ""
    assert rpc.cluster_token() != token
