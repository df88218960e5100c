"""Two routers and a real control plane, with no workers: what the routers learn of each other."""

import asyncio

import pytest

from cluster.config.settings import Settings
from cluster.control import routers, server
from cluster.control.client import ControlClient
from cluster.control.server import ControlPlane
from cluster.errors import Overloaded, Unavailable
from cluster.requests import TokenRequest
from protos.control_pb2 import Generations
from router.dispatch import cluster_backend
from router.dispatch.cluster_backend import ClusterBackend
from router.dispatch.dispatcher import Dispatcher
from router.models import ServedModels


async def test_routers_share_the_queue_limit_and_their_counters(monkeypatch):
    monkeypatch.setattr(routers, "SETTLING_S", 0)
    plane = ControlPlane()
    await plane.start("127.0.0.1")
    control = ControlClient(lambda: asyncio.sleep(0, plane.address))
    settings = Settings(colocated="0:1", routers=2, max_queue=1)
    first, second = ClusterBackend(control, settings), ClusterBackend(control, settings)
    try:
        first.open(TokenRequest([1, 2, 3], 5))
        await first.metrics()
        lines = (await second.metrics()).decode().splitlines()
        assert {"baton_routers 2.0", 'baton_held_requests{role="colocated"} 1.0'} <= set(lines)
        assert plane.routers.pending_by_role()["colocated"].prompt_tokens == 3
        with pytest.raises(Overloaded):
            second.check_room(background=False)

        await first.deregister()
        lines = (await second.metrics()).decode().splitlines()
        assert {"baton_routers 1.0", 'baton_requests_total{outcome="failed"} 1.0'} <= set(lines)
        second.check_room(background=False)
    finally:
        first.close()
        second.close()
        await plane.stop()


@pytest.mark.parametrize("method", ["tick", "update"])
async def test_a_failure_in_a_background_task_is_logged_and_the_task_goes_on(monkeypatch, caplog, method):
    calls, called_again = [], asyncio.Event()

    def fails_once(*_):
        calls.append(method)
        if len(calls) == 1:
            raise KeyError("a bug")
        called_again.set()

    monkeypatch.setattr(Dispatcher, method, fails_once)
    monkeypatch.setattr(cluster_backend, "TICK_S", 0.01)
    monkeypatch.setattr(server, "SETTLING_S", 0)
    plane = ControlPlane()
    await plane.start("127.0.0.1")
    backend = ClusterBackend(ControlClient(lambda: asyncio.sleep(0, plane.address)), Settings())
    try:
        await asyncio.wait_for(called_again.wait(), 10)
    finally:
        backend.close()
        await plane.stop()
    assert "will be tried again" in caplog.text and "a bug" in caplog.text


async def test_requests_that_a_rollouts_pause_turns_away_are_counted():
    async def locate():
        raise Unavailable("no control plane")

    async def ask():
        async with models.hold(0.001):
            pass

    settings = Settings(max_queue=1)
    models = ServedModels(settings)
    backend = ClusterBackend(ControlClient(locate), settings, models)
    backend.close()
    models.follow(Generations(paused=True))
    await asyncio.gather(ask(), ask(), return_exceptions=True)
    lines = (await backend.metrics()).decode().splitlines()
    assert {f'baton_requests_total{{outcome="{each}"}} 1.0' for each in ("refused", "failed")} <= set(lines)
