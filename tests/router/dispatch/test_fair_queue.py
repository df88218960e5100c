"""Keys and priorities in the real dispatcher, with real engines behind it."""

import random

import pytest

from cluster.autoscaling.policy import ANY_POOL
from cluster.config.settings import Settings
from cluster.errors import Overloaded
from cluster.requests import TokenRequest
from router.dispatch.fair_queue import ORDERED_FOR_S
from router.inputs.caller import Caller
from tests.router.dispatch.simulation import Simulation, read
from tests.support.fake_model import answer

KEYS = ("a=1", "b=2", "c=3")
SHAPES = {"colocated": {"colocated": 1}, "prefill decode": {"disaggregate": "always"}}


def cluster(roles="colocated", seed=0, **settings):
    simulation = Simulation(roles.split(), seed, Settings(**SHAPES[roles], **settings), max_batch_size=2)
    simulation.settle()
    return simulation


def send(simulation, key, count=1, tokens=4, leader=None, **spec):
    spec = TokenRequest([7] * 9, tokens, **spec)
    return [simulation.dispatcher.open(spec, leader, Caller(key=key)) for _ in range(count)]


def starting_order(simulation, requests):
    order = {}
    while len(order) < len(requests):
        simulation.move()
        order |= dict.fromkeys(request for request in requests if request.started_at is not None)
    simulation.settle(requests)
    simulation.assert_clean()
    return list(order)


def test_a_full_queue_still_takes_a_key_up_to_its_share():
    simulation = cluster(api_keys=KEYS, max_queue=12)
    requests = send(simulation, "a", 12)
    for key, share in (("a", 0), ("b", 6), ("c", 4)):
        requests += send(simulation, key, share)
        with pytest.raises(Overloaded):
            send(simulation, key)
    simulation.settle(requests)
    assert not any(request.error for request in requests)
    assert simulation.count("baton_key_requests_total", key="b", outcome="refused") == 1


def test_a_key_gets_a_place_when_another_router_has_filled_the_queue():
    simulation = cluster(api_keys=KEYS, max_queue=12, routers=2)
    simulation.dispatcher.unstarted_elsewhere = 12
    send(simulation, "b", 3)
    with pytest.raises(Overloaded):
        send(simulation, "b")


@pytest.mark.parametrize("roles", SHAPES)
def test_a_late_key_takes_turns_with_a_flood_whatever_its_priority(roles):
    simulation = cluster(roles, api_keys=KEYS)
    flood, late = send(simulation, "a", 40, priority=-9), send(simulation, "b", 5)
    assert simulation.dispatcher.pending_by_role()[ANY_POOL].requests > 35
    order = starting_order(simulation, flood + late)
    assert 8 <= order.index(late[-1]) < 16


def test_many_choices_of_one_request_take_turns_too():
    simulation = cluster(api_keys=KEYS)
    (leader,) = send(simulation, "a")
    choices = [leader, *send(simulation, "a", 30, leader=leader)]
    while not leader.tokens:
        simulation.move()
    (late,) = send(simulation, "b")
    assert starting_order(simulation, [*choices, late]).index(late) < 8


def test_turns_are_counted_in_tokens():
    simulation = cluster(api_keys=KEYS)
    large, small = send(simulation, "a", 12, tokens=43), send(simulation, "b", 40, tokens=4)
    first = starting_order(simulation, large + small)[:30]
    assert sum(request in large for request in first) in (6, 7)  # Each costs as much as four small ones.


@pytest.mark.parametrize("roles", SHAPES)
def test_a_priority_overtakes_requests_that_workers_already_had(roles):
    simulation = cluster(roles)
    ordinary = send(simulation, "", 30)
    assert ANY_POOL not in simulation.dispatcher.pending_by_role()
    urgent, most_urgent = send(simulation, "", priority=-1) + send(simulation, "", priority=-2)
    order = starting_order(simulation, [*ordinary, urgent, most_urgent])
    assert order.index(most_urgent) <= order.index(urgent) + 1 < 12
    assert {request.attempts for request in order} == {1}

    simulation.clock.now += ORDERED_FOR_S + 1
    send(simulation, "", 30)
    assert ANY_POOL not in simulation.dispatcher.pending_by_role()


def test_held_back_requests_time_out_if_the_last_worker_is_lost():
    simulation = cluster(api_keys=KEYS, worker_wait=5)
    requests = send(simulation, "a", 20)
    simulation.kill("colocated-1")
    simulation.clock.now += 6
    simulation.dispatcher.tick()
    assert all("no worker became ready" in str(request.error) for request in requests)


@pytest.mark.parametrize("seed", range(8))
async def test_no_request_is_lost_among_keys_priorities_cancels_and_deaths(seed):
    chance, simulation = random.Random(seed), cluster("prefill decode", seed, api_keys=KEYS[: seed % 4])
    kept = []
    for step in range(60):
        priority = chance.choice([0, 0, 0, -1, 1])
        kept += send(simulation, chance.choice("abc"), priority=priority, background=priority > 0)
        if chance.random() < 0.2:
            kept.pop(chance.randrange(len(kept))).close()
        if step == 30:
            simulation.kill(victim := chance.choice(list(simulation.workers)))
            simulation.add_worker(victim.partition("-")[0])
        for _ in range(chance.randrange(3)):
            simulation.move()
    simulation.settle(kept)
    assert [await read(request) for request in kept] == [answer([7] * 9, 4)] * len(kept)
    assert not simulation.dispatcher.unstarted and not simulation.dispatcher.pending_by_role()
    simulation.assert_clean()
