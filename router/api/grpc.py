"""The gRPC API. `generate`, `complete` and `status_code` take no context, for other servers to call."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager, suppress

import grpc
from google.protobuf.message import Message as ProtoMessage
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc.aio import ServicerContext
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from cluster import errors
from protos import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from protos.inference_pb2 import GenerateRequest, GenerateResponse
from router.service import Delta, Service
from router.text.answer import Finish
from router.text.template import Chat, Message
from router.validation import MAX_MESSAGES, GenerationRequest, Prompt, check_count

logger = logging.getLogger(__name__)

Metadata = Iterable[tuple[str, str | bytes]] | None

INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name
HEALTH_WATCH_INTERVAL_S = 0.25

_STATUS_CODES = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.TooLarge: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_FINISH_REASONS = {
    Finish.STOP: inference_pb2.FINISH_REASON_STOP,
    Finish.LENGTH: inference_pb2.FINISH_REASON_LENGTH,
}


def status_code(error: errors.BatonError) -> grpc.StatusCode:
    codes = (code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))
    return next(codes, grpc.StatusCode.INTERNAL)


def authenticate(service: Service, metadata: Metadata) -> None:
    service.authenticate(next((str(value) for key, value in metadata or () if key == "authorization"), None))


async def generate(
    service: Service, request: GenerateRequest, metadata: Metadata
) -> AsyncGenerator[GenerateResponse, None]:
    """Raises `BatonError`. Read it under `contextlib.aclosing`, so that leaving early stops the work."""
    authenticate(service, metadata)
    with await service.start(_read_request(request)) as generation:
        async for delta in generation:
            yield _response(delta, generation.id)


async def complete(service: Service, request: GenerateRequest, metadata: Metadata) -> GenerateResponse:
    """Raises `BatonError`."""
    authenticate(service, metadata)
    with await service.start(_read_request(request)) as generation:
        return _response(await generation.whole(), generation.id)


def _read_request(request: GenerateRequest) -> GenerationRequest:
    sampling = request.sampling
    _refuse_unknown_fields(request)
    _refuse_unknown_fields(sampling)
    return GenerationRequest(
        prompt=_read_prompt(request),
        model=request.model,
        max_tokens=sampling.max_tokens if sampling.HasField("max_tokens") else None,
        clamp_max_tokens=sampling.clamp_max_tokens,
        temperature=sampling.temperature if sampling.HasField("temperature") else 1.0,
        top_p=sampling.top_p if sampling.HasField("top_p") else 1.0,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        seed=sampling.seed if sampling.HasField("seed") else None,
        stop=tuple(sampling.stop),
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
    )


def _read_prompt(request: GenerateRequest) -> Prompt:
    match request.WhichOneof("input"):
        case "prompt":
            return request.prompt
        case "token_ids":
            return request.token_ids.ids
        case "chat":
            check_count("messages", len(request.chat.messages), MAX_MESSAGES)  # before converting a million
            return Chat([Message(message.role, message.content) for message in request.chat.messages])
    raise errors.InvalidRequest("one of prompt, token_ids and chat is required", "input")


def _refuse_unknown_fields(message: ProtoMessage) -> None:
    """A client with newer stubs may ask for something that would otherwise be dropped in silence."""
    if unknown := UnknownFieldSet(message):
        name = message.DESCRIPTOR.name
        raise errors.InvalidRequest(f"field number {unknown[0].field_number} of {name} is not supported")


def _response(delta: Delta, request_id: str) -> GenerateResponse:
    if delta.ending is None:
        return GenerateResponse(text=delta.text, token_ids=delta.token_ids)
    return GenerateResponse(
        text=delta.text,
        token_ids=delta.token_ids,
        finish_reason=_FINISH_REASONS[delta.ending.reason],
        usage=delta.ending.usage,
        timings=delta.ending.timings,
        request_id=request_id,
    )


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


class InferenceServicer(inference_pb2_grpc.InferenceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: GenerateRequest, context: ServicerContext) -> None:
        # Were this a generator, a cancel in the middle of a write would leave it to the garbage collector.
        responses = generate(self._service, request, context.invocation_metadata())
        async with _errors_as_status(context), aclosing(responses):
            async for response in responses:
                await context.write(response)

    async def Complete(self, request: GenerateRequest, context: ServicerContext) -> GenerateResponse:
        async with _errors_as_status(context):
            return await complete(self._service, request, context.invocation_metadata())


class AdminServicer(admin_pb2_grpc.AdminServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Status(
        self, request: admin_pb2.StatusRequest, context: ServicerContext
    ) -> admin_pb2.ClusterStatus:
        async with _errors_as_status(context):
            authenticate(self._service, context.invocation_metadata())
            return await self._service.status()

    async def Drain(
        self, request: admin_pb2.DrainRequest, context: ServicerContext
    ) -> admin_pb2.DrainResponse:
        async with _errors_as_status(context):
            authenticate(self._service, context.invocation_metadata())
            await self._service.backend.drain(request.worker_id)
            return admin_pb2.DrainResponse()


class HealthServicer(health_pb2_grpc.HealthServicer):
    """Asks the backend each time, where the stock servicer would need telling of every change."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        """Reports NOT_SERVING from now on, and ends the watches so that they do not delay a shutdown."""
        self._stopping.set()

    async def Check(self, request: HealthCheckRequest, context: ServicerContext) -> HealthCheckResponse:
        response = self._health(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f'health is reported for "" and "{INFERENCE}"')
        return response

    async def Watch(self, request: HealthCheckRequest, context: ServicerContext) -> None:
        sent = None
        while True:
            last = self._stopping.is_set()
            if (response := self._health(request.service)) != sent:
                await context.write(sent := response)
            if last:
                return
            # The backend announces no changes, so it is sampled for as long as somebody watches.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), HEALTH_WATCH_INTERVAL_S)

    def _health(self, name: str) -> HealthCheckResponse:
        if name not in ("", INFERENCE):
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        serving = not self._stopping.is_set() and self._service.backend.ready()
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
