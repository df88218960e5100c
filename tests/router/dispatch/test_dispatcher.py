"""Placement, retry and queueing, one scenario at a time."""

import logging

import pytest

from cluster.config.settings import Settings
from cluster.errors import InvalidRequest, Overloaded, Unavailable
from cluster.requests import LogitsProcessing, TokenRequest
from cluster.timeouts import MOVE_AFTER_S
from protos.routers_pb2 import PendingRequests
from router.dispatch.dispatcher import MAX_ATTEMPTS
from router.dispatch.placement import MAX_LOCAL_PREFILL_STEPS
from tests.router.dispatch.simulation import LOCAL_PREFILL_TOKENS, Simulation, read
from tests.support.fake_model import answer

WORKER_WAIT_S = Settings().worker_wait
AUTO = Settings()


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
    simulation = Simulation(["colocated"], settings=Settings(colocated=1, max_queue=2))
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
    simulation.add_worker("decode")
    simulation.settle([late])
    assert await read(late) == answer([2], 5)


async def test_a_request_that_keeps_losing_workers_is_given_up():
    simulation = Simulation(["colocated"])
    request = simulation.dispatcher.open(TokenRequest([1], 5))
    for _ in range(MAX_ATTEMPTS):
        simulation.kill(next(iter(simulation.workers)))
        simulation.add_worker("colocated")
    with pytest.raises(Unavailable, match=f"after {MAX_ATTEMPTS} attempts"):
        await read(request)
    assert simulation.count("baton_request_migrations_total") == MAX_ATTEMPTS - 1


async def test_a_dead_worker_that_is_still_listed_costs_no_more_attempts():
    simulation = Simulation(["colocated"])
    request = simulation.dispatcher.open(TokenRequest([1], 5))
    for _ in range(2 * MAX_ATTEMPTS):
        simulation.transports["colocated-1"].on_lost()
        simulation.dispatcher.tick()
    assert not simulation.dispatcher.ready()
    simulation.kill("colocated-1")
    simulation.add_worker("colocated")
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
        simulation.transports["decode-2"].deliver_commands()
        simulation.workers["decode-2"].engine.step()
        simulation.transports["decode-2"].deliver_report()
    simulation.settle([request])
    assert (await read(request), request.attempts) == (answer([1, 2, 3], 5), 1)


def text(length, topic=0):
    return [(topic + index * (topic + 1)) % 97 for index in range(length)]


async def test_a_repeated_prefix_goes_where_it_is_cached_and_only_the_rest_travels():
    simulation = Simulation(["prefill", "prefill", "decode", "decode"])
    for ending in range(4):
        (request,) = simulation.serve(TokenRequest([*text(80), ending, ending], 3))
        assert await read(request) == answer(request.spec.prompt_ids, 3)
        assert request.cached_tokens == (80 if ending else 0)
    assert simulation.totals("prefill_tokens") == [88, 0, 0, 0]
    assert simulation.totals("kv_transfer_bytes") == [0, 0, 88, 0]


def test_salts_keep_tenants_apart():
    simulation = Simulation(["colocated"])
    specs = [TokenRequest(text(41), 2, cache_salt=salt) for salt in ("a", "b", "", "a", "\ud800")]
    assert [simulation.serve(spec)[0].cached_tokens for spec in specs] == [0, 0, 0, 40, 0]


def test_a_hot_prefix_does_not_swamp_one_worker():
    simulation = Simulation(["colocated"] * 3)
    simulation.serve(TokenRequest(text(41), 2))
    for ending in range(30):
        simulation.dispatcher.open(TokenRequest([*text(40), ending], 20))
    loads = [len(worker.attempt_ids) for worker in simulation.dispatcher.fleet.workers.values()]
    assert max(loads) - min(loads) <= 2


def test_a_prefill_worker_on_the_decode_workers_node_is_preferred():
    simulation = Simulation([])
    for role, node in [("prefill", "far"), ("prefill", "near"), ("decode", "near")]:
        simulation.add_worker(role, node)
    for topic in range(4):
        simulation.serve(TokenRequest(text(20, topic), 2))
    assert simulation.totals("prefill_tokens") == [0, 80, 0]


