"""The board and its ledger, with a clock of the test's own."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.control.aggregation import CounterAggregator
from cluster.control.routers import RETIRE_AFTER_S, RouterBoard
from cluster.timeouts import ROUTER_SILENCE_S
from protos.routers_pb2 import AggregatedCounters, Held, RouterReport, RouterState

STEPS = "baton_steps_total role=decode"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def holding(router_id, requests, leaving=False):
    held = {"decode": Held(requests=requests, prompt_tokens=10 * requests)}
    return RouterReport(state=RouterState(id=router_id, held=held), leaving=leaving)


def sync(board, aggregator):
    aggregator.merge(
        board.exchange(RouterReport(state=RouterState(id="router"), counters=aggregator.counters)).counters
    )
    return aggregator.totals()


def test_held_requests_are_summed_over_the_routers_that_are_still_there():
    board = RouterBoard(clock := Clock())
    board.exchange(holding("silent", 1))
    clock.now = ROUTER_SILENCE_S
    for report in (holding("busy", 9), holding("busy", 2), holding("leaves", 4)):
        board.exchange(report)
    assert (board.held()["decode"], board.held()["prefill"]) == (Held(requests=7, prompt_tokens=70), Held())
    clock.now += 1
    assert [router.id for router in board.exchange(holding("leaves", 4, leaving=True)).routers] == ["busy"]
    assert board.held()["decode"].requests == 2


def test_a_new_control_plane_adds_its_decisions_to_the_old_ones():
    aggregator = CounterAggregator()
    for board in (RouterBoard(), RouterBoard()):
        board.count_scaling("prefill", "up")
        sync(board, aggregator)
    assert sync(board, aggregator) == {"baton_scaling_decisions_total direction=up role=prefill": 2}


def test_the_books_stay_small_as_workers_come_and_go_and_a_stale_copy_doubles_nothing():
    board, aggregator, stale = RouterBoard(clock := Clock()), CounterAggregator(), CounterAggregator()
    for count in range(1, 100):
        board.count_worker(f"decode-{count}", "decode", {"steps": 5})
        assert sync(board, aggregator) == {STEPS: 5 * count}
        assert len(aggregator.counters.sources) <= 7
        if count == 3:
            sync(board, stale)
        clock.now += RETIRE_AFTER_S / 4
    for order in ((stale, aggregator), (aggregator, stale)):
        restarted = RouterBoard()
        for copy in order:
            restarted.exchange(RouterReport(counters=copy.counters))
        assert sync(restarted, CounterAggregator()) == {STEPS: 5 * 99}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["count", "sync", "restart"]), st.integers(0, 2)), max_size=40))
def test_no_order_of_events_doubles_a_count_or_sets_it_back(events):
    board, routers, steps, shown = RouterBoard(), [CounterAggregator() for _ in range(3)], [0] * 3, [0] * 3
    for event, index in events:
        if event == "count":
            steps[index] += 1
            board.count_worker(f"decode-{index}", "decode", {"steps": steps[index]})
        elif event == "restart":
            board = RouterBoard()
        else:
            total = sync(board, routers[index]).get(STEPS, 0)
            assert shown[index] <= total <= sum(steps)
            shown[index] = total
    for index, count in enumerate(steps):
        board.count_worker(f"decode-{index}", "decode", {"steps": count})
    assert [sync(board, router).get(STEPS, 0) for router in routers] == [sum(steps)] * 3


def test_books_are_sent_only_to_a_router_that_sent_its_own():
    board = RouterBoard()
    assert not board.exchange(RouterReport()).HasField("counters")
    assert board.exchange(RouterReport(counters=AggregatedCounters())).HasField("counters")
