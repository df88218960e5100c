"""Full queues, huge bodies and clients that do not read."""

import asyncio
import json
import socket
import sys
import time
from contextlib import closing, suppress

import grpc
import pytest

from cluster.errors import TooLarge, Unavailable
from protos.inference_pb2 import GenerateRequest
from protos.inference_pb2_grpc import InferenceStub
from router.api import body
from router.api.grpc.size import check_field_count
from router.inputs.request import GenerationRequest
from router.inputs.tokenizer import ModelTokenizer
from tests.router.api.harness import PATIENCE_S, WAYS, Refused, serving
from tests.support.fake_backend import HANG, FakeBackend
from tests.support.tokenizers import EOS, make_service

FLOOD_TOKENS = 10**6
FLOOD = [[50] * 1000] * (FLOOD_TOKENS // 1000)


async def begin_post(server, content, length=None):
    """A client with a small receive buffer, which reads only when told to."""
    raw = socket.socket()
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    raw.connect(("127.0.0.1", server.listeners.http_port))
    reader, writer = await asyncio.open_connection(sock=raw, limit=1024)
    head = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % (
        length or len(content)
    )
    writer.write(head + content)
    return reader, writer


async def test_a_full_queue_refuses_before_tokenising_and_before_the_body_arrives(server, monkeypatch):
    monkeypatch.delattr(ModelTokenizer, "encode")
    server.backend.room[True] = 0
    with pytest.raises(Refused, match="queue is full"):
        await server.post("/v1/completions", prompt="a", service_tier="flex")
    server.backend.room[False] = 0
    for way in WAYS:
        with pytest.raises(Refused, match="queue is full"):
            await server.ask(way)
    reader, writer = await begin_post(server, b"", length=10**6)
    assert b" 429 " in await reader.readline()
    writer.close()


async def test_a_request_that_expires_before_or_during_tokenising_opens_nothing(monkeypatch):
    service, encode = make_service(backend := FakeBackend()), ModelTokenizer.encode
    deadline = time.monotonic() + 0.05

    def slowly(*args, **kwargs):
        time.sleep(max(0, deadline - time.monotonic()))
        return encode(*args, **kwargs)

    for replacement in (slowly, None):
        monkeypatch.setattr(ModelTokenizer, "encode", replacement)
        with pytest.raises(Unavailable, match="deadline"):
            await service.start(GenerationRequest(prompts=["a"], deadline=deadline))
    assert not backend.streams


async def test_uploads_are_bounded_in_bytes_and_time_and_crowd_out_no_small_request(monkeypatch):
    monkeypatch.setattr(body, "UPLOADING_BYTES", 500_000)
    async with serving() as server:
        server.backend.play([EOS])
        large = json.dumps({"prompt": "a", "user": "x" * 400_000}).encode()
        uploads = [await begin_post(server, large[:-1], len(large)) for _ in range(2)]
        statuses = [asyncio.create_task(reader.readline()) for reader, _ in uploads]
        [refused], [waiting] = await asyncio.wait(statuses, return_when=asyncio.FIRST_COMPLETED)
        assert b" 429 " in refused.result()
        assert (await server.ask("http")).finish == "stop"
        uploads[statuses.index(waiting)][1].write(b"}")
        assert b" 200 " in await waiting
        assert await server.post("/v1/completions", **json.loads(large))

        monkeypatch.setattr(body, "UPLOAD_S", 0.01)
        uploads.append(await begin_post(server, b"{", length=2))
        assert b" 400 " in await uploads[-1][0].readline()
        for _, writer in uploads:
            writer.close()


@pytest.mark.parametrize("item", ["[]", '""', "1"])
async def test_a_body_of_too_many_values_is_refused_unparsed(server, item):
    content = f"[{','.join([item] * 1_500_000)}"
    async with server.http.post("/v1/completions", data=content.encode()[: 2**22]) as response:
        assert (response.status, "more than the limit" in await response.text()) == (413, True)


async def test_a_message_of_too_many_fields_is_refused_unparsed_and_the_largest_real_ones_pass(server):
    complete = server.channel.unary_unary("/baton.v1.Inference/Complete")
    nested = GenerateRequest(chat={"messages": [{"tool_calls": [{}] * 1000}] * 70})
    for content in (nested.SerializeToString(), b"\x78\x00" * 70_000):
        with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*65536 fields"):
            await complete(content)
    with pytest.raises(grpc.RpcError, match="not a valid GenerateRequest"):
        await complete(b"\x1a" + b"\xff" * 70_000)

    call = {"id": "a", "name": "f", "arguments": "{}", "index": 1}
    message = {"role": "assistant", "content": "a", "name": "a", "tool_calls": [call], "tool_call_id": "a"}
    for request in ({"chat": {"messages": [message] * 4096}}, {"token_ids": {"ids": [300] * 10**5}}):
        content = GenerateRequest(**request, sampling={"top_p": 1}).SerializeToString()
        await check_field_count(content, GenerateRequest.DESCRIPTOR)


@pytest.mark.parametrize("shift", range(7))
async def test_punctuation_within_strings_is_not_counted_wherever_a_slice_ends(monkeypatch, shift):
    monkeypatch.setattr(body, "_SCAN_BYTES", 7)
    monkeypatch.setattr(body, "MAX_JSON_NODES", 4)
    text = "x" * shift + '\\"{[:\\\\[\n' * 9 + "\\"
    await body._check_value_count(json.dumps({text: [text]}).encode())
    with pytest.raises(TooLarge):
        await body._check_value_count(json.dumps({text: [text, []]}).encode())


async def flood_is_held_back_and_delays_nobody(server):
    """The first stream's client does not read. What is not yet sent stays with the backend, as tokens."""
    await server.backend.opened.wait()
    server.backend.play([EOS])
    flooded, taken = server.backend.streams[0], -1
    while taken != len(flooded.logprobs):
        taken = len(flooded.logprobs)
        for way in WAYS:
            assert (await server.ask(way)).finish == "stop"
    assert taken < FLOOD_TOKENS / 5
    return flooded


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux times out a closed TCP window")
async def test_an_http_client_that_does_not_read_is_held_back_then_cut_off(monkeypatch):
    monkeypatch.setattr("router.api.listeners.UNREAD_S", 0.5)
    async with serving(max_model_len=10**7) as server:
        server.backend.script = [*FLOOD, HANG]
        ask = {"prompt": "a", "stream": True, "max_tokens": 2 * FLOOD_TOKENS, "logprobs": 20}
        _, writer = await begin_post(server, json.dumps(ask).encode())
        flooded = await flood_is_held_back_and_delays_nobody(server)
        await asyncio.wait_for(flooded.closed.wait(), PATIENCE_S)
        writer.close()


async def test_a_grpc_client_that_does_not_read_is_held_back_then_cut_off(monkeypatch):
    monkeypatch.setattr("router.api.grpc.servicer.UNREAD_S", 0.5)
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    async with (
        serving(max_model_len=10**7) as server,
        grpc.aio.insecure_channel(f"127.0.0.1:{server.listeners.grpc_port}", options) as channel,
    ):
        server.backend.script = [*FLOOD, HANG]
        call = InferenceStub(channel).Generate(GenerateRequest(prompt="a", logprobs=20))
        flooded = await flood_is_held_back_and_delays_nobody(server)
        await asyncio.wait_for(flooded.closed.wait(), PATIENCE_S)
        with pytest.raises(grpc.RpcError, match="read nothing"):
            async for _ in call:
                pass


async def test_an_endless_or_late_head_or_a_flood_of_requests_ends_the_connection(server, monkeypatch):
    async def reply_to(content):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.listeners.http_port)
        writer.write(content)
        with closing(writer):
            try:
                return await asyncio.wait_for(reader.read(), PATIENCE_S)
            except ConnectionResetError:
                return b""

    start = b"GET /health HTTP/1.1\r\nhost: a\r\n"
    assert b"limit of 65536 bytes" in await reply_to((start + b"a: ").ljust(65537, b"a"))
    assert b" 200 " in await reply_to(start + b"connection: close\r\na: %b\r\n\r\n" % (b"a" * 60_000))
    assert (await reply_to((start + b"\r\n") * 500)).count(b" 200 ") < 500
    reader, writer = await asyncio.open_connection("127.0.0.1", server.listeners.http_port)
    writer.write(start + b"\r\n")
    await reader.readuntil(b"}")
    monkeypatch.setattr("router.api.http_connection.HEAD_S", 0.01)
    writer.write(start)
    with closing(writer), suppress(ConnectionResetError):
        assert await asyncio.wait_for(reader.read(), PATIENCE_S) == b""
    assert await reply_to(b"") == await reply_to(start) == b""
