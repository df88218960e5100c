"""The real dispatcher, engines and schedulers, with every message delivered by hand."""

import random

from cluster.config.settings import Settings
from protos.control_pb2 import Compatibility, Member, Membership, Profile
from protos.worker_pb2 import Commands, Report
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.fleet import WorkerRoom
from router.metrics.requests import RequestMetrics
from tests.support.fake_model import Clock, FakeWorker
from workers.engine.loop import SessionMessage

LOCAL_PREFILL_TOKENS = 5


class ManualTransport:
    """A transport whose two directions move only when told to."""

    def __init__(self, worker, on_report, on_lost):
        self.worker, self.on_report, self.on_lost = worker, on_report, on_lost
        self._next = Commands()

    def commands(self):
        return self._next

    def close(self):
        self.worker.engine.inbox.put(SessionMessage(self.worker.session, None))

    def deliver_commands(self, copies=1):
        for _ in range(copies):
            self.worker.engine.inbox.put(SessionMessage(self.worker.session, self._next))
        self._next = Commands()

    def deliver_report(self, copies=1):
        if not self.worker.session.reports.empty():
            for report in [self.worker.session.reports.get()] * copies:
                self.on_report(report)


class Simulation:
    def __init__(self, roles, seed=0, settings=None, **limits):
        """Unless `settings` say otherwise, every prompt goes to the prefill pool."""
        settings = settings or (
            Settings(colocated=1) if "colocated" in roles else Settings(disaggregate="always")
        )
        self.random, self.clock, self.limits = random.Random(seed), Clock(), limits
        self.metrics = RequestMetrics()
        self.dispatcher = Dispatcher(self._connect, self.metrics, settings, self.clock)
        self.workers, self.members, self.transports, self.added = {}, {}, {}, 0
        for role in roles:
            self.add_worker(role)

    def _connect(self, member, on_report, on_lost):
        self.transports[member.id] = ManualTransport(self.workers[member.id], on_report, on_lost)
        return self.transports[member.id]

    def add_worker(self, role, node=""):
        self.added += 1
        name = f"{role}-{self.added}"
        self.workers[name] = worker = FakeWorker(
            self.clock,
            overlaps=self.random.random() < 0.5,
            local_prefill_tokens=LOCAL_PREFILL_TOKENS * (role == "decode"),
            **self.limits,
        )
        profile = Profile(
            kv_pages_total=worker.limits.page_count,
            max_batch_size=worker.limits.max_batch_size,
            max_step_tokens=worker.limits.max_step_tokens,
            local_prefill_tokens=worker.limits.local_prefill_tokens,
            compatibility=Compatibility(page_size=4),
        )
        self.members[name] = Member(
            id=name, role=role, state="ready", node=node, address=name, profile=profile
        )
        self.publish()

    def publish(self):
        self.dispatcher.update(Membership(members=self.members.values()))
        for transport in self.transports.values():
            transport.on_report(Report())

    def kill(self, name):
        del self.workers[name], self.members[name]
        transport = self.transports.pop(name)
        for notice in self.random.sample([transport.on_lost, self.publish], 2):
            notice()

    def carry(self, worker, fail=False, copies=1):
        if worker.outbox:
            receiver = None if fail else self.workers.get(worker.outbox[0][0].destination.worker_id)
            worker.carry(receiver, copies=copies)

    def move(self, copies=1, stalled=None):
        name = self.random.choice(list(self.workers))
        worker, transport = self.workers[name], self.transports[name]
        match None if name == stalled else self.random.randrange(4):
            case 0:
                transport.deliver_commands(copies)
            case 1:
                worker.engine.step()
            case 2:
                for _ in range(self.random.randint(1, 3)):  # A step may send two reports.
                    transport.deliver_report(copies)
            case 3:
                self.carry(worker, copies=copies)

    def serve(self, *specs):
        requests = [self.dispatcher.open(spec) for spec in specs]
        self.settle(requests)
        return requests

    def totals(self, counter):
        return [getattr(worker.counters, counter) for worker in self.workers.values()]

    def settle(self, requests=()):
        for _ in range(50_000):
            if all(request.ended for request in requests):
                break
            self.move()
        for _ in range(3):
            for name, worker in self.workers.items():
                self.transports[name].deliver_commands()
                worker.engine.step()
                while worker.outbox:
                    self.carry(worker)

    def assert_clean(self):
        for worker in self.workers.values():
            worker.assert_clean()
        for name, worker in self.dispatcher.fleet.workers.items():
            while not self.workers[name].session.reports.empty():
                self.transports[name].deliver_report()
            limits = self.workers[name].limits
            idle = WorkerRoom(0, 0, limits.page_count * limits.page_size, limits.max_batch_size)
            assert not worker.attempt_ids and worker.room == [idle, idle]
        assert not self.dispatcher.unstarted and not self.dispatcher.pending

    def count(self, metric, **labels):
        return self.metrics.registry.get_sample_value(metric, labels) or 0


async def read(request):
    return [token async for tokens in request for token in tokens]
