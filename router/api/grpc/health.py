"""gRPC's standard health service."""

import asyncio
from contextlib import suppress

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from router.api.grpc.servicer import INFERENCE
from router.service import Service

HEALTH_WATCH_INTERVAL_S = 0.25


class BackendHealthServicer(health_pb2_grpc.HealthServicer):
    """Asks the backend on every check. The stock servicer would have to be told of every change."""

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
            # The backend announces no changes, so poll it for as long as the client watches.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), HEALTH_WATCH_INTERVAL_S)

    def _health(self, name: str) -> HealthCheckResponse:
        if name not in ("", INFERENCE):
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        serving = not self._stopping.is_set() and self._service.backend.ready()
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
