"""Streaming from Baton's gRPC port."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import grpc

from loadgen.clients.base import CONTROL_TIMEOUT_S, Client
from loadgen.errors import LoadError
from loadgen.records import STAGES, Record, Request
from protos import inference_pb2 as pb
from protos.admin_pb2 import ClusterStatus, StatusRequest
from protos.admin_pb2_grpc import AdminStub
from protos.inference_pb2_grpc import InferenceStub

# A server or proxy may allow as few as 100 streams on a connection, and queues the rest unseen.
STREAMS_PER_CHANNEL = 64
CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


class _Connection:
    def __init__(self, url: str) -> None:
        scheme, target, *_ = urlsplit(url)
        if scheme == "grpcs":
            self.channel = grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(), CHANNEL_OPTIONS)
        else:
            self.channel = grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)
        self.inference = InferenceStub(self.channel)
        self.streams = 0


class GrpcClient(Client):
    async def open(self) -> None:
        self._connections = [_Connection(self.url)]
        self._asked_for = self.model  # empty means whichever is served
        self._metadata = tuple(self._headers.items())
        try:
            status = await self._status()
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise LoadError(f"{self.url} refused the API key: set --api-key or BATON_API_KEY") from None
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise LoadError(f"cannot reach {self.url}: {error.details()}") from None
        else:
            self.model = self.model or status.model
            self.context = status.max_model_len or None

    async def close(self) -> None:
        for connection in self._connections:
            await connection.channel.close()

    async def status(self) -> ClusterStatus | None:
        try:
            return await self._status()
        except grpc.aio.AioRpcError:
            return None

    async def _status(self) -> ClusterStatus:
        admin = AdminStub(self._connections[0].channel)
        return await admin.Status(StatusRequest(), metadata=self._metadata, timeout=CONTROL_TIMEOUT_S)

    @contextmanager
    def _calling(self, record: Record) -> Iterator[InferenceStub]:
        connection = next(
            (connection for connection in self._connections if connection.streams < STREAMS_PER_CHANNEL), None
        )
        if connection is None:
            self._connections.append(connection := _Connection(self.url))
        connection.streams += 1
        try:
            yield connection.inference
        except grpc.aio.AioRpcError as error:
            record.fail(f"grpc_{error.code().name.lower()}", error.details())
        finally:
            connection.streams -= 1

    async def _stream(self, request: Request, record: Record) -> AsyncGenerator[str]:
        with self._calling(record) as inference:
            call = inference.Generate(
                self._message(request), metadata=tuple(self._headers_for(record).items())
            )
            try:
                while (reply := await call.read()) is not grpc.aio.EOF:
                    record.output_tokens += len(reply.token_ids)
                    if reply.finish_reason:
                        record.finish_reason = (
                            "length" if reply.finish_reason == pb.FINISH_REASON_LENGTH else "stop"
                        )
                        _read_usage(reply, record)
                    if reply.token_ids or reply.text or reply.reasoning:
                        yield reply.reasoning + reply.text
                if not record.finish_reason:
                    record.fail("truncated", "the stream closed with no finish reason")
            finally:
                call.cancel()

    async def _pool(self, request: Request, record: Record) -> None:
        text, metadata = str(request.prompt), tuple(self._headers_for(record).items())
        with self._calling(record) as inference:
            if request.task == "embed":
                to_embed = pb.EmbedRequest(model=self._asked_for, inputs=[pb.Prompt(text=text)])
                _read_usage(await inference.Embed(to_embed, metadata=metadata), record)
            else:
                to_rank = pb.RerankRequest(model=self._asked_for, query=request.query, documents=[text])
                _read_usage(await inference.Rerank(to_rank, metadata=metadata), record)

    def _message(self, request: Request) -> pb.GenerateRequest:
        sampling = pb.SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            seed=request.seed,
            ignore_eos=request.ignore_eos,
        )
        message = pb.GenerateRequest(model=self._asked_for, sampling=sampling, cache_salt=request.cache_salt)
        if isinstance(request.prompt, str):
            message.prompt = request.prompt
        else:
            message.chat.messages.extend(pb.ChatMessage(role=r, content=c) for r, c in request.prompt)
        return message


def _read_usage(reply: pb.GenerateResponse | pb.EmbedResponse | pb.RerankResponse, record: Record) -> None:
    record.counted_by_server = True
    record.prompt_tokens = reply.usage.prompt_tokens
    record.cached_tokens = reply.usage.cached_tokens
    record.output_tokens = reply.usage.completion_tokens or record.output_tokens
    if reply.HasField("timings"):
        record.stages = {stage: getattr(reply.timings, f"{stage}_seconds") for stage in STAGES}
