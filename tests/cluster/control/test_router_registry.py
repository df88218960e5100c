"""The router registry and counter aggregation, on a fake clock."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.control.aggregation import CounterAggregator
from cluster.control.routers import RETIRE_AFTER_S, RouterRegistry
from cluster.timeouts import ROUTER_SILENCE_S
from protos.routers_pb2 import AggregatedCounters, PendingRequests, RouterReport, RouterState

STEPS = "baton_steps_total role=decode"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def report_of(router_id, requests, deregister=False):
    pending = {"decode": PendingRequests(requests=requests, prompt_tokens=10 * requests)}
    return RouterReport(state=RouterState(id=router_id, pending_by_role=pending), deregister=deregister)


def sync(registry, aggregator):
    aggregator.merge(
        registry.exchange(RouterReport(state=RouterState(id="router"), counters=aggregator.counters)).counters
    )
    return aggregator.totals()


def test_pending_requests_are_summed_over_the_routers_that_are_still_there():
    registry = RouterRegistry(clock := Clock())
    registry.exchange(report_of("silent", 1))
    clock.now = ROUTER_SILENCE_S
    for report in (report_of("busy", 9), report_of("busy", 2), report_of("leaves", 4)):
        registry.exchange(report)
    assert (registry.pending_by_role()["decode"], registry.pending_by_role()["prefill"]) == (
        PendingRequests(requests=7, prompt_tokens=70),
        PendingRequests(),
    )
    clock.now += 1
    assert [router.id for router in registry.exchange(report_of("leaves", 4, deregister=True)).routers] == [
        "busy"
    ]
    assert registry.pending_by_role()["decode"].requests == 2


def test_a_new_control_plane_adds_its_decisions_to_the_old_ones():
    aggregator = CounterAggregator()
    for registry in (RouterRegistry(), RouterRegistry()):
        registry.count_scaling("prefill", "up")
        sync(registry, aggregator)
    assert sync(registry, aggregator) == {"baton_scaling_decisions_total direction=up role=prefill": 2}


def test_the_counters_stay_small_as_workers_come_and_go_and_a_stale_copy_doubles_nothing():
    registry, aggregator, stale = RouterRegistry(clock := Clock()), CounterAggregator(), CounterAggregator()
    for count in range(1, 100):
        registry.count_worker(f"decode-{count}", "decode", {"steps": 5})
        assert sync(registry, aggregator) == {STEPS: 5 * count}
        assert len(aggregator.counters.sources) <= 7
        if count == 3:
            sync(registry, stale)
        clock.now += RETIRE_AFTER_S / 4
    for order in ((stale, aggregator), (aggregator, stale)):
        restarted = RouterRegistry()
        for copy in order:
            restarted.exchange(RouterReport(counters=copy.counters))
        assert sync(restarted, CounterAggregator()) == {STEPS: 5 * 99}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["count", "sync", "restart"]), st.integers(0, 2)), max_size=40))
def test_no_order_of_events_doubles_a_count_or_sets_it_back(events):
    registry, routers, steps, shown = (
        RouterRegistry(),
        [CounterAggregator() for _ in range(3)],
        [0] * 3,
        [0] * 3,
    )
    for event, index in events:
        if event == "count":
            steps[index] += 1
            registry.count_worker(f"decode-{index}", "decode", {"steps": steps[index]})
        elif event == "restart":
            registry = RouterRegistry()
        else:
            total = sync(registry, routers[index]).get(STEPS, 0)
            assert shown[index] <= total <= sum(steps)
            shown[index] = total
    for index, count in enumerate(steps):
        registry.count_worker(f"decode-{index}", "decode", {"steps": count})
    assert [sync(registry, router).get(STEPS, 0) for router in routers] == [sum(steps)] * 3


def test_counters_are_sent_only_to_a_router_that_sent_its_own():
    registry = RouterRegistry()
    assert not registry.exchange(RouterReport()).HasField("counters")
    assert registry.exchange(RouterReport(counters=AggregatedCounters())).HasField("counters")
