"""The real dispatcher, engines and schedulers, with every message delivered by hand."""

import random

import pytest

from cluster.errors import Overloaded, Unavailable
from cluster.requests import TokenRequest
from protos.control_pb2 import Compatibility, Member, Membership, Profile
from protos.worker_pb2 import Commands, Report
from router.dispatch.dispatcher import MAX_ATTEMPTS, WORKER_WAIT_S, Dispatcher
from router.metrics import RequestMetrics
from tests.fake_model import VOCAB, Clock, FakeWorker, answer
from workers.engine import Delivery


class Line:
    """A transport whose two directions move only when told to."""

    def __init__(self, worker, on_report, on_lost):
        self.worker, self.on_report, self.on_lost = worker, on_report, on_lost
        self._next = Commands()

    def commands(self):
        return self._next

    def close(self):
        self.worker.engine.inbox.put(Delivery(self.worker.session, None))

    def deliver_commands(self):
        self.worker.engine.inbox.put(Delivery(self.worker.session, self._next))
        self._next = Commands()

    def deliver_report(self):
        if not self.worker.session.reports.empty():
            self.on_report(self.worker.session.reports.get())


class Simulation:
    def __init__(self, roles, seed=0, max_queue=1000, **limits):
        self.random, self.clock, self.limits = random.Random(seed), Clock(), limits
        self.metrics = RequestMetrics()
        self.dispatcher = Dispatcher(self._connect, self.metrics, max_queue, self.clock)
        self.workers, self.members, self.lines, self.hired = {}, {}, {}, 0
        for role in roles:
            self.hire(role)

    def _connect(self, member, on_report, on_lost):
        self.lines[member.id] = Line(self.workers[member.id], on_report, on_lost)
        return self.lines[member.id]

    def hire(self, role):
        self.hired += 1
        name = f"{role}-{self.hired}"
        self.workers[name] = worker = FakeWorker(
            self.clock, overlaps=self.random.random() < 0.5, **self.limits
        )
        profile = Profile(kv_pages_total=worker.limits.page_count, compatibility=Compatibility(page_size=4))
        self.members[name] = Member(id=name, role=role, state="ready", rank_addresses=[name], profile=profile)
        self.publish()

    def publish(self):
        self.dispatcher.update(Membership(members=self.members.values()))
        for line in self.lines.values():
            line.on_report(Report())

    def kill(self, name):
        del self.workers[name], self.members[name]
        line = self.lines.pop(name)
        for notice in self.random.sample([line.on_lost, self.publish], 2):
            notice()

    def carry(self, worker, fail=False):
        if worker.outbox:
            worker.carry(None if fail else self.workers.get(worker.outbox[0][0].destination.worker_id))

    def move(self):
        name = self.random.choice(list(self.workers))
        worker, line = self.workers[name], self.lines[name]
        moves = [line.deliver_commands, worker.engine.step, line.deliver_report, lambda: self.carry(worker)]
        self.random.choice(moves)()

    def settle(self, requests=()):
        for _ in range(50_000):
            if all(request.ended for request in requests):
                break
            self.move()
        for _ in range(12):
            for name, worker in self.workers.items():
                self.lines[name].deliver_commands()
                worker.engine.step()
                self.carry(worker)

    def assert_clean(self):
        for worker in self.workers.values():
            worker.assert_clean()
        assert not any(worker.tickets or worker.backlog for worker in self.dispatcher.fleet.workers.values())

    def count(self, metric, **labels):
        return self.metrics.registry.get_sample_value(metric, labels) or 0


async def read(request):
    return [token async for tokens in request for token in tokens]


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
async def test_any_interleaving_of_cancels_deaths_and_broken_links_ends_each_request_once(first_seed):
    for seed in range(first_seed, first_seed + 50):
        roles = [["prefill", "decode"], ["prefill", "prefill", "decode", "decode"], ["colocated"] * 2][
            seed % 3
        ]
        simulation = Simulation(roles, seed, page_count=16, max_batch_size=3, max_step_tokens=12)
        chance, requests, closed, faults = simulation.random, [], set(), 0
        for _ in range(600):
            simulation.move()
            if chance.random() < 0.025:
                prompt = [chance.randrange(VOCAB) for _ in range(chance.randint(1, 34))]
                ask = TokenRequest(prompt, chance.choice([1, 2, 9, 30]), frozenset({0, 1, 2}))
                requests.append(simulation.dispatcher.open(ask))
            if requests and chance.random() < 0.007:
                closed.add(request := chance.choice(requests))
                request.close()
            if faults < MAX_ATTEMPTS - 1 and chance.random() < 0.006:
                faults += 1
                name = chance.choice(list(simulation.workers))
                if simulation.workers[name].outbox and chance.random() < 0.5:
                    simulation.carry(simulation.workers[name], fail=True)
                else:
                    simulation.kill(name)
                    simulation.hire(name.partition("-")[0])
        simulation.settle(requests)

        for request in requests:
            assert request.ended, f"seed {seed}"
            expected = answer(request.ask.prompt_ids, request.ask.max_tokens, request.ask.stop_ids)
            got = await read(request)
            assert got == (expected[: len(got)] if request in closed else expected), f"seed {seed}"
            timings = request.timings()
            assert min(value for _, value in timings.ListFields() or [(None, 0)]) >= 0
            request.close()
        ends = sum(simulation.count("baton_requests_total", outcome=how) for how in ("finished", "closed"))
        assert ends == len(requests)
        simulation.assert_clean()


