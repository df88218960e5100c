"""The hand-off from a prefill worker to a decode worker, with their reports arriving in every order."""

from itertools import permutations

import pytest

from cluster.requests import TokenRequest
from router.dispatch.attempt import AttemptState
from tests.router.dispatch.scripted import scripted_cluster

PROMPT = list(range(10))
ANSWER = [50, 51, 52, 53, 54, 55]
CACHED = 8
EVENTS = ("prefill_token", "kv_received", "decode_tokens")
ORDERS = list(permutations(EVENTS))


class HandOff:
    """A request whose prompt has just gone to a prefill worker. Each pool has a spare worker."""

    def __init__(self, max_tokens=None, stop_ids=()):
        names = ("prefill-1", "decode-1", "prefill-2", "decode-2")
        self.dispatcher, self.workers = scripted_cluster(*names, disaggregate="always")
        self.prefill, self.decode, self.spare_prefill, self.spare_decode = self.workers
        spec = TokenRequest(PROMPT, max_tokens or len(ANSWER), frozenset(stop_ids), top_logprobs=0)
        self.request = self.dispatcher.open(spec)
        self.attempt_id = self.decode.sent.submits[0].attempt_id
        assert self.state is AttemptState.RESERVING and not self.prefill.sent.submits
        self.decode.report(admitted=[self.attempt_id])
        assert self.state is AttemptState.REMOTE_PREFILL
        assert self.prefill.sent.submits[0].destination.worker_id == "decode-1"

    @property
    def state(self):
        return self.dispatcher.state_of(self.request)

    def prefill_token(self):
        cached = {self.attempt_id: CACHED}
        self.prefill.report_tokens(self.attempt_id, len(PROMPT), ANSWER[:1], cached_tokens=cached)

    def kv_received(self):
        self.decode.report(kv_received=[self.attempt_id])

    def decode_tokens(self):
        self.decode.report_tokens(self.attempt_id, len(PROMPT) + 1, ANSWER[1:4])

    def last_tokens(self):
        self.decode.report_tokens(self.attempt_id, len(PROMPT) + 4, ANSWER[4:])

    def play(self, events):
        for event in events:
            getattr(self, event)()

    def assert_finished(self, answer):
        assert self.request.ended and self.request.tokens == answer
        assert [entry.logprob for entry in self.request.logprobs] == [-token for token in answer]
        assert not any(w.attempt_ids for w in self.dispatcher.fleet.workers.values())


def expected_after(events):
    """The attempt's state, and the tokens that the client has."""
    if "prefill_token" not in events:
        return (AttemptState.AWAITING_TOKEN if events else AttemptState.REMOTE_PREFILL), []
    if set(events) == {"prefill_token"}:
        return AttemptState.AWAITING_KV, ANSWER[:1]
    return AttemptState.DECODING, ANSWER[: 4 if "decode_tokens" in events else 1]


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_decoding_begins_once_both_the_token_and_the_kv_are_there(order, copies):
    hand_off = HandOff()
    for count, event in enumerate(order, 1):
        hand_off.play([event] * copies)
        state, tokens = expected_after(order[:count])
        assert (hand_off.state, hand_off.request.tokens) == (state, tokens)
        assert hand_off.prefill.sent.cancels == [hand_off.attempt_id] * (state is AttemptState.DECODING)
    hand_off.last_tokens()
    hand_off.assert_finished(ANSWER)
    assert (hand_off.request.cached_tokens, hand_off.request.attempts) == (CACHED, 1)


@pytest.mark.parametrize("lost", ["prefill", "decode"])
@pytest.mark.parametrize("lost_after", range(len(EVENTS) + 1))
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_either_worker_may_be_lost_at_any_point(order, lost_after, lost):
    hand_off = HandOff()
    hand_off.play(order[:lost_after])
    state, delivered = expected_after(order[:lost_after])
    getattr(hand_off, lost).lose()
    hand_off.play([*order[lost_after:], "last_tokens"])
    request = hand_off.request
    if lost == "prefill" and state is AttemptState.DECODING:
        hand_off.assert_finished(ANSWER)
        assert (request.attempts, request.failures) == (1, 0)
        return

    assert (hand_off.state, request.tokens) == (AttemptState.RESERVING, delivered), "late reports are ignored"
    survivor = hand_off.decode if lost == "prefill" else hand_off.prefill
    assert survivor.sent.cancels == [hand_off.attempt_id]
    (retry,) = hand_off.spare_decode.sent.submits
    assert (retry.token_ids, retry.max_tokens) == (PROMPT + delivered, len(ANSWER) - len(delivered))
    hand_off.spare_decode.report(admitted=[retry.attempt_id])
    (prefill,) = [
        w for w in hand_off.workers[::2] if retry.attempt_id in [s.attempt_id for s in w.sent.submits]
    ]
    rest = ANSWER[len(delivered) :]
    prefill.report_tokens(retry.attempt_id, len(retry.token_ids), rest[:1])
    hand_off.spare_decode.report_tokens(
        retry.attempt_id, len(retry.token_ids) + 1, rest[1:], kv_received=[retry.attempt_id]
    )
    hand_off.assert_finished(ANSWER)
    assert (request.attempts, request.failures) == (2, 1)


@pytest.mark.parametrize(
    ("limits", "length"),
    [({"stop_ids": [ANSWER[0]]}, 1), ({"stop_ids": [ANSWER[2]]}, 3), ({"max_tokens": 3}, 3)],
)
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_an_answer_may_end_in_the_middle_of_a_reports_tokens(order, limits, length):
    hand_off = HandOff(**limits)
    hand_off.play([*order, "last_tokens"])
    hand_off.assert_finished(ANSWER[:length])
    assert hand_off.prefill.sent.cancels == hand_off.decode.sent.cancels == [hand_off.attempt_id]


def test_one_report_may_carry_several_tokens_for_each_of_several_attempts():
    dispatcher, (worker,) = scripted_cluster("colocated-1", colocated=1)
    stops, runs = (dispatcher.open(TokenRequest([1], 9, frozenset(stop_ids))) for stop_ids in ([21], []))
    a, b = (submit.attempt_id for submit in worker.sent.submits)
    assert dispatcher.state_of(runs) is AttemptState.LOCAL_PREFILL
    worker.report(
        attempt_ids=[a, a, b, a, b, b], positions=[1, 2, 1, 3, 2, 3], token_ids=[20, 21, 30, 22, 21, 32]
    )
    assert (stops.tokens, stops.ended, worker.sent.cancels) == ([20, 21], True, [a])
    assert (runs.tokens, dispatcher.state_of(runs)) == ([30, 21, 32], AttemptState.DECODING)