def test_auto_keeps_a_short_suffix_on_the_decode_worker_and_sends_a_long_prompt_to_prefill():
    simulation = Simulation(["prefill", "decode"], settings=AUTO)
    simulation.serve(TokenRequest(text(60), 2))
    assert simulation.totals("prefill_tokens") == [60, 0]
    (request,) = simulation.serve(TokenRequest(text(63), 2))
    assert (simulation.totals("prefill_tokens"), request.cached_tokens) == ([60, 3], 60)


@pytest.mark.parametrize("max_tokens", [1, 4])
async def test_auto_prefills_locally_if_the_prefill_pool_is_behind_or_absent(max_tokens):
    simulation = Simulation(["prefill", "decode"], settings=AUTO, page_count=500, max_batch_size=16)
    simulation.serve(*[TokenRequest(text(40, topic), max_tokens) for topic in range(12)])
    by_prefill, by_decode = simulation.totals("prefill_tokens")
    assert by_prefill > by_decode > 0 and by_prefill + by_decode == 480
    simulation.kill("prefill-1")
    (request,) = simulation.serve(TokenRequest(text(90, 50), max_tokens))
    assert await read(request) == answer(text(90, 50), max_tokens)
    simulation.assert_clean()


@pytest.mark.parametrize("roles", [["prefill", "prefill", "decode", "decode"], ["colocated"] * 2])
async def test_several_choices_share_one_prefill(roles):
    simulation, spec = Simulation(roles), TokenRequest(text(42), 30)
    first = simulation.dispatcher.open(spec)
    requests = [first] + [simulation.dispatcher.open(spec, leader=first) for _ in range(5)]
    simulation.settle(requests)
    assert [await read(request) for request in requests] == [answer(text(42), 30)] * 6
    assert sum(simulation.totals("prefill_tokens")) == 42 + 5 * 2
    assert len(first.page_keys) == 10 and all(request.page_keys is first.page_keys for request in requests)


def test_background_requests_leave_room_in_the_queue_and_other_routers_count():
    simulation = Simulation(["colocated"], settings=Settings(colocated=1, max_queue=4))
    simulation.dispatcher.unstarted_elsewhere = 1
    for background, room in [(True, 1), (False, 2)]:
        for _ in range(room):
            simulation.dispatcher.open(TokenRequest([1], 5, background=background))
        with pytest.raises(Overloaded):
            simulation.dispatcher.open(TokenRequest([1], 5, background=background))


async def test_a_deadline_replaces_the_usual_wait_for_a_worker():
    simulation = Simulation(["prefill"])
    hasty, patient = (simulation.dispatcher.open(TokenRequest([1], 5, deadline_s=s)) for s in (5, 900))
    for seconds, ended in [(3, [False, False]), (1.5, [True, False]), (800, [True, False])]:
        simulation.clock.now += seconds
        simulation.dispatcher.tick()
        assert [hasty.ended, patient.ended] == ended
    with pytest.raises(Unavailable, match="within the deadline"):
        await read(hasty)


async def test_pending_requests_count_against_the_pool_that_they_wait_for():
    simulation = Simulation([], settings=Settings(prefill="0:1", decode="0:1", disaggregate="always"))
    dispatcher = simulation.dispatcher
    assert dispatcher.ready()
    fits, too_long = (dispatcher.open(TokenRequest(text(length), 5)) for length in (10, 900))
    both = PendingRequests(requests=2, prompt_tokens=910)
    assert dispatcher.pending_by_role() == {"prefill": both, "decode": both}
    simulation.add_worker("decode")
    assert dispatcher.pending_by_role() == {"prefill": both}
    simulation.add_worker("prefill")
    simulation.settle([fits, too_long])
    assert (await read(fits), dispatcher.pending_by_role()) == (answer(text(10), 5), {})
    with pytest.raises(InvalidRequest, match="the limit is 256"):
        await read(too_long)


@pytest.mark.parametrize("spare", [False, True])
async def test_a_draining_workers_streams_move_only_if_another_can_take_them(spare):
    simulation = Simulation(["colocated"])
    request = simulation.dispatcher.open(TokenRequest([1], 100))
    while len(request.tokens) < 5:
        simulation.move()
    simulation.members["colocated-1"].state = "draining"
    simulation.add_worker("colocated") if spare else simulation.publish()
    for second in range(int(MOVE_AFTER_S)):
        assert request.attempts == 1, f"moved within {second} s"
        simulation.dispatcher.tick()
        simulation.clock.now += 1
    simulation.settle([request])
    assert (await read(request), request.attempts, request.failures) == (answer([1], 100), 1 + spare, 0)
    simulation.assert_clean()


