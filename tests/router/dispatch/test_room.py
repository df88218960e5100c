"""Placing requests on the room that workers report, moving those that wait, and bounding the hand-off."""

import pytest

from cluster.config.settings import Settings
from cluster.requests import TokenRequest
from protos.worker_pb2 import Submit
from router.dispatch.attempt import AttemptState
from router.dispatch.dispatcher import HAND_OFF_TIMEOUT_S
from tests.router.dispatch.scripted import scripted_cluster
from tests.router.dispatch.simulation import Simulation, read
from tests.router.dispatch.test_dispatcher import text
from tests.support.fake_model import answer


def test_a_request_goes_to_the_worker_with_room_even_if_it_is_busier():
    dispatcher, (full, roomy) = scripted_cluster("decode-1", "decode-2")
    full.report_capacity(free_kv_tokens=96)
    roomy.report_capacity(output_tokens=5000)
    dispatcher.open(TokenRequest(text(90), 9))
    dispatcher.open(TokenRequest(text(9, 1), 9))
    assert [[len(submit.token_ids) for submit in w.sent.submits] for w in (full, roomy)] == [[9], [90]]


def test_requests_that_a_report_does_not_include_still_take_room():
    dispatcher, (worker,) = scripted_cluster("decode-1")
    dispatcher.open(TokenRequest(text(90), 10))
    worker.sent.serial -= 1
    worker.report_capacity(free_kv_tokens=500)
    assert dispatcher.fleet.workers["decode-1"].room[0].free_kv_tokens == 400


def test_a_router_sees_the_work_of_other_routers():
    simulation = Simulation(["colocated"] * 2, page_count=200)
    simulation.workers["colocated-1"].command(submits=[Submit(attempt_id=1, token_ids=[1], max_tokens=700)])
    for _ in range(60):
        simulation.move()
    for topic in range(4):
        simulation.serve(TokenRequest(text(20, topic), 2))
    assert simulation.totals("prefill_tokens") == [1, 80]


@pytest.mark.parametrize("role", ["decode", "colocated"])
def test_a_waiting_request_moves_once_another_worker_can_start_it(role):
    settings = {"colocated": 2} if role == "colocated" else {}
    dispatcher, (first, second) = scripted_cluster(f"{role}-1", f"{role}-2", **settings)
    second.report_capacity(free_kv_tokens=0)
    request = dispatcher.open(TokenRequest(text(90), 9))
    (submit,) = first.sent.submits
    first.report_capacity(free_kv_tokens=-50, waiting=1)
    second.report_capacity(free_kv_tokens=98)
    assert not first.sent.recalls
    for _ in range(2):
        second.report_capacity(free_kv_tokens=100)
    assert list(first.sent.recalls) == [submit.attempt_id] and not second.sent.submits
    first.report(returned=[submit.attempt_id])
    assert (len(second.sent.submits), request.attempts, request.failures) == (1, 1, 0)
    assert not dispatcher.fleet.workers[f"{role}-1"].page_keys


def test_a_stream_that_waits_after_its_worker_died_moves_to_the_replacement():
    simulation = Simulation(["colocated"] * 2, page_count=100)
    kept, orphan = (simulation.dispatcher.open(TokenRequest(text(9, topic), 380)) for topic in range(2))
    while min(len(kept.tokens), len(orphan.tokens)) < 5:
        simulation.move()
    simulation.kill("colocated-2")
    for _ in range(30):
        simulation.move()
    simulation.add_worker("colocated")
    while len(orphan.tokens) < 40:
        simulation.move()
    assert not kept.ended and orphan.tokens == answer(text(9, 1), len(orphan.tokens))


def test_a_prompt_moves_between_prefill_workers_and_keeps_its_reservation():
    dispatcher, (first, second, decode) = scripted_cluster(
        "prefill-1", "prefill-2", "decode-1", disaggregate="always"
    )
    second.report_capacity(prompt_tokens=500)
    request = dispatcher.open(TokenRequest(text(90), 9))
    attempt_id = decode.sent.submits[0].attempt_id
    decode.report(admitted=[attempt_id])
    first.report_capacity(prompt_tokens=9000, waiting=1)
    second.report_capacity()
    first.report(returned=first.sent.recalls)
    assert [submit.attempt_id for submit in second.sent.submits] == [attempt_id]
    assert not decode.sent.cancels and dispatcher.state_of(request) is AttemptState.REMOTE_PREFILL


async def test_a_request_whose_reservation_a_stream_took_starts_again():
    simulation = Simulation(["prefill", "decode"], page_count=40, assumed_answer_tokens=1)
    stream = simulation.dispatcher.open(TokenRequest([1], 100, frozenset({999})))
    while len(stream.tokens) < 3:
        simulation.move()
    large = simulation.dispatcher.open(TokenRequest(text(100), 4))
    while not stream.ended:
        simulation.move(stalled="prefill-1")
    assert simulation.totals("preemptions") == [0, 0]
    simulation.settle([large])
    assert (await read(large), large.was_returned, large.failures) == (answer(text(100), 4), True, 0)
    simulation.assert_clean()


async def test_kv_that_goes_astray_ends_in_a_retry():
    simulation = Simulation(["prefill", "decode", "decode"], settings=Settings(disaggregate="always"))
    request, prefill = simulation.dispatcher.open(TokenRequest(text(9), 5)), simulation.workers["prefill-1"]
    while not prefill.outbox:
        simulation.move()
    prefill.carry(simulation.workers["decode-3"])  # The wrong worker acknowledges it.
    for _ in range(int(HAND_OFF_TIMEOUT_S) + 2):
        assert request.failures == 0
        for _ in range(40):
            simulation.move()
        simulation.dispatcher.tick()
        simulation.clock.now += 1
    simulation.settle([request])
    assert (await read(request), request.failures) == (answer(text(9), 5), 1)
    simulation.assert_clean()
