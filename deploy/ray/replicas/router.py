"""The router's replica."""

import asyncio
import gc
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager

from ray import serve
from ray.serve.grpc_util import RayServegRPCContext
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from cluster.config.settings import Settings
from cluster.errors import BatonError
from cluster.timeouts import SHUTDOWN_GRACE_S
from deploy.model_check import check_model
from deploy.ray.replicas.logs import log_with_serve
from deploy.ray.replicas.node import confine_to_node, control_client
from protos.inference_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    GenerateRequest,
    GenerateResponse,
    TokenizeRequest,
    TokenizeResponse,
)
from router.api.grpc import servicer as grpc_api
from router.api.http import build_app
from router.api.listeners import Listeners
from router.dispatch.cluster_backend import ClusterBackend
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
        model_checked: bool,
        control_plane: DeploymentHandle,
        *pools: DeploymentHandle,
    ) -> None:
        """`pools` are never called: binding them here is what makes them part of the application."""
        confine_to_node(settings.interface)
        log_with_serve("baton")
        log_with_serve("router")
        control = control_client(control_plane)
        self._allowed_origins = settings.allowed_origins
        try:
            if not model_checked:
                await asyncio.to_thread(check_model, settings, in_host_memory=False)
            self._backend = ClusterBackend(control, settings)
            self._service = await asyncio.to_thread(build_service, self._backend, settings)
            if listen:
                self._listeners = await Listeners.from_settings(self._service, settings)
        except BatonError as error:
            await control.deregister("router", str(error))
            raise
        gc.freeze()  # A full collection over Ray's objects would pause every stream.

    def __serve_build_asgi_app__(self) -> Starlette:
        return build_app(self._service, self._allowed_origins)

    async def Generate(
        self, request: GenerateRequest, grpc_context: RayServegRPCContext
    ) -> AsyncIterator[GenerateResponse]:
        with self._proxied(grpc_context):
            async with aclosing(grpc_api.generate(self._service, request)) as answer:
                async for response in answer:
                    yield response

    async def Complete(self, request: GenerateRequest, grpc_context: RayServegRPCContext) -> GenerateResponse:
        with self._proxied(grpc_context):
            return await grpc_api.complete(self._service, request)

    async def Tokenize(self, request: TokenizeRequest, grpc_context: RayServegRPCContext) -> TokenizeResponse:
        with self._proxied(grpc_context):
            return await grpc_api.tokenize(self._service, request)

    async def Detokenize(
        self, request: DetokenizeRequest, grpc_context: RayServegRPCContext
    ) -> DetokenizeResponse:
        with self._proxied(grpc_context):
            return await grpc_api.detokenize(self._service, request)

    @contextmanager
    def _proxied(self, context: RayServegRPCContext) -> Iterator[None]:
        """Checks the API key of a gRPC call from Serve's proxy, and maps a failure to its status code."""
        try:
            grpc_api.authenticate(self._service, context.invocation_metadata())
            yield
        except BatonError as error:
            context.set_code(grpc_api.status_code(error))
            context.set_details(str(error))
            raise

    async def __del__(self) -> None:
        if self._listeners and self._backend:
            # Requests that outlast the grace period fail before the ports close, so their clients learn why.
            asyncio.get_running_loop().call_later(SHUTDOWN_GRACE_S, self._backend.close)
            await self._listeners.stop(SHUTDOWN_GRACE_S + 1)
        if self._backend:
            await self._backend.deregister()
