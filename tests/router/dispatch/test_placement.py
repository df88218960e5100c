"""Placement's decisions, as data."""

from copy import deepcopy

import pytest

from cluster.config.settings import Settings
from cluster.requests import TokenRequest
from protos.control_pb2 import Profile
from router.dispatch.attempt import Attempt
from router.dispatch.fleet import LoadEstimate
from router.dispatch.placement import MAX_HAND_OFF_FAILURES, PlacementDecision, Placer
from router.dispatch.request import RoutedRequest
from tests.router.dispatch.scripted import PROFILE, scripted_cluster

SHORT = PROFILE.local_prefill_tokens


def placer_for(*names, **settings):
    dispatcher, _ = scripted_cluster(*names, **settings)
    return Placer(dispatcher.fleet, Settings(**settings)), dispatcher.fleet


def request_of(length, max_tokens=9):
    request = RoutedRequest(TokenRequest(list(range(length)), max_tokens), 0, lambda _: None)
    request.hash_pages(PROFILE.compatibility.page_size)
    return request


def snapshot(fleet):
    workers = [worker for pool in fleet.ready.values() for worker in pool]
    return deepcopy([(w.member.id, w.attempt_ids, w.room, w.page_keys, w.transport.sent) for w in workers])


@pytest.mark.parametrize("max_tokens", [1, 9])
def test_deciding_changes_nothing(max_tokens):
    placer, fleet = placer_for("prefill-1", "prefill-2", "decode-1", "decode-2")
    request = request_of(40, max_tokens)
    attempt = Attempt(request, fleet.workers["decode-1"], 0)
    before = snapshot(fleet), dict(vars(request)), dict(vars(attempt))
    assert placer.place_request(request) == placer.place_request(request)
    assert placer.place_prompt(attempt) == placer.place_prompt(attempt)
    assert (snapshot(fleet), vars(request), vars(attempt)) == before


def test_ties_go_round_in_both_pools():
    names = ("prefill-1", "prefill-2", "decode-1", "decode-2", "decode-3")
    dispatcher, workers = scripted_cluster(*names, disaggregate="always", prefix_cache=False)
    used = []
    for _ in range(6):
        request = dispatcher.open(TokenRequest([1, 2], 9))
        (decode,) = [worker for worker in workers if worker.sent.submits]
        decode.report(admitted=[decode.sent.submits[0].attempt_id])
        used.append([name for name, worker in zip(names, workers, strict=True) if worker.sent.submits])
        request.close()
        for worker in workers:
            worker.report_capacity()
            worker.sent.ClearField("submits")
    assert used == [[f"prefill-{turn % 2 + 1}", f"decode-{turn % 3 + 1}"] for turn in range(6)]


@pytest.mark.parametrize(("disaggregate", "limit"), [("auto", SHORT), ("always", 0)])
def test_a_new_attempt_tells_the_decode_worker_how_much_it_may_compute_unasked(disaggregate, limit):
    placer, fleet = placer_for("prefill-1", "decode-1", disaggregate=disaggregate)
    decode = fleet.workers["decode-1"]
    assert placer.place_request(request_of(40)) == PlacementDecision(decode, None, limit, (decode,))


def test_a_follower_goes_to_its_leaders_worker_and_takes_no_turn():
    placer, fleet = placer_for("prefill-1", "decode-1", "decode-2", disaggregate="always")
    request = request_of(40)
    request.affinity = fleet.workers["decode-2"]
    assert placer.place_request(request) == PlacementDecision(request.affinity, local_prefill_up_to=40)


@pytest.mark.parametrize(
    ("case", "under_auto", "under_always"),
    [
        ({}, "prefill", "prefill"),
        ({"held_tokens": 40 - SHORT}, "decode", "prefill"),
        ({"held_tokens": 39 - SHORT}, "prefill", "prefill"),
        ({"failures": MAX_HAND_OFF_FAILURES}, "decode", "prefill"),
        ({"prefill_backlog": PROFILE.max_step_tokens + 40}, "prefill", "prefill"),
        ({"prefill_backlog": PROFILE.max_step_tokens + 41}, "decode", "prefill"),
        ({"prefill_backlog": 10_000, "decode_backlog": 1000}, "prefill", "prefill"),
        ({"no_prefill_worker": True}, "decode", None),
    ],
)
def test_who_computes_a_prompt_once_its_pages_are_reserved(case, under_auto, under_always):
    for disaggregate, expected in (("auto", under_auto), ("always", under_always)):
        names = ["decode-1"] if "no_prefill_worker" in case else ["prefill-1", "decode-1"]
        placer, fleet = placer_for(*names, disaggregate=disaggregate)
        for worker in fleet.workers.values():
            worker.command(LoadEstimate(case.get(f"{worker.role}_backlog", 0)))
        fleet.workers["decode-1"].room[-1].streams = 1
        request = request_of(40)
        request.failures = case.get("failures", 0)
        attempt = Attempt(request, fleet.workers["decode-1"], 0)
        attempt.held_tokens = case.get("held_tokens", 0)
        if attempt.held_tokens:  # The prefill worker has cached the prefix too.
            fleet.workers["prefill-1"].page_keys.update(dict.fromkeys(request.page_keys))
        decision = placer.place_prompt(attempt)
        assert (decision and (decision.prefill_worker or decision.decode_worker).role) == expected


def test_a_nearer_tier_saves_more_and_a_shared_disk_counts_only_once_the_prompt_is_computed():
    profile = deepcopy(PROFILE)
    profile.MergeFrom(Profile(host_pages=2000, disk_pages=200_000, disk_id="shared"))
    dispatcher, (first, _) = scripted_cluster("colocated-1", "colocated-2", profile=profile, colocated=2)
    own, other = dispatcher.fleet.workers.values()
    request = dispatcher.open(TokenRequest(list(range(513)), 9))
    assert request.uncached_tokens(other) == 513
    first.report_tokens(first.sent.submits[0].attempt_id, 513, [7])
    assert (request.uncached_tokens(own), request.uncached_tokens(other)) == (2, 66)
    own.forget(request.page_keys)
    assert request.uncached_tokens(own) == 18


def test_a_decode_worker_with_no_streams_takes_a_prompt_that_would_queue():
    dispatcher, (prefill, decode) = scripted_cluster("prefill-1", "decode-1")
    placer, worker = Placer(dispatcher.fleet, Settings()), dispatcher.fleet.workers["decode-1"]
    prefill.report_capacity(prompt_tokens=PROFILE.max_step_tokens + 10)
    for streams, is_remote in ((0, False), (1, True)):
        decode.report_capacity(streams=streams)
        assert bool(placer.place_prompt(Attempt(request_of(40), worker, 0)).prefill_worker) == is_remote
