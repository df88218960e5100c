"""The autoscaler on a fake clock, then inside a real control plane."""

import asyncio
import socket

import pytest

from cluster.autoscaling.autoscaler import Autoscaler, describe
from cluster.autoscaling.throughput import ThroughputEstimator
from cluster.config.settings import Settings
from cluster.control import server
from cluster.control.client import ControlClient
from cluster.control.server import ControlPlane, Scaling
from cluster.errors import InvalidRequest
from protos.control_pb2 import Member
from protos.routers_pb2 import PendingRequests, RouterReport, RouterState
from tests.cluster.autoscaling.test_policy import worker

SETTINGS = Settings(prefill="0:2", decode="1:4", max_batch_size=10, scale_up_delay=2, scale_down_delay=10)


class Rig:
    def __init__(self, record=None, **options):
        self.now = 0
        self.scaler = Autoscaler(SETTINGS, on_gpu=False, record=record, clock=lambda: self.now, **options)

    def run(self, seconds, **workers):
        for _ in range(seconds):
            self.now += 1
            self.scaler.observe(workers, {})

    def pools(self):
        return {p.role: (p.min_workers, p.target_workers, p.max_workers) for p in self.scaler.pools()}

    def log(self):
        return [describe(decision) for decision in self.scaler.decisions]


def counting(role, steps, tokens, seconds):
    return worker(role, counters={"steps": steps, "prefill_tokens": tokens, "busy_seconds": seconds})


def test_speed_comes_from_full_steps_and_throughput_from_all():
    estimator = ThroughputEstimator(256, 0.5, now=0)
    for second in range(60):
        estimator.update({"p": counting("prefill", 10 * second, 100 * second, 0.9 * second)}, second)
    assert (estimator.speed, estimator.throughput["prefill"]) == (512, pytest.approx(100, rel=0.01))
    for second in range(60, 120):
        estimator.update({"q": counting("prefill", 8 * second, 2000 * second, 0.5 * second)}, second)
    assert (estimator.speed, estimator.throughput["prefill"]) == pytest.approx((4000, 2000), rel=0.01)


def test_a_step_longer_than_a_reading_is_still_timed_whole():
    estimator = ThroughputEstimator(256, 0.5, now=0)
    for second in range(200):
        begun, ended = second // 4 + 1, (second + 1) // 4
        estimator.update({"p": counting("prefill", begun, 256 * begun, 4 * ended)}, second)
    assert estimator.speed == pytest.approx(64, rel=0.01)


def test_what_a_worker_did_before_the_control_plane_began_is_not_demand():
    rig = Rig()
    rig.run(1, d=worker("decode"))  # Registered again, but with no heartbeat yet.
    rig.run(5, d=counting("decode", 10**6, 10**8, 10**5))
    assert rig.log() == []


def test_each_decision_has_its_reason():
    rig = Rig()
    rig.run(3, d=worker("decode", running=20, generating=20, waiting=5, reserving=5))
    rig.run(1, d=worker("decode", running=1, queued_prompt_tokens=200))
    rig.run(11, d=worker("decode"))
    assert rig.log() == [
        "decode grows from 1 to 3: 20 running and 5 waiting, and a worker has 10 batch slots",
        "prefill grows from 0 to 1: a request needs it",
        "decode shrinks from 3 to 1: 1 would have coped for 10 s; now idle",
        "prefill shrinks from 1 to 0: idle for 10 s",
    ]
    assert [decision.number for decision in rig.scaler.decisions] == [1, 2, 3, 4]


def test_new_bounds_apply_at_once_and_outlive_the_control_plane():
    rig = Rig()
    rig.scaler.configure({"decode": "2:3"})
    assert rig.pools()["decode"] == (2, 2, 3)
    rig.scaler.set_bounds("decode", "5", "a test")

    successor = Rig(rig.scaler.record())
    successor.scaler.configure({"decode": "2:3"})
    successor.run(20)
    assert successor.pools() == {"prefill": (0, 0, 2), "decode": (5, 5, 5)}
    assert successor.log() == rig.log()
    successor.scaler.configure({"decode": "1:2"})
    assert successor.log()[-1] == "decode shrinks from 5 to 2: user_config set its size to 1:2"


