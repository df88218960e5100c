"""The router's replica."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import aclosing

from ray import serve
from ray.serve.grpc_util import RayServegRPCContext
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from cluster.errors import BatonError
from cluster.hub import fetch_model
from cluster.model_spec import read_model_spec
from cluster.settings import Settings
from deploy.replicas.node import SHUTDOWN_GRACE_S, confine_to_node, control_client
from protos.inference_pb2 import GenerateRequest, GenerateResponse
from router.api import grpc as grpc_api
from router.api.http import build_app
from router.dispatch.cluster_backend import ClusterBackend
from router.listeners import Listeners
from router.service import Service


@serve.ingress()
class RouterReplica:
    """Answers through Serve's proxies and, given `listen`, on ports of its own, which cost far less."""

    _backend: ClusterBackend | None = None
    _listeners: Listeners | None = None

    async def __init__(  # type: ignore[misc]
        self, settings: Settings, listen: bool, control_plane: DeploymentHandle, *pools: DeploymentHandle
    ) -> None:
        """`pools` are never called: binding them here is what makes them part of the application."""
        confine_to_node()
        control = control_client(control_plane)
        try:
            self._backend = ClusterBackend(control, settings)
            self._service = await asyncio.to_thread(_build_service, self._backend, settings)
            if listen:
                self._listeners = await Listeners.start(
                    self._service, settings.host, settings.http_port, settings.grpc_port
                )
        except BatonError as error:
            await control.leave("router", str(error))
            raise
        gc.freeze()  # A full collection over Ray's objects would pause every stream.

    def __serve_build_asgi_app__(self) -> Starlette:
        return build_app(self._service)

    async def Generate(
        self, request: GenerateRequest, grpc_context: RayServegRPCContext
    ) -> AsyncIterator[GenerateResponse]:
        try:
            async with aclosing(
                grpc_api.generate(self._service, request, grpc_context.invocation_metadata())
            ) as answer:
                async for response in answer:
                    yield response
        except BatonError as error:
            _set_status(grpc_context, error)
            raise

    async def Complete(self, request: GenerateRequest, grpc_context: RayServegRPCContext) -> GenerateResponse:
        try:
            return await grpc_api.complete(self._service, request, grpc_context.invocation_metadata())
        except BatonError as error:
            _set_status(grpc_context, error)
            raise

    async def __del__(self) -> None:
        if self._listeners and self._backend:
            # Requests still running then are failed first, so that their clients are told why.
            asyncio.get_running_loop().call_later(SHUTDOWN_GRACE_S, self._backend.close)
            await self._listeners.stop(SHUTDOWN_GRACE_S + 1)
        if self._backend:
            self._backend.close()


def _set_status(context: RayServegRPCContext, error: BatonError) -> None:
    context.set_code(grpc_api.status_code(error))
    context.set_details(str(error))


def _build_service(backend: ClusterBackend, settings: Settings) -> Service:
    folder = fetch_model(settings.model, weights=False)
    spec = read_model_spec(folder)
    return Service(
        backend,
        model_name=settings.model_name,
        folder=folder,
        vocab_size=spec.vocab_size,
        eos_ids=spec.eos_ids,
        max_model_len=settings.context_limit(spec.max_positions),
        api_key=settings.api_key,
    )