async def test_an_answer_of_one_token_needs_no_decode_worker():
    simulation = Simulation(["prefill", "decode"])
    request = simulation.dispatcher.open(TokenRequest([1, 2, 3], 1))
    simulation.settle([request])
    assert await read(request) == answer([1, 2, 3], 1)
    assert simulation.workers["decode-2"].counters.kv_transfer_bytes == 0
    simulation.assert_clean()


def test_work_is_spread_and_a_draining_worker_gets_none():
    simulation = Simulation(["prefill", "prefill", "decode", "decode", "decode"])
    simulation.members["decode-5"].state = "draining"
    simulation.publish()
    requests = [simulation.dispatcher.open(TokenRequest([n] * 10, 5)) for n in range(8)]
    simulation.settle(requests)
    received = [simulation.workers[f"decode-{n}"].counters.kv_transfer_bytes for n in (3, 4, 5)]
    assert received == [40, 40, 0]
    assert all(simulation.workers[f"prefill-{n}"].counters.prefill_tokens for n in (1, 2))


def test_a_full_queue_refuses_until_a_request_starts():
    simulation = Simulation(["colocated"], max_queue=2)
    requests = [simulation.dispatcher.open(TokenRequest([1], 5)) for _ in range(2)]
    with pytest.raises(Overloaded, match="--max-queue"):
        simulation.dispatcher.open(TokenRequest([1], 5))
    simulation.settle(requests)
    assert not simulation.dispatcher.open(TokenRequest([1], 5)).ended


async def test_a_request_waits_for_a_worker_but_not_for_ever():
    simulation = Simulation(["prefill"])
    early = simulation.dispatcher.open(TokenRequest([1], 5))
    simulation.clock.now += WORKER_WAIT_S
    late = simulation.dispatcher.open(TokenRequest([2], 5))
    simulation.clock.now += 1
    simulation.dispatcher.tick()
    with pytest.raises(Unavailable, match="no worker became ready"):
        await read(early)
    simulation.hire("decode")
    simulation.settle([late])
    assert await read(late) == answer([2], 5)


async def test_a_request_that_keeps_losing_workers_is_given_up():
    simulation = Simulation(["colocated"])
    request = simulation.dispatcher.open(TokenRequest([1], 5))
    for _ in range(MAX_ATTEMPTS):
        simulation.kill(next(iter(simulation.workers)))
        simulation.hire("colocated")
    with pytest.raises(Unavailable, match=f"after {MAX_ATTEMPTS} attempts"):
        await read(request)
    assert simulation.count("baton_request_migrations_total") == MAX_ATTEMPTS - 1


async def test_a_dead_worker_that_is_still_listed_costs_no_more_attempts():
    simulation = Simulation(["colocated"])
    request = simulation.dispatcher.open(TokenRequest([1], 5))
    for _ in range(2 * MAX_ATTEMPTS):
        simulation.lines["colocated-1"].on_lost()
        simulation.dispatcher.tick()
    assert not simulation.dispatcher.fleet.can_serve()
    simulation.kill("colocated-1")
    simulation.hire("colocated")
    simulation.settle([request])
    assert (await read(request), request.attempts) == (answer([1], 5), 2)


def test_a_request_is_refused_until_its_length_can_be_checked():
    with pytest.raises(Unavailable, match="still loading"):
        Simulation([]).dispatcher.open(TokenRequest([1], 5))


async def test_a_reservation_outlasts_a_long_wait_for_prefill():
    simulation = Simulation(["prefill", "decode"])
    request = simulation.dispatcher.open(TokenRequest([1, 2, 3], 5))
    for _ in range(100):
        simulation.clock.now += 1
        simulation.dispatcher.tick()
        simulation.lines["decode-2"].deliver_commands()
        simulation.workers["decode-2"].engine.step()
        simulation.lines["decode-2"].deliver_report()
    simulation.settle([request])
    assert (await read(request), request.attempts) == (answer([1, 2, 3], 5), 1)
