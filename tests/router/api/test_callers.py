"""Request ids, named keys, and connections that arrive together."""

import asyncio
import errno
import re
import socket

import grpc
import pytest
import uvloop

from cluster.config.parsing import parse_settings
from cluster.errors import SetupError
from protos.admin_pb2 import DrainRequest, RolloutRequest, ScaleRequest, StatusRequest
from protos.admin_pb2_grpc import AdminStub
from protos.inference_pb2 import GenerateRequest
from router.api.acceptor import Acceptor
from router.inputs.tokenizer import ModelTokenizer
from tests.router.api.harness import WAYS, Refused, serving
from tests.support.tokenizers import EOS


async def test_every_kind_of_response_echoes_the_request_id():
    async with serving(api_key="k") as server:

        async def echo(path, request_id, key="k", **body):
            headers = {"x-request-id": request_id, "authorization": f"Bearer {key}"}
            async with server.http.post(path, json={"prompt": "a", **body}, headers=headers) as response:
                (echoed,) = response.headers.getall("x-request-id")
                return response.status, echoed

        server.backend.play([EOS])
        assert await echo("/v1/completions", "a", stream=True) == (200, "a")
        assert await echo("/v1/completions", "b", key="wrong") == (401, "b")
        assert await echo("/v1/messages", "c") == (400, "c")
        assert await echo("/nowhere", "d") == (404, "d")
        for unusable in ("", "x" * 201, "é", "a\tb"):
            assert re.fullmatch("[0-9a-f]{32}", (await echo("/v1/completions", unusable))[1])

        metadata = [("authorization", "Bearer k"), ("x-request-id", "g")]
        stream = server.stub.Generate(GenerateRequest(prompt="a"), metadata=metadata)
        assert [response async for response in stream]
        refused = server.stub.Complete(GenerateRequest(prompt="a"), metadata=metadata[1:])
        assert await refused.code() == grpc.StatusCode.UNAUTHENTICATED
        sent = await stream.initial_metadata(), await refused.trailing_metadata()
        assert [each["x-request-id"] for each in sent] == ["g", "g"]

        server.backend.refusal = RuntimeError("a bug")
        assert await echo("/v1/completions", "e") == (500, "e")


async def test_a_named_key_may_generate_but_not_change_the_cluster():
    async with serving(api_key="main", named_keys={"chat": "c=1"}) as server:
        server.backend.play([EOS])
        for way in WAYS:
            assert (await server.ask(way, key="c=1")).finish == "stop"
            with pytest.raises(Refused, match="API key"):
                await server.ask(way, key="chat")
        admin, named = AdminStub(server.channel), [("authorization", "Bearer c=1")]
        assert (await admin.Status(StatusRequest(), metadata=named)).workers
        drain = DrainRequest(worker_id="decode-a1b2")
        calls = (admin.Drain, drain), (admin.Scale, ScaleRequest()), (admin.Rollout, RolloutRequest())
        for call, request in calls:
            assert await call(request, metadata=named).code() == grpc.StatusCode.PERMISSION_DENIED
        await admin.Drain(drain, metadata=[("authorization", "Bearer main")])
        assert (server.backend.drained, server.backend.scaled) == (["decode-a1b2"], [])


async def test_a_priority_reaches_the_cluster_from_both_apis(server):
    server.backend.play([EOS])
    await server.post("/v1/completions", prompt="a", priority=-3)
    await server.post("/v1/responses", input="a", priority=-2)
    await server.stub.Complete(GenerateRequest(prompt="a", priority=2))
    asked = [(stream.request.priority, stream.request.background) for stream in server.backend.streams]
    assert asked == [(-3, False), (-2, False), (2, True)]


@pytest.mark.parametrize(
    "keys", ["s3cret", "a b=s3cret", "a=s3cret,a=x", "a=s3cret,b=s3cret", "default=s3cret", "a=main,b=s3cret"]
)
def test_bad_named_keys_are_refused_without_being_shown(keys):
    with pytest.raises(SetupError, match="--api-keys") as raised:
        parse_settings({"api_key": "main", "api_keys": keys})
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("endpoint", ["ftp://host", "http://", "host:99999", "two words"])
def test_a_bad_collector_address_is_refused(endpoint):
    with pytest.raises(SetupError, match="--otlp-traces-endpoint must be"):
        parse_settings({"otlp_traces_endpoint": endpoint})


class ShortOfFiles(socket.socket):
    failures = 0

    def accept(self):
        if self.failures:
            self.failures -= 1
            raise OSError(errno.EMFILE, "Too many open files")
        return super().accept()


@pytest.mark.parametrize("failures", [0, 2])
def test_waiting_connections_are_all_accepted_in_one_turn_of_the_loop(monkeypatch, caplog, failures):
    monkeypatch.setattr("router.api.acceptor.RETRY_S", 0.001)

    async def counts_by_turn(listener):
        transports, counts = [], set()

        class Keep(asyncio.Protocol):
            def connection_made(self, transport):
                transports.append(transport)

        acceptor = Acceptor(listener, Keep, None)
        while len(transports) < 50:
            await asyncio.sleep(0)
            counts.add(len(transports))
        await asyncio.sleep(0)
        acceptor.close()
        for transport in transports:
            transport.close()
        return counts

    with ShortOfFiles() as listener:
        listener.failures = failures
        listener.bind(("127.0.0.1", 0))
        listener.listen(64)
        for _ in range(50):
            socket.create_connection(listener.getsockname()).close()
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            assert runner.run(counts_by_turn(listener)) <= {0, 50}
    assert caplog.text.count("new connections must wait") == bool(failures)


async def test_a_text_over_the_token_limit_is_refused_before_most_of_it_is_tokenised(server, monkeypatch):
    monkeypatch.setattr("router.inputs.validation.MAX_TOKENS_IN_ALL", 2000)
    monkeypatch.setattr("router.inputs.token_count.SLICE_CHARS", 500)
    encode, lengths = ModelTokenizer.encode, []

    def counted(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(ModelTokenizer, "encode", counted)
    for path, more in (("/tokenize", {}), ("/v1/completions", {"truncate_prompt_tokens": 4})):
        lengths.clear()
        with pytest.raises(Refused, match="limit of 2000 tokens"):
            await server.post(path, prompt="~" * 100_000, **more)
        assert sum(lengths) <= 2500
    assert (await server.post("/tokenize", prompt="~" * 2000, add_special_tokens=False))["count"] == 2000
