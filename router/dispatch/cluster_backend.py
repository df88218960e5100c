"""The `Backend` that the APIs use in production: a dispatcher, connected to the workers and control plane."""

import asyncio
import logging
from contextlib import suppress

from cluster.config.public import public_settings
from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.errors import BatonError, Unavailable
from cluster.members import pool_of
from cluster.model.pinning import with_model_settings
from cluster.requests import TokenRequest
from cluster.tasks import repeat
from cluster.timeouts import TICK_S
from protos.admin_pb2 import ClusterStatus, PoolStatus, RolloutRequest, RolloutStatus, WorkerStatus
from protos.control_pb2 import Member, Membership
from protos.routers_pb2 import RouterState
from protos.worker_pb2 import Load
from router.backend import TokenStream
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.generations import Dispatchers
from router.dispatch.session import GrpcSession
from router.inputs.caller import current_caller
from router.metrics.exposition import Exposition
from router.metrics.reporter import RouterReporter
from router.metrics.request_log import record_invalid
from router.metrics.requests import RequestMetrics
from router.models import ServedModels

log = logging.getLogger(__name__)

LAST_SPANS_S = 1.5  # how long a router that stops waits for its collector


class ClusterBackend:
    """With `models`, it keeps them in step with the cluster's generations."""

    def __init__(
        self, control: ControlClient, settings: Settings, models: ServedModels | None = None
    ) -> None:
        self._control = control
        self._metrics = RequestMetrics.from_settings(settings)
        self._settings = settings
        self._models = models
        if models:
            models.on_turned_away = lambda outcome: self._metrics.count(outcome, current_caller().key)
        self._reporter = RouterReporter(
            control.exchange, self._metrics, self._queue_state, self._set_unstarted_elsewhere
        )
        self._dispatchers = Dispatchers(
            lambda: Dispatcher(GrpcSession, self._metrics, settings, on_pending=self._reporter.report_soon)
        )
        jobs = (self._watch, self._tick, self._reporter.run)
        self._tasks = [asyncio.create_task(repeat(job, TICK_S, log)) for job in jobs]

    @property
    def _dispatcher(self) -> Dispatcher:
        """The dispatcher of the generation that takes new requests."""
        return self._dispatchers[self._models.current.generation if self._models else ""]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for dispatcher in self._dispatchers:
            dispatcher.close()

    async def deregister(self) -> None:
        """Closes, and deregisters with a last report, so that none of this router's counts is lost."""
        self.close()
        await self._reporter.report(with_counters=True, deregister=True)
        if tracer := self._metrics.tracer:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(tracer.close), LAST_SPANS_S)

    def _queue_state(self) -> RouterState:
        dispatchers, paused = self._dispatchers, self._models.waiting if self._models else 0
        state = RouterState(
            unstarted=paused + sum(each.unstarted for each in dispatchers),
            pending=paused + sum(len(each.pending) for each in dispatchers),
            pending_by_role=dispatchers.pending_by_role(),
            models=self._models.state() if self._models else None,
        )
        state.models.in_use.extend(dispatchers.in_use() - set(state.models.in_use))
        return state

    def _set_unstarted_elsewhere(self, unstarted: int) -> None:
        self._dispatchers.set_unstarted_elsewhere(unstarted)

    async def _watch(self) -> None:
        await self._control.watch(self._update)

    def _update(self, membership: Membership) -> None:
        self._dispatchers.update(membership)
        if self._models:
            self._models.follow(membership.generations)

    async def _tick(self) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.tick()

    def ready(self) -> bool:
        """A pause counts as ready, because requests are still accepted."""
        return bool(self._models and self._models.paused) or self._dispatcher.ready()

    def kv_token_limit(self) -> int | None:
        return self._dispatcher.kv_token_limit

    def check_room(self, background: bool) -> None:
        self._reporter.wake()
        self._dispatcher.check_room(background, current_caller())

    def count_invalid(self, error: BatonError) -> None:
        if not (caller := current_caller()).accepted:
            self._reporter.wake()
            record_invalid(caller, error, self._metrics)

    def open(self, request: TokenRequest, leader: TokenStream | None = None) -> TokenStream:
        self._reporter.wake()
        stream = self._dispatchers[request.generation].open(request, leader, caller := current_caller())
        caller.accepted = True
        return stream

    async def status(self) -> ClusterStatus:
        snapshot = await self._control.status()
        members = sorted(snapshot.members, key=lambda member: (member.role != "prefill", member.id))
        return ClusterStatus(
            model=self._settings.model_name,
            workers=[_worker_status(member, snapshot.loads[member.id]) for member in members],
            pools=snapshot.pools,
            settings=public_settings(
                with_model_settings(self._settings, snapshot.generations.serving.settings_json)
            ),
            decisions=snapshot.decisions,
            waiting_for_worker=sum(router.pending for router in self._reporter.routers()),
            generation=snapshot.generations.serving.id,
            rollout=snapshot.generations.rollout if snapshot.generations.rollout.number else None,
        )

    async def drain(self, worker_id: str) -> None:
        await self._control.drain(worker_id)

    async def scale(self, role: str, size: str) -> PoolStatus:
        return await self._control.scale(role, size)

    async def rollout(self, request: RolloutRequest) -> RolloutStatus:
        return await self._control.rollout(request)

    async def metrics(self) -> bytes:
        reporter, snapshot = self._reporter, None
        try:
            snapshot = await self._control.status()
        except Unavailable:
            reporter.mark_disconnected()  # Do not report: a second timeout would outlast the scraper's own.
        else:
            for member in snapshot.members:
                reporter.aggregator.record_worker(
                    member.id, pool_of(member), snapshot.loads[member.id].counters
                )
            await reporter.report(with_counters=True)
        # Routers that are out of sync have different totals. A scraper that alternates between them would
        # read each dip as a counter reset, so leave the counters out: a gap does no harm.
        totals = reporter.aggregator.totals() if reporter.in_sync or self._settings.routers == 1 else None
        return Exposition(self._settings, self._metrics, totals, snapshot, reporter.routers()).text()


def _worker_status(member: Member, load: Load) -> WorkerStatus:
    return WorkerStatus(
        id=member.id,
        role=member.role,
        state=member.state,
        node=member.node,
        tp=len(member.pids),
        pids=member.pids,
        waiting=load.waiting,
        running=load.running,
        kv_pages_held=load.kv_pages_held,
        kv_pages_cached=load.kv_pages_cached,
        kv_pages_total=member.profile.kv_pages_total,
        device=member.profile.device,
        dtype=member.profile.compatibility.dtype,
        kernels=member.profile.kernels,
        kv_channels=load.kv_channels,
        weights=member.profile.compatibility.weights,
        generation=member.generation,
    )
