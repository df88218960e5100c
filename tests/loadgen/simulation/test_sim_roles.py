"""`--workers` under a load that swings, with Llama-70B in bfloat16 on H100s at TP 2."""

import random
from bisect import bisect_left

import pytest

from cluster.config.settings import Settings
from loadgen.load.summary import Targets
from loadgen.simulation.cluster import SimulatedCluster
from loadgen.simulation.faults import Faults
from tests.loadgen.simulation.costs import llama_70b

# Requests a second at a load of 1, and the mean lengths of their prompts and answers.
PROMPT_HEAVY, ANSWER_HEAVY = (16, 4000, 30), (16, 300, 900)


def swing(layout, load, phases, phase_s, startup_s=60):
    cluster = SimulatedCluster(Settings(tp=2, max_model_len=8192, **layout), llama_70b(), startup_s=startup_s)
    chance, requests = random.Random(0), []
    for number, (rate, prompt, answer) in enumerate(phases):
        at = number * phase_s
        while (at := at + chance.expovariate(load * rate)) < (number + 1) * phase_s:
            lengths = (round(mean * chance.uniform(0.5, 1.5)) for mean in (prompt, answer))
            requests.append(cluster.submit(*lengths, at=at))
    return cluster, requests


def prefilling(cluster):
    return sum(worker.member.role == "prefill" for worker in cluster.workers)


def test_roles_follow_a_swing_both_ways_across_a_restart_and_do_not_flap():
    cluster, requests = swing({"workers": 4}, 0.35, [PROMPT_HEAVY, (12, 300, 600), PROMPT_HEAVY], 40)
    cluster.clock.at(30, Faults(cluster).restart_control_plane, cluster.workers[0])
    splits = []
    for end in (40, 80, 120):
        cluster.run(until=end)
        splits.append(prefilling(cluster))
    cluster.run()
    assert (splits, cluster.pools.role_switches) == ([3, 1, 3], 5)
    assert not any(request.record.error or request.routed.attempts > 1 for request in requests)


def test_bounds_scale_the_workers_on_both_queues_and_down_to_none():
    cluster, requests = swing(
        {"workers": "0:4", "scale_down_delay": 10}, 0.25, [PROMPT_HEAVY], 40, startup_s=5
    )
    cluster.run(until=40)
    assert len(cluster.workers) >= 3 and 0 < prefilling(cluster) < len(cluster.workers)
    cluster.run(until=150)
    assert not cluster.workers and not any(request.record.error for request in requests)


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("disaggregate", "tpot_ms", "gain"), [("always", 50, 1.3), ("auto", 45, 1.1), ("auto", 50, 1.0)]
)
def test_sixteen_gpus_give_at_least_the_goodput_of_any_fixed_split(disaggregate, tpot_ms, gain):
    """Goodput is the highest rate, in steps of 5%, with 90% good requests. `-s` prints each run.

    `disaggregate` is for the fixed splits. A step with a chunk of local prefill takes about 50 ms, so at that
    target `auto` lets them keep up.
    """

    targets = Targets(ttft_ms=2000, tpot_ms=tpot_ms)

    def passes(layout, rung):
        cluster, requests = swing(layout, 1.05**rung, [ANSWER_HEAVY, PROMPT_HEAVY], 300)
        bad = 0
        while bad <= len(requests) / 10 and (cluster.in_flight or cluster.clock.now < 600):
            cluster.run(until=cluster.clock.now + 10)
            bad = sum(bool(each.record.ended) and not targets.met_by(each.record) for each in requests)
        print(
            layout,
            f"at {16 * 1.05**rung:.1f} a second: {bad} of {len(requests)} bad by {cluster.clock.now} s",
        )
        return bad <= len(requests) / 10

    splits = [
        {"prefill": prefill, "decode": 8 - prefill, "disaggregate": disaggregate} for prefill in range(1, 8)
    ]
    flexible = next(rung for rung in range(-9, -30, -1) if passes({"workers": 8}, rung))
    rungs = bisect_left(
        range(11), True, key=lambda less: any(passes(each, flexible - less) for each in splits)
    )
    print(f"--workers has {1.05**rungs:.2f} times the goodput of the best fixed split")
    assert 1.05**rungs >= gain