def test_a_retry_avoids_the_workers_of_the_attempt_that_failed():
    simulation = Simulation(["prefill", "prefill", "decode", "decode"])
    request = simulation.dispatcher.open(TokenRequest(text(30), 5))
    while not simulation.workers["prefill-1"].outbox:
        simulation.move()
    simulation.carry(simulation.workers["prefill-1"], fail=True)
    while request.attempts == 1:
        simulation.move()
    resubmitted = request.length
    simulation.settle([request])
    assert simulation.totals("kv_transfer_bytes") == [0, 0, 0, resubmitted]


async def test_a_grammar_that_fails_ends_only_its_own_request():
    simulation = Simulation(["prefill", "decode"])
    failing = TokenRequest([1, 2], 9, logits_processing=LogitsProcessing(grammar="any", min_tokens=6))
    doomed, neighbour = simulation.serve(
        failing, TokenRequest([3], 9, logits_processing=LogitsProcessing(grammar="any"))
    )
    with pytest.raises(InvalidRequest, match="the grammar gave up"):
        await read(doomed)
    assert (doomed.tokens, doomed.attempts, await read(neighbour)) == (answer([1, 2], 4), 1, answer([3], 9))
    simulation.assert_clean()


def test_each_request_leaves_one_line_in_the_log(caplog):
    with caplog.at_level(logging.INFO, "baton.requests"):
        (request,) = Simulation(["prefill", "decode"]).serve(TokenRequest(text(9), 3))
        request.close()
    (line,) = caplog.messages
    assert line.startswith(
        f"request={request.id} outcome=finished prompt_tokens=9 cached_tokens=0 output_tokens=3"
    )
    assert all(f" {stage}_s=" in line for stage in ("queue", "prefill", "transfer", "decode"))


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_worker_that_joins_takes_its_share_of_what_has_not_started(role):
    simulation = Simulation(["prefill", "decode"], max_batch_size=2)
    count = 9 if role == "prefill" else 40  # So that the queue waits for this role.
    requests = [simulation.dispatcher.open(TokenRequest(text(30, topic), count)) for topic in range(12)]
    while not requests[0].tokens:
        simulation.move()
    simulation.add_worker(role)
    simulation.settle(requests)
    assert simulation.totals("prefill_tokens" if role == "prefill" else "kv_transfer_bytes")[2] >= 90
    assert [await read(request) for request in requests] == [
        answer(r.spec.prompt_ids, count) for r in requests
    ]
    assert {request.attempts for request in requests} == {1}
    assert simulation.count("baton_request_migrations_total") == 0
    simulation.assert_clean()


async def test_auto_does_without_kv_transfer_if_it_keeps_failing():
    simulation = Simulation(["prefill", "decode"], settings=AUTO)
    request = simulation.dispatcher.open(TokenRequest(text(30), 9))
    while not request.ended:
        simulation.move()
        simulation.carry(simulation.workers["prefill-1"], fail=True)
    assert (await read(request), request.failures) == (answer(text(30), 9), 2)


def test_a_burst_leaves_a_decode_worker_only_a_short_queue_of_prompts():
    simulation = Simulation(["prefill", "decode"], settings=AUTO, page_count=2000, max_batch_size=100)
    simulation.serve(*[TokenRequest(text(20, topic), 2) for topic in range(90)])
    assert 0 < simulation.totals("prefill_tokens")[1] <= MAX_LOCAL_PREFILL_STEPS * LOCAL_PREFILL_TOKENS + 20


async def test_cached_tokens_are_counted_even_if_the_decode_worker_reports_first():
    simulation = Simulation(["prefill", "decode"])
    simulation.serve(TokenRequest(text(42), 2))
    request = simulation.dispatcher.open(TokenRequest(text(42), 3))
    for _ in range(20):
        for name, worker in simulation.workers.items():
            simulation.transports[name].deliver_commands()
            worker.engine.step()
            simulation.carry(worker)
        simulation.transports["decode-2"].deliver_report()
    simulation.settle([request])
    assert (await read(request), request.cached_tokens) == (answer(text(42), 3), 40)
