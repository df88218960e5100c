"""Real listeners on loopback over a fake backend, with a client for each API."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import grpc
import openai

from protos.inference_pb2 import Chat, FinishReason, GenerateRequest, SamplingParams, TokenIds
from protos.inference_pb2_grpc import InferenceStub
from router.api.listeners import Listeners
from tests.support.fake_backend import FakeBackend
from tests.support.tokenizers import make_service

WAYS = ["http", "http-stream", "grpc", "grpc-stream"]
PATIENCE_S = 20


@dataclass
class Reply:
    text: str
    token_ids: list[int]
    finish: str
    completion_tokens: int


class Refused(Exception):
    """`status` is an HTTP status, or the name of a gRPC one."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def events(body):
    assert body.endswith("\n\n")
    data = [line.removeprefix("data: ") for line in body.splitlines() if line]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


@dataclass
class Server:
    backend: FakeBackend
    listeners: Listeners
    http: aiohttp.ClientSession
    channel: grpc.aio.Channel

    async def post(self, path, **body):
        """The JSON body, or the list of events without the closing [DONE]."""
        async with self.http.post(path, json=body) as response:
            text = await response.text()
        if not response.ok:
            raise Refused(response.status, json.loads(text)["error"]["message"])
        return events(text)[:-1] if body.get("stream") else json.loads(text)

    @property
    def stub(self):
        return InferenceStub(self.channel)

    def sdk(self):
        return openai.AsyncOpenAI(
            base_url=f"http://127.0.0.1:{self.listeners.http_port}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    async def ask(self, way, prompt="hello", *, key=None, model="", **sampling):
        """`prompt` is text, token ids or a list of messages."""
        headers = [("authorization", f"Bearer {key}")] if key else []
        is_chat = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)
        ask = self._over_http if way.startswith("http") else self._over_grpc
        return await ask(way.endswith("stream"), is_chat, prompt, model, sampling, headers)

    async def _over_http(self, stream, is_chat, prompt, model, sampling, headers):
        body = {"messages" if is_chat else "prompt": prompt, "model": model, **sampling}
        body |= {"stream": stream, "stream_options": {"include_usage": True}, "return_token_ids": True}
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        async with self.http.post(path, json=body, headers=headers) as response:
            text = await response.text()
        chunks = events(text) if stream and response.ok else [json.loads(text), "[DONE]"]
        for chunk in chunks:
            if chunk != "[DONE]" and "error" in chunk:
                raise Refused(response.status, chunk["error"]["message"])
        assert chunks.pop() == "[DONE]"
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        assert not any(choice["finish_reason"] for choice in choices[:-1])
        part = "delta" if stream else "message"
        return Reply(
            "".join(choice[part]["content"] if is_chat else choice["text"] for choice in choices),
            [token_id for choice in choices for token_id in choice["token_ids"]],
            choices[-1]["finish_reason"],
            chunks[-1]["usage"]["completion_tokens"],
        )

    async def _over_grpc(self, stream, is_chat, prompt, model, sampling, headers):
        request = GenerateRequest(model=model, sampling=SamplingParams(**sampling))
        if isinstance(prompt, str):
            request.prompt = prompt
        elif is_chat:
            request.chat.CopyFrom(Chat(messages=prompt))
        else:
            request.token_ids.CopyFrom(TokenIds(ids=prompt))
        call = (self.stub.Generate if stream else self.stub.Complete)(request, metadata=headers)
        try:
            responses = [response async for response in call] if stream else [await call]
        except grpc.RpcError as error:
            raise Refused(error.code().name, error.details()) from None
        assert not any(response.finish_reason or response.HasField("usage") for response in responses[:-1])
        return Reply(
            "".join(response.text for response in responses),
            [token_id for response in responses for token_id in response.token_ids],
            FinishReason.Name(responses[-1].finish_reason).removeprefix("FINISH_REASON_").lower(),
            responses[-1].usage.completion_tokens,
        )


@asynccontextmanager
async def serving(kind="byte_level", *, host="127.0.0.1", tls=None, allowed_origins=(), **settings):
    backend = FakeBackend()
    service = make_service(backend, kind, **settings)
    listeners = await Listeners.start(service, host, 0, 0, tls=tls, allowed_origins=allowed_origins)
    host = f"[{host}]" if ":" in host else host
    try:
        async with (
            aiohttp.ClientSession(f"http://{host}:{listeners.http_port}") as http,
            grpc.aio.insecure_channel(
                f"{host}:{listeners.grpc_port}", [("grpc.enable_http_proxy", 0)]
            ) as channel,
        ):
            yield Server(backend, listeners, http, channel)
    finally:
        await listeners.stop(0)
    assert all(stream.closed.is_set() for stream in backend.streams)
