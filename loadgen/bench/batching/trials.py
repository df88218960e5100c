"""The same requests under each batching policy, on real clusters that take turns."""

from collections.abc import Callable
from dataclasses import dataclass

from cluster.config.settings import flag
from cluster.model.hub import fetch_model
from loadgen.bench.batching.occupancy import slot_rows
from loadgen.bench.measure import measure_with_metrics, warm_up
from loadgen.bench.servers import ServersUnderTest, in_turn
from loadgen.load.summary import Summary, summarise
from loadgen.report.svg import Span
from loadgen.workload.arrivals import arrival_times
from loadgen.workload.plan import Workload, chat_workload, scaled
from loadgen.workload.tokens import TokenCounter, load_tokenizer

POLICIES = ("static", "dynamic", "bucketed", "continuous", "disaggregated")
EQUAL_PROMPT_TOKENS, EQUAL_OUTPUT_TOKENS = 64, 48


@dataclass(frozen=True)
class Setup:
    model: str
    slots: int
    requests: int
    rate: float
    rounds: int
    length_scale: float


@dataclass(frozen=True)
class Trial:
    workload: str
    policy: str
    round: int
    summary: Summary
    useful_prompt_share: float  # Both shares come from the scheduler's counters.
    useful_slot_share: float
    slots: list[list[Span]]


def describe(setup: Setup) -> dict[str, str]:
    prompt, output = (scaled(n, setup.length_scale) for n in (EQUAL_PROMPT_TOKENS, EQUAL_OUTPUT_TOKENS))
    return {
        "mixed": f"{setup.requests} chat-like requests, arriving at random, {setup.rate:g} a second",
        "equal": f"{setup.requests} requests of {prompt} tokens in and {output} out, all there at the start",
    }


def run_trials(setup: Setup, say: Callable[[str], None]) -> list[Trial]:
    folder = str(fetch_model(setup.model, weights=True))
    counter, trials = load_tokenizer(folder), []
    with ServersUnderTest(say) as servers:
        for policy in POLICIES:
            flags = [f"{flag(name)}={value}" for name, value in serve_settings(policy, setup.slots).items()]
            servers.start_baton(policy, [folder, *flags])
        for number in range(setup.rounds):
            for policy in in_turn(POLICIES, number):
                with servers.turn(policy) as url:
                    trials += take_turn(setup, url, counter, policy, number, say)
    return trials


def serve_settings(policy: str, slots: int) -> dict[str, object]:
    common = {"max_batch_size": slots, "speculate": "off"}  # The padded policies cannot speculate.
    if policy == "disaggregated":
        return common | {"disaggregate": "always"}
    return common | {"colocated": 1, "batching": policy}


def take_turn(
    setup: Setup, url: str, counter: TokenCounter, policy: str, number: int, say: Callable[[str], None]
) -> list[Trial]:
    if not number:
        warm_up(url, counter, setup.slots)
    trials = []
    for name, workload in _workloads(setup, counter, seed=number).items():
        trials.append(trial := _trial(url, workload, name, policy, number, setup.slots))
        say(f"round {number + 1}, {policy}, {name}: {trial.summary['output_tokens_per_s']:.1f} tokens/s")
    return trials


def _trial(url: str, workload: Workload, name: str, policy: str, number: int, slots: int) -> Trial:
    run, grew = measure_with_metrics(url, workload, streams=None)
    return Trial(
        workload=name,
        policy=policy,
        round=number,
        summary=summarise(run),
        useful_prompt_share=grew["baton_prefill_tokens_total"] / grew["baton_prompt_slots_total"],
        useful_slot_share=grew["baton_useful_slot_steps_total"] / grew["baton_held_slot_steps_total"],
        slots=slot_rows(run.records, policy, slots),
    )


def _workloads(setup: Setup, counter: TokenCounter, seed: int) -> dict[str, Workload]:
    mixed = chat_workload(counter, seed, setup.requests, length_scale=setup.length_scale)
    equal = chat_workload(
        counter,
        seed + setup.rounds,
        setup.requests,
        prompt_tokens=str(EQUAL_PROMPT_TOKENS),
        output_tokens=str(EQUAL_OUTPUT_TOKENS),
        length_scale=setup.length_scale,
    )
    return {
        "mixed": mixed.arriving_at(arrival_times("poisson", setup.rate, setup.requests, seed)),
        "equal": equal,
    }