def test_a_new_control_plane_shrinks_nothing_before_a_whole_delay():
    rig = Rig()
    rig.run(3, d=worker("decode", running=20, generating=20))
    successor = Rig(rig.scaler.record())
    successor.run(9)
    assert successor.pools()["decode"] == (1, 3, 4)


@pytest.mark.parametrize(
    ("role", "size", "cause"),
    [
        ("colocated", "2", "this cluster has prefill and decode"),
        ("decode", "3:2", "the size must be"),
        ("decode", "0", "the size must be"),
        ("decode", "", "the size must be"),
        ("decode", "1:7", "could then reach 9 ranks; this machine's CPU may run 8"),
    ],
)
def test_bad_bounds_are_refused_and_change_nothing(role, size, cause):
    rig = Rig(max_ranks=8)
    with pytest.raises(InvalidRequest, match=cause):
        rig.scaler.set_bounds(role, size, "a test")
    assert (rig.pools(), rig.log()) == (Rig().pools(), [])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"decode": 64}, "in quotes"),
        ({"decod": "2"}, "no pool 'decod'"),
        ({"decode": [1]}, "must be"),
        ("2", "lines"),
    ],
)
def test_a_bad_user_config_goes_on_the_record(config, cause):
    rig = Rig()
    rig.scaler.configure(config)
    assert rig.pools() == Rig().pools()
    assert "user_config was refused" in rig.log()[0]
    assert cause in rig.log()[0]


class FullOrchestrator:
    """An orchestrator with no room."""

    targets = None

    async def apply(self, record):
        self.targets = {pool.role: pool.target_workers for pool in record.pools}

    async def why_unplaced(self, role):
        return f"no room for {role}"


@pytest.fixture
async def cluster(monkeypatch):
    for name in ("SWEEP_S", "SETTLING_S", "PLACING_S", "SUSPECT_AFTER_S"):
        monkeypatch.setattr(server, name, getattr(server, name) / 10)
    orchestrator = FullOrchestrator()
    plane = ControlPlane(Scaling(Autoscaler(SETTINGS, on_gpu=False), orchestrator))
    await plane.start("127.0.0.1")

    async def locate():
        return plane.address

    control, views = ControlClient(locate), asyncio.Queue()
    watching = asyncio.create_task(control.watch(views.put_nowait))

    async def until(condition):
        async with asyncio.timeout(10):
            while not condition(view := await views.get()):
                pass
        return view

    yield control, orchestrator, until
    watching.cancel()
    await plane.stop()


async def test_a_pending_request_wakes_its_pool_and_a_missing_worker_is_explained(cluster):
    control, orchestrator, until = cluster
    await control.register(Member(id="decode-1", role="decode", state="starting"))
    await control.exchange(
        RouterReport(state=RouterState(id="r", pending_by_role={"prefill": PendingRequests(requests=1)}))
    )
    prefill, decode = (await until(lambda view: view.pools[0].unplaced_workers)).pools
    assert (prefill.unplaced_reason, decode.unplaced_workers) == ("no room for prefill", 0)
    assert orchestrator.targets == {"prefill": 1, "decode": 1}
    await control.register(Member(id="prefill-1", role="prefill", state="starting"))
    await until(lambda view: not view.pools[0].unplaced_workers)


async def test_scale_answers_once_the_orchestrator_has_the_target(cluster):
    control, orchestrator, _ = cluster
    assert (await control.scale("decode", "3:4")).target_workers == orchestrator.targets["decode"] == 3
    with pytest.raises(InvalidRequest, match="no pool"):
        await control.scale("router", "2")
    assert [d.reason for d in (await control.status()).decisions] == ["`baton scale` set its size to 3:4"]


async def test_a_silent_worker_is_dropped_early_only_if_its_port_is_closed(cluster):
    control, _, until = cluster
    with socket.create_server(("127.0.0.1", 0)) as listening, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name, port in (("slow", listening), ("killed", closed)):
            address = f"127.0.0.1:{port.getsockname()[1]}"
            await control.register(Member(id=name, role="decode", address=address))
        view = await until(lambda view: view.failures)
    assert [member.id for member in view.members] == ["slow"]
    assert view.failures[0].failure == "its processes have gone"
