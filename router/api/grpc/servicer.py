"""The gRPC API.

Each call is a plain function that raises `BatonError`, so that Ray Serve's gRPC proxy can use it too.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from types import TracebackType
from typing import Protocol, Self, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from grpc.aio import ServicerContext

from cluster import errors
from protos import admin_pb2, inference_pb2
from protos.admin_pb2 import DrainRequest, DrainResponse, RolloutRequest, ScaleRequest, StatusRequest
from protos.inference_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    EmbedRequest,
    GenerateRequest,
    GenerateResponse,
    RerankRequest,
    TokenizeRequest,
    TokenizeResponse,
)
from router.api.grpc import messages
from router.api.grpc.pooling import embed, rerank
from router.api.grpc.size import check_field_count
from router.inputs.api_keys import check_may_administer
from router.inputs.caller import Caller, begin_call
from router.inputs.validation import UNREAD_S
from router.metrics.invalid import INVALID_ERRORS
from router.service import Service

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)
Metadata = Iterable[tuple[str, str | bytes]] | None

INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name
REQUEST_ID = "x-request-id"

_STATUS_CODES = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.TooLarge: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}


def status_code(error: errors.BatonError) -> grpc.StatusCode:
    codes = (code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))
    return next(codes, grpc.StatusCode.INTERNAL)


class CallContext(Protocol):
    """What gRPC's own context and that of Serve's proxy have in common."""

    def invocation_metadata(self) -> Metadata: ...

    def set_trailing_metadata(self, trailing_metadata: list[tuple[str, str]], /) -> None: ...


@contextmanager
def authenticated(service: Service, context: CallContext, *, counted: bool = True) -> Iterator[Caller]:
    """Sets the caller, echoes its request id and checks its key. An invalid call may be `counted`."""
    sent = {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
    caller = begin_call(sent.get(REQUEST_ID), sent.get("traceparent"), sent.get("tracestate"))
    # A call that fails has only trailing metadata, which lets a client's retry policy repeat it.
    context.set_trailing_metadata([(REQUEST_ID, caller.request_id)])
    caller.key = service.api_keys.name_of(sent.get("authorization"))
    try:
        yield caller
    except INVALID_ERRORS as error:
        if counted:
            service.backend.count_invalid(error)
        raise


async def generate(
    service: Service, request: GenerateRequest, deadline: float | None = None
) -> AsyncGenerator[GenerateResponse, None]:
    """Iterate under `contextlib.aclosing`, so that leaving early aborts the request."""
    with await service.start(messages.read_request(request, deadline)) as generation:
        async for delta in generation:
            yield messages.streamed_response(delta, generation, generation.token_bytes)


async def complete(
    service: Service, request: GenerateRequest, deadline: float | None = None
) -> GenerateResponse:
    with await service.start(messages.read_request(request, deadline)) as generation:
        return await messages.whole_response(generation, generation.token_bytes)


async def tokenize(service: Service, request: TokenizeRequest) -> TokenizeResponse:
    messages.refuse_unknown_fields(request)
    if request.WhichOneof("input") is None:
        raise errors.InvalidRequest("one of prompt and chat is required", "input")
    prompt = messages.read_chat(request.chat) if request.HasField("chat") else request.prompt
    ids = await service.tokenize(request.model, prompt, messages.optional(request, "add_special_tokens"))
    return TokenizeResponse(token_ids=ids, max_model_len=service.length_limit().tokens)


async def detokenize(service: Service, request: DetokenizeRequest) -> DetokenizeResponse:
    messages.refuse_unknown_fields(request)
    return DetokenizeResponse(text=await service.detokenize(request.model, request.token_ids))


async def drain(service: Service, request: DrainRequest) -> DrainResponse:
    await service.backend.drain(request.worker_id)
    return DrainResponse()


def handlers(service: Service) -> list[grpc.GenericRpcHandler]:
    """Builds handlers that take raw bytes, unlike the generated ones.

    That lets them check the API key before parsing, and report a malformed message as INVALID_ARGUMENT.
    """

    async def parse(data: bytes, kind: type[M]) -> M:
        await check_field_count(data, kind.DESCRIPTOR)  # type: ignore[arg-type]
        try:
            return kind.FromString(data)
        except DecodeError:
            raise errors.InvalidRequest(f"the message is not a valid {kind.__name__}") from None

    def unary(
        kind: type[M], call: Callable[[M, ServicerContext], Awaitable[Message]]
    ) -> grpc.RpcMethodHandler:
        is_admin = kind.DESCRIPTOR.file is admin_pb2.DESCRIPTOR

        async def handle(data: bytes, context: ServicerContext) -> bytes:
            async with _errors_as_status(context):
                with authenticated(service, context, counted=not is_admin) as caller:
                    if is_admin and kind is not StatusRequest:
                        check_may_administer(caller.key)
                    return (await call(await parse(data, kind), context)).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle)

    async def stream(data: bytes, context: ServicerContext) -> None:
        # This is not a generator, because gRPC would not close one that is cancelled during a write.
        async with _errors_as_status(context):
            with authenticated(service, context) as caller:
                responses = generate(service, await parse(data, GenerateRequest), _deadline(context))
                async with aclosing(responses), _ReaderWatch() as watch:
                    async for response in responses:
                        if not watch.edges:
                            await context.send_initial_metadata([(REQUEST_ID, caller.request_id)])
                        watch.edges += 1
                        await context.write(response.SerializeToString())
                        watch.edges += 1

    inference = {
        "Generate": grpc.unary_stream_rpc_method_handler(stream),
        "Complete": unary(GenerateRequest, lambda request, call: complete(service, request, _deadline(call))),
        "Tokenize": unary(TokenizeRequest, lambda request, _: tokenize(service, request)),
        "Detokenize": unary(DetokenizeRequest, lambda request, _: detokenize(service, request)),
        "Embed": unary(EmbedRequest, lambda request, call: embed(service, request, _deadline(call))),
        "Rerank": unary(RerankRequest, lambda request, call: rerank(service, request, _deadline(call))),
    }
    admin = {
        "Status": unary(StatusRequest, lambda *_: service.status()),
        "Drain": unary(DrainRequest, lambda request, _: drain(service, request)),
        "Scale": unary(ScaleRequest, lambda request, _: service.backend.scale(request.role, request.size)),
        "Rollout": unary(RolloutRequest, lambda request, _: service.backend.rollout(request)),
    }
    return [
        grpc.method_handlers_generic_handler(INFERENCE, inference),
        grpc.method_handlers_generic_handler(ADMIN, admin),
    ]


def _deadline(context: ServicerContext) -> float | None:
    left = context.time_remaining()
    return None if left is None else time.monotonic() + left


class _ReaderWatch:
    """Fails a call whose client has stopped reading. One timer is cheaper than a timeout on every write."""

    edges = 0  # counts the starts and ends of writes, so it is odd during a write

    async def __aenter__(self) -> Self:
        self._timeout = await asyncio.timeout(None).__aenter__()
        self._check(-1)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._timer.cancel()
        try:
            await self._timeout.__aexit__(kind, error, trace)
        except TimeoutError:
            raise errors.Unavailable(f"the client read nothing for {UNREAD_S} s") from None

    def _check(self, edges_before: int) -> None:
        if self.edges == edges_before and self.edges % 2:
            self._timeout.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(UNREAD_S, self._check, self.edges)


@asynccontextmanager
async def _errors_as_status(context: ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except errors.BatonError as error:
        await context.abort(status_code(error), str(error))
    except grpc.aio.BaseError:
        raise  # The call itself has broken, so there is nobody to tell.
    except Exception:
        logger.exception("a gRPC call failed")
        await context.abort(grpc.StatusCode.INTERNAL, "internal error; see the server's log")
