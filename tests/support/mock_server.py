"""A server of known timings that speaks OpenAI's API and Baton's gRPC. A word is a token.

`python -m tests.support.mock_server PORT` runs one for trying the client by hand.
"""

import asyncio
import sys
from collections import deque
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field

import grpc
import orjson
from aiohttp import web
from google.protobuf.json_format import MessageToDict

from protos import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from protos import inference_pb2 as pb


def event(**fields):
    return b"data: " + orjson.dumps(fields) + b"\n\n"


def copy_answer(prompt, count):
    """Continues a repeated line from its earlier copy, as a language model would."""
    *earlier, last = prompt.split("\n")
    repeats = earlier and earlier[-1].startswith(last)
    cycle = (earlier[-1].removeprefix(last) if repeats else prompt).split()
    return [f" {cycle[index % len(cycle)]}" for index in range(count)]


@dataclass
class Mock(inference_pb2_grpc.InferenceServicer, admin_pb2_grpc.AdminServicer):
    ttft_s: float = 0.0
    itl_s: float = 0.0
    slots: int | None = None  # requests served at once
    gather: int = 0  # no answer starts until this many streams are open
    context: int = 4096
    model: str = "mock"
    dtype: str = "float32"
    baton: bool = True  # otherwise only OpenAI's routes
    api_key: str | None = None
    # In place of an answer: bytes to send, seconds to wait, and None to drop the socket.
    script: list | None = None
    answer: object = copy_answer
    fault: object = None  # called with each prompt; may return "close", "error", "hang" or "busy"
    decode_worker: str = "decode-1"  # the process that /metrics reports `memory` for
    memory: float = 200e6
    files: int = 30
    leaked_pages: int = 0
    prompts: deque = field(default_factory=lambda: deque(maxlen=1000))
    bodies: deque = field(default_factory=lambda: deque(maxlen=1000))
    request_ids: deque = field(default_factory=lambda: deque(maxlen=1000))
    served: int = 0
    open: int = 0
    running: int = 0
    peak: int = 0
    cancelled: int = 0
    on_cancel: object = None

    @asynccontextmanager
    async def serve(self, port=0):
        self._slots = asyncio.Semaphore(self.slots) if self.slots else nullcontext()
        self._gathered = asyncio.Event()
        app = web.Application(client_max_size=1 << 26)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        if self.baton:
            app.router.add_get("/v1/cluster", self._cluster)
            app.router.add_get("/metrics", self._metrics)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        server = grpc.aio.server(options=[("grpc.max_concurrent_streams", 100)])
        inference_pb2_grpc.add_InferenceServicer_to_server(self, server)
        admin_pb2_grpc.add_AdminServicer_to_server(self, server)
        self.grpc_url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        try:
            yield self
        finally:
            await server.stop(None)
            await runner.cleanup()

    def _refusal(self, prompt, max_tokens, temperature, top_p):
        if len(prompt.split()) + max_tokens > self.context:
            return "too long"
        if not prompt or max_tokens < 1 or temperature < 0 or not 0 < top_p <= 1:
            return "bad sampling"
        return None

    async def _words(self, prompt, count, fault, timings):
        clock = asyncio.get_running_loop().time
        self.prompts.append(prompt)
        self.served += 1
        self.open += 1
        self.peak = max(self.peak, self.open)
        arrived, sent = clock(), 0
        try:
            if self.open >= self.gather:
                self._gathered.set()
            await self._gathered.wait()
            async with self._slots:
                self.running += 1
                try:
                    timings.queue_seconds, timings.prefill_seconds = clock() - arrived, self.ttft_s
                    timings.transfer_seconds, timings.decode_seconds = (
                        self.itl_s,
                        self.itl_s * max(0, count - 2),
                    )
                    await asyncio.sleep(3600 if fault == "hang" else self.ttft_s)
                    for word in self.answer(prompt, count)[: 1 if fault else count]:
                        if sent:
                            await asyncio.sleep(self.itl_s)
                        yield word
                        sent += 1
                finally:
                    self.running -= 1
        finally:
            self.open -= 1
            if sent < count and not fault:
                self.cancelled += 1
                if self.on_cancel:
                    self.on_cancel()

    async def _models(self, request):
        if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return web.json_response({"data": [{"id": self.model, "max_model_len": self.context}]})

    async def _complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.request_ids.append(request.headers.get("x-request-id"))
        chat = "messages" in body
        prompt = " ".join(each["content"] for each in body["messages"]) if chat else body["prompt"]
        count = body.get("max_tokens") or body.get("max_completion_tokens") or 0
        if refusal := self._refusal(prompt, count, body.get("temperature", 1), body.get("top_p", 1)):
            return web.json_response({"error": {"message": refusal}}, status=400)
        fault = self.fault and self.fault(prompt)
        if fault == "busy":
            return web.json_response({"error": {"message": "the queue is full"}}, status=429)
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):
            await reply.prepare(request)
            await (
                self._play(request, reply) if self.script else self._answer(reply, prompt, count, chat, fault)
            )
        return reply

    async def _play(self, request, reply):
        for step in self.script:
            if step is None:
                request.transport.close()
            else:
                await (reply.write(step) if isinstance(step, bytes) else asyncio.sleep(step))

    async def _answer(self, reply, prompt, count, chat, fault):
        kind = "chat.completion.chunk" if chat else "text_completion"
        timings = pb.StageTimings()
        words = self._words(prompt, count, fault, timings)
        try:
            async for word in words:
                choice = {"delta": {"content": word}} if chat else {"text": word}
                await reply.write(event(object=kind, choices=[{"index": 0, **choice}]))
        finally:
            await words.aclose()
        if fault == "error":
            await reply.write(event(error={"message": "a worker died"}) + b"data: [DONE]\n\n")
        elif not fault:
            last = {"index": 0, "finish_reason": "length", **({"delta": {}} if chat else {"text": ""})}
            usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": count}
            extra = (
                {"timings": MessageToDict(timings, preserving_proto_field_name=True)} if self.baton else {}
            )
            await reply.write(
                event(object=kind, choices=[last]) + event(object=kind, choices=[], usage=usage, **extra)
            )
            await reply.write(b"data: [DONE]\n\n")

    def _status(self):
        shared = {"state": "ready", "dtype": self.dtype, "kv_pages_total": 4096}
        held = self.running * 10 + self.leaked_pages
        workers = [
            admin_pb2.WorkerStatus(
                id="prefill-1", role="prefill", waiting=self.open - self.running, **shared
            ),
            admin_pb2.WorkerStatus(
                id="decode-1", role="decode", running=self.running, kv_pages_held=held, **shared
            ),
        ]
        return admin_pb2.ClusterStatus(
            model=self.model, workers=workers, max_model_len=self.context, settings={"max_queue": "7"}
        )

    async def _cluster(self, _):
        return web.json_response(MessageToDict(self._status(), preserving_proto_field_name=True))

    async def _metrics(self, _):
        return web.Response(
            text="# TYPE baton_process_open_files gauge\n"
            f'baton_process_open_files{{process="router"}} {self.files}\n'
            'baton_process_resident_memory_bytes{process="router"} 1e8\n'
            f'baton_process_resident_memory_bytes{{process="{self.decode_worker}"}} {self.memory}\n'
        )

    async def Status(self, _, context):
        if (
            self.api_key
            and dict(context.invocation_metadata()).get("authorization") != f"Bearer {self.api_key}"
        ):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong key")
        return self._status()

    async def Generate(self, request, context):
        prompt = request.prompt or " ".join(each.content for each in request.chat.messages)
        sampling, timings = request.sampling, pb.StageTimings()
        top_p = sampling.top_p if sampling.HasField("top_p") else 1
        if refusal := self._refusal(prompt, sampling.max_tokens, sampling.temperature, top_p):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, refusal)
        fault = self.fault and self.fault(prompt)
        if fault == "busy":
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
        words = self._words(prompt, sampling.max_tokens, fault, timings)
        try:
            async for word in words:
                await context.write(pb.GenerateResponse(text=word, token_ids=[1]))
        finally:
            await words.aclose()
        if fault == "error":
            await context.abort(grpc.StatusCode.UNAVAILABLE, "a worker died")
        if not fault:
            usage = pb.Usage(prompt_tokens=len(prompt.split()), completion_tokens=sampling.max_tokens)
            await context.write(
                pb.GenerateResponse(finish_reason=pb.FINISH_REASON_LENGTH, usage=usage, timings=timings)
            )


async def main(port, slots=None):
    async with Mock(ttft_s=0.1, itl_s=0.02, slots=slots).serve(port) as mock:
        print(mock.url, mock.grpc_url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
