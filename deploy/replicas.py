"""The Ray Serve deployments. Each is a thin shell around a part that knows nothing of Ray."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve._private import replica as serve_replica
from ray.serve._private.replica import add_port_to_grpc_server
from ray.serve.exceptions import RayServeException
from ray.serve.grpc_util import RayServegRPCContext
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from cluster.control.client import ControlClient
from cluster.control.server import ControlPlane
from cluster.errors import BatonError, Unavailable
from cluster.hub import fetch_model
from cluster.model_spec import read_model_spec
from cluster.rpc import address
from cluster.settings import Settings
from deploy.devices import Devices
from protos.inference_pb2 import GenerateRequest, GenerateResponse
from router.api import grpc as grpc_api
from router.api.http import build_app
from router.dispatch.cluster_backend import ClusterBackend
from router.listeners import Listeners
from router.service import Service
from workers.process.ranks import Placement
from workers.process.supervisor import Supervisor

# How long running requests may go on once the cluster is told to stop.
SHUTDOWN_GRACE_S = 10.0


def control_client(control_plane: DeploymentHandle) -> ControlClient:
    async def locate() -> str:
        try:
            return str(await control_plane.address.remote())
        except (RayError, RayServeException):
            raise Unavailable("the control plane is restarting") from None

    return ControlClient(locate)


def _confine_to_node() -> str:
    """Makes the calling replica listen only on this node's address, and returns that.

    After its constructor, every replica opens a port for calls from other deployments, on every interface
    and with no setting to say otherwise. A test of the cluster's listening sockets guards this patch.
    """
    host = ray.util.get_node_ip_address()
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(
        server, address(host, 0)
    )
    return host


class ControlPlaneReplica:
    async def __init__(self) -> None:  # type: ignore[misc]
        self._control_plane = ControlPlane()
        await self._control_plane.start(_confine_to_node())

    async def address(self) -> str:
        return self._control_plane.address

    async def __del__(self) -> None:
        """Serve stops every deployment at once, and the others need this one while they drain."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._control_plane.emptied(), SHUTDOWN_GRACE_S + 2)


class WorkerReplica:
    _supervisor: Supervisor | None = None

    async def __init__(  # type: ignore[misc]
        self, role: str, settings: Settings, devices: Devices, control_plane: DeploymentHandle
    ) -> None:
        folder = await asyncio.to_thread(fetch_model, settings.model, weights=True)
        placement = Placement(
            host=_confine_to_node(),
            devices=devices.assigned(ray.get_gpu_ids(), settings.tp_of(role)),
            sharers=devices.sharers,
        )
        self._supervisor = Supervisor(
            role, replace(settings, model=str(folder), api_key=None), placement, control_client(control_plane)
        )
        await self._supervisor.ready()

    async def check_health(self) -> None:
        """Serve replaces the replica once this fails, which is also how a drained worker is replaced."""
        if self._supervisor and self._supervisor.ended.is_set():
            raise Unavailable(self._supervisor.failure or "drained")

    async def __del__(self) -> None:
        if self._supervisor:
            await self._supervisor.stop(SHUTDOWN_GRACE_S + 1)


@serve.ingress()
class RouterReplica:
    """Answers through Serve's proxies and, given `listen`, on ports of its own, which cost far less."""

    _backend: ClusterBackend | None = None
    _listeners: Listeners | None = None

    async def __init__(  # type: ignore[misc]
        self, settings: Settings, listen: bool, control_plane: DeploymentHandle, *pools: DeploymentHandle
    ) -> None:
        """`pools` are never called: binding them here is what makes them part of the application."""
        _confine_to_node()
        control = control_client(control_plane)
        try:
            self._backend = ClusterBackend(control, settings.model_name, settings.max_queue)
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
