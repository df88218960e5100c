"""A whole cluster on a virtual clock: the real dispatchers, engines, schedulers and autoscaler.

cluster = SimulatedCluster(settings, cost)
request = cluster.submit(4000, max_tokens=1024, stop_after=300, at=2.5)
cluster.run(after_event=check)
request.record.ttft, request.worst_itl
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, cast

from cluster.config.settings import Settings
from cluster.control.routers import RouterRegistry
from cluster.requests import Sampling, TokenRequest
from cluster.timeouts import BUSY_REPORT_S, SWEEP_S, TICK_S
from loadgen.simulation.clock import VirtualClock
from loadgen.simulation.config import SimulationConfig
from loadgen.simulation.cost.model import CostModel
from loadgen.simulation.pools import Pools
from loadgen.simulation.request import SimulatedRequest
from loadgen.simulation.session import SimulatedSession
from loadgen.simulation.worker import FIRST_PROMPT_ID, STOP_ID, SimulatedWorker
from protos.control_pb2 import Member, Membership
from protos.routers_pb2 import RouterReport, RouterState
from protos.worker_pb2 import Report
from router.dispatch.dispatcher import Dispatcher
from router.inputs.validation import LengthLimit
from router.metrics.requests import RequestMetrics

# This is an assumption, for one gRPC message between two Python processes.
MESSAGE_LATENCY_S = 0.0005


class SimulatedCluster:
    """Raises `SetupError` if a worker does not fit. Clients give up after `timeout_s`, so every run ends."""

    def __init__(
        self,
        settings: Settings,
        cost: CostModel,
        *,
        startup_s: float = SimulationConfig.worker_startup,
        timeout_s: float = SimulationConfig.timeout,
        acceptance: float = SimulationConfig.acceptance,
        latency_s: float = MESSAGE_LATENCY_S,
        worker_type: type[SimulatedWorker] = SimulatedWorker,
    ) -> None:
        self.clock = clock = VirtualClock()
        self.pools = Pools(settings, cost, clock, startup_s, self._publish, worker_type, acceptance)
        self.max_model_len = next(iter(self.pools.limits.values())).max_model_len
        self.metrics = RequestMetrics()  # The routers share it. It leaves out the ITL, which records hold.
        self.metrics.itl = cast(Any, _Unobserved())
        self.dispatchers = [
            Dispatcher(self._connect, self.metrics, settings, clock) for _ in range(settings.routers)
        ]
        self.in_flight: dict[SimulatedRequest, None] = {}  # In order of sending.
        self._timeout_s, self._latency_s = timeout_s, latency_s
        self._routers = RouterRegistry(clock)
        self._next_router = itertools.cycle(self.dispatchers)
        self._passage_ids: dict[object, int] = {}
        self._unfinished = 0
        self._keeps_sizes = False

        self.pools.start()
        clock.every(TICK_S, self._tick)
        clock.every(BUSY_REPORT_S, self._exchange_queues)
        if settings.workers or any(bounds.least < bounds.most for bounds in settings.bounds.values()):
            self.keep_pools_at_size()
        clock.run(lambda: False, until=0)  # The routers connect to the workers.

    @property
    def workers(self) -> list[SimulatedWorker]:
        """The workers that have loaded the model and have not left."""
        return self.pools.present

    @property
    def length_limit(self) -> LengthLimit:
        return LengthLimit.tighter_of(self.max_model_len, self.dispatchers[0].kv_token_limit)

    def keep_pools_at_size(self) -> None:
        """Pools of a fixed size need this only if they can lose workers, so other runs save the time."""
        if not self._keeps_sizes:
            self._keeps_sizes = True
            self.clock.every(SWEEP_S, lambda: self.pools.scale(self._routers.pending_by_role()))

    def passage(self, tokens: int, key: object = None) -> list[int]:
        """Token ids for a prompt, or a part of one. Passages match only if they were given the same key."""
        ids = self._passage_ids
        return [ids.setdefault(object() if key is None else key, FIRST_PROMPT_ID + len(ids))] * tokens

    def submit(
        self,
        prompt: int | list[int],
        max_tokens: int,
        *,
        at: float | None = None,
        stop_after: int | None = None,
        background: bool = False,
        router: int | None = None,
        on_end: Callable[[SimulatedRequest], None] | None = None,
    ) -> SimulatedRequest:
        """Sends a request at the time `at`, or now. A `prompt` that is a number shares nothing with others.

        With `stop_after`, the request has a stop id, which the model draws as that token of the answer.
        Routers take requests in turn, unless `router` names one.
        """
        ids = self.passage(prompt) if isinstance(prompt, int) else prompt
        spec = TokenRequest(
            ids,
            max_tokens,
            stop_ids=frozenset([STOP_ID] if stop_after else []),
            sampling=Sampling(seed=len(ids) + stop_after - 1 if stop_after else 0),
            background=background,
        )

        def send() -> None:
            self.in_flight[request] = None
            dispatcher = next(self._next_router) if router is None else self.dispatchers[router]
            request.send(dispatcher, self.length_limit)

        def end(request: SimulatedRequest) -> None:
            del self.in_flight[request]
            self._unfinished -= 1
            if on_end:
                on_end(request)

        request = SimulatedRequest(spec, self.clock.now if at is None else at, self.clock, end)
        self._unfinished += 1
        self.clock.at(request.record.scheduled, send)
        return request

    def run(self, until: float = math.inf, after_event: Callable[[], object] = lambda: None) -> None:
        """Runs to the time `until` if it is given, and otherwise until every submitted request has ended.

        To observe at intervals instead of after every event, use `clock.every`.
        """

        def done() -> bool:
            after_event()
            return until == math.inf and not self._unfinished

        self.clock.run(done, until)

    def _connect(
        self, member: Member, on_report: Callable[[Report], None], on_lost: Callable[[], None]
    ) -> SimulatedSession:
        return SimulatedSession(
            self.pools.workers[member.id], on_report, on_lost, self.clock, self._latency_s
        )

    def _publish(self, membership: Membership) -> None:
        for dispatcher in self.dispatchers:
            dispatcher.update(membership)

    def _tick(self) -> None:
        for dispatcher in self.dispatchers:
            dispatcher.tick()
        for request in self.in_flight:
            if self.clock.now - request.record.sent < self._timeout_s:
                break
            request.abandon("timeout", f"no complete answer within {self._timeout_s:g} s")

    def _exchange_queues(self) -> None:
        for number, dispatcher in enumerate(self.dispatchers):
            state = RouterState(
                id=f"router-{number}",
                unstarted=dispatcher.unstarted,
                pending_by_role=dispatcher.pending_by_role(),
            )
            routers = self._routers.exchange(RouterReport(state=state)).routers
            dispatcher.unstarted_elsewhere = sum(router.unstarted for router in routers) - state.unstarted


class _Unobserved:
    """Replaces a histogram that would be observed for every token, to save time."""

    def observe(self, seconds: float) -> None:
        pass
