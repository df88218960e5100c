"""The router's replica."""

import asyncio
import gc
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress

from google.protobuf.message import Message
from ray import serve
from ray.serve.grpc_util import RayServegRPCContext
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from cluster.config.settings import Settings
from cluster.control.client import RETRY_S
from cluster.errors import BatonError, TooLarge, Unavailable
from deploy.freeze_guard import FreezeGuard
from deploy.ray.replicas.logs import log_with_serve
from deploy.ray.replicas.node import confine_to_node, control_client
from protos.inference_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    EmbedRequest,
    EmbedResponse,
    GenerateRequest,
    GenerateResponse,
    RerankRequest,
    RerankResponse,
    TokenizeRequest,
    TokenizeResponse,
)
from router.api.grpc import servicer as grpc_api
from router.api.grpc.pooling import embed, rerank
from router.api.http import build_app
from router.api.listeners import Listeners
from router.dispatch.cluster_backend import ClusterBackend
from router.inputs.validation import MAX_BODY_BYTES
from router.models import ServedModels
from router.service import build_service


@serve.ingress()
class RouterReplica:
    """Answers through Serve's proxies. With `listen` it also opens its own ports, which use far less CPU."""

    _backend: ClusterBackend | None = None
    _listeners: Listeners | None = None

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        listen: bool,
        control_plane: DeploymentHandle,
        *pools: DeploymentHandle,
    ) -> None:
        """`pools` are never called: binding them here is what makes them part of the application."""
        confine_to_node(settings.interface)
        log_with_serve("baton")
        log_with_serve("router")
        self._control = control = control_client(control_plane)
        self._grace_s = settings.shutdown_grace_s
        self._allowed_origins = settings.allowed_origins
        try:
            models = ServedModels(settings)
            self._backend = ClusterBackend(control, settings, models)
            await models.started()
            self._service = build_service(self._backend, settings, models)
            if listen:
                self._listeners = await Listeners.from_settings(self._service, settings)
        except BatonError as error:
            await control.deregister("router", str(error))
            raise
        gc.freeze()  # A full collection over Ray's objects would pause every stream.
        self._guard = FreezeGuard()

    async def reconfigure(self, user_config: dict[str, str]) -> None:
        """Serve calls this, and restarts nothing, when only the model's settings have changed.

        They travel through the router because the control plane's `user_config` belongs to the user.
        """
        while "model_settings" in user_config:
            with suppress(Unavailable):
                await self._control.declare(user_config["model_settings"])
                return
            await asyncio.sleep(RETRY_S)

    def __serve_build_asgi_app__(self) -> Starlette:
        return build_app(self._service, self._allowed_origins, proxied=True)

    async def Generate(
        self, request: GenerateRequest, grpc_context: RayServegRPCContext
    ) -> AsyncIterator[GenerateResponse]:
        with self._proxied(request, grpc_context):
            async with aclosing(grpc_api.generate(self._service, request)) as answer:
                async for response in answer:
                    yield response

    async def Complete(self, request: GenerateRequest, grpc_context: RayServegRPCContext) -> GenerateResponse:
        with self._proxied(request, grpc_context):
            return await grpc_api.complete(self._service, request)

    async def Tokenize(self, request: TokenizeRequest, grpc_context: RayServegRPCContext) -> TokenizeResponse:
        with self._proxied(request, grpc_context):
            return await grpc_api.tokenize(self._service, request)

    async def Detokenize(
        self, request: DetokenizeRequest, grpc_context: RayServegRPCContext
    ) -> DetokenizeResponse:
        with self._proxied(request, grpc_context):
            return await grpc_api.detokenize(self._service, request)

    async def Embed(self, request: EmbedRequest, grpc_context: RayServegRPCContext) -> EmbedResponse:
        with self._proxied(request, grpc_context):
            return await embed(self._service, request)

    async def Rerank(self, request: RerankRequest, grpc_context: RayServegRPCContext) -> RerankResponse:
        with self._proxied(request, grpc_context):
            return await rerank(self._service, request)

    @contextmanager
    def _proxied(self, request: Message, context: RayServegRPCContext) -> Iterator[None]:
        """Checks the API key of a gRPC call from Serve's proxy, and maps a failure to its status code."""
        try:
            with grpc_api.authenticated(self._service, context):
                # The proxy has already read it, whatever its size, unless its own limit was lowered.
                if request.ByteSize() > MAX_BODY_BYTES:
                    raise TooLarge(f"the message is over the limit of {MAX_BODY_BYTES} bytes")
                yield
        except BatonError as error:
            context.set_code(grpc_api.status_code(error))
            context.set_details(str(error))
            raise

    async def __del__(self) -> None:
        if self._listeners and self._backend:
            # Requests that outlast the grace period fail before the ports close, so their clients learn why.
            asyncio.get_running_loop().call_later(self._grace_s, self._backend.close)
            await self._listeners.stop(self._grace_s + 1)
        if self._backend:
            await self._backend.deregister()
