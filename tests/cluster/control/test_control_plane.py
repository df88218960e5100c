import asyncio

import pytest

from cluster.control import client, server
from cluster.control.client import ControlClient
from cluster.control.registry import Registry
from cluster.control.server import ControlPlane
from cluster.errors import NotFound, SetupError, Unavailable
from cluster.timeouts import SILENCE_LIMIT_S
from protos.control_pb2 import Compatibility, DeregisterRequest, Member, Profile
from protos.worker_pb2 import Load


def member(name, **changes):
    usual = {"dtype": "bfloat16", "page_size": 16, "weights": "abc"}
    profile = Profile(compatibility=Compatibility(**usual | changes))
    return Member(id=name, role=name.partition("-")[0], state="ready", profile=profile)


@pytest.fixture
async def planes(monkeypatch):
    monkeypatch.setattr(server, "SETTLING_S", server.SETTLING_S / 4)
    monkeypatch.setattr(client, "RETRY_S", client.RETRY_S / 10)
    started = [ControlPlane()]
    await started[0].start("127.0.0.1")
    yield started
    await started[-1].stop()


@pytest.fixture
def control(planes):
    async def locate():
        return planes[-1].address

    return ControlClient(locate)


@pytest.mark.parametrize(("field", "value"), [("dtype", "float16"), ("page_size", 32), ("weights", "other")])
async def test_an_incompatible_worker_is_refused_with_the_field_named(control, field, value):
    await control.register(member("prefill-1"))
    with pytest.raises(SetupError, match=f"decode-1 cannot join: its {field} is {value}"):
        await control.register(member("decode-1", **{field: value}))
    assert [listed.id for listed in (await control.status()).members] == ["prefill-1"]


async def test_a_second_worker_with_the_same_id_is_refused(control):
    first, second = member("decode-1"), member("decode-1")
    second.pids.append(7)
    await control.register(first)
    with pytest.raises(SetupError, match="has the same id"):
        await control.register(second)
    assert list((await control.status()).members) == [first]


async def test_watchers_follow_joins_drains_departures_and_a_restart(control, planes):
    views = asyncio.Queue()
    await control.register(member("decode-1"))
    watching = asyncio.create_task(
        control.watch(lambda m: views.put_nowait({x.id: x.state for x in m.members}))
    )
    assert await views.get() == {"decode-1": "ready"}
    await control.register(member("decode-2"))
    assert await views.get() == {"decode-1": "ready", "decode-2": "ready"}
    await control.drain("decode-1")
    assert await views.get() == {"decode-1": "draining", "decode-2": "ready"}
    assert (await control.heartbeat("decode-1", Load(running=3))).state == "draining"
    assert (await control.status()).loads["decode-1"].running == 3
    await control.deregister("decode-1", "")
    assert await views.get() == {"decode-2": "ready"}
    with pytest.raises(NotFound, match="decode-1"):
        await control.drain("decode-1")

    await planes[0].stop()
    with pytest.raises(Unavailable):
        await control.heartbeat("decode-2", Load())
    planes.append(ControlPlane())
    await planes[1].start("127.0.0.1")
    with pytest.raises(NotFound):
        await control.heartbeat("decode-2", Load())
    await control.register(member("decode-2"))
    assert await views.get() == {"decode-2": "ready"}, "no empty view comes between"
    watching.cancel()


def test_a_silent_worker_is_dropped_and_a_stale_reading_sets_no_counter_back():
    registry = Registry()
    for name in ("decode-1", "decode-2", "decode-3"):
        registry.register(member(name), now=0)
        registry.heartbeat(name, Load(counters={"steps": 5}), now=1)
    registry.heartbeat("decode-3", Load(counters={"steps": 4}), now=2)
    registry.deregister(DeregisterRequest(id="decode-1"))
    registry.expire(now=1.5 + SILENCE_LIMIT_S)
    snapshot = registry.snapshot()
    assert [listed.id for listed in snapshot.members] == ["decode-3"]
    assert [failure.id for failure in snapshot.failures] == ["decode-2"]
    assert snapshot.loads["decode-3"].counters["steps"] == 5


def test_a_worker_drained_while_it_starts_stays_drained():
    registry = Registry()
    registry.register(Member(id="decode-1", state="starting"), now=0)
    registry.drain("decode-1")
    assert registry.register(member("decode-1"), now=1) == "draining"
