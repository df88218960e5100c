"""Makes a plan: prunes the layouts, chooses the sample, and runs the searches side by side."""

import math
import multiprocessing
import signal
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from cluster.config.settings import Settings
from cluster.errors import SetupError
from loadgen.load import experiment
from loadgen.simulation.cost.model import CostModel
from loadgen.simulation.planner.config import PlanConfig
from loadgen.simulation.planner.estimate import Estimator
from loadgen.simulation.planner.layouts import Layout
from loadgen.simulation.planner.sample import typical_stretch
from loadgen.simulation.planner.search import Candidate, Search
from loadgen.simulation.planner.trial import Probe, Trial, TrialPlan, expected_work, run_trial
from loadgen.workload.arrivals import arrival_times
from loadgen.workload.plan import Workload
from loadgen.workload.tokens import TokenCounter

# Budgets count simulated work rather than time, so that a seed gives the same plan on any machine. A unit
# of work takes about a second of one core.
SEARCH_WORK = 130
RUN_WORK = 3.5  # for the judged requests of one run
GENERATED_REQUESTS = 5000  # The sample is chosen from this many, unless the user gives a number.
FEWEST_JUDGED, MOST_JUDGED = 200, 4000
BRIEF_SHARE = 0.25  # A run that only gives the plot a point is this much of a full one.
# Each kind's share of SEARCH_WORK. A flexible pool has no split to search for.
KINDS = {"colocated": 1.0, "disaggregated": 1.0, "flexible": 0.4}

Progress = Callable[[float, str], None]


class Planner:
    """The constructor does the arithmetic and refuses a hopeless question. `search` does the simulating."""

    def __init__(self, config: PlanConfig, base: Settings, cost: CostModel, workload: Workload) -> None:
        self.config, self.base, self.cost, self.workload = config, base, cost, workload
        self.estimator = Estimator(cost, base, workload, config.targets)
        if not (shapes := self.estimator.shapes(config.gpus)):
            raise SetupError(
                f"{base.model} does not fit on {min(config.gpus, config.gpus_per_node)} x "
                f"{cost.hardware.name}, which is the most that one worker can have with --gpus {config.gpus} "
                f"and --gpus-per-node {config.gpus_per_node}; `baton fit` says what would fit"
            )
        self._choose_sample(next(shape for shape in shapes if not shape.flexible))
        # The sample's bursts and long prompts may differ from the whole workload's, so estimate again.
        self.estimator = Estimator(cost, base, self.sample, config.targets)
        self.shapes = self.estimator.shapes(config.gpus)
        self._expected_rate = self.estimator.estimate(self.shapes[0]).rate
        by_kind = {kind: [shape for shape in self.shapes if shape.kind == kind] for kind in KINDS}
        budget = SEARCH_WORK * config.effort
        self.searches = [
            Search(shapes, self.estimator, budget * KINDS[kind]) for kind, shapes in by_kind.items() if shapes
        ]

    @property
    def ranking(self) -> list[Candidate]:
        measured = [candidate for search in self.searches for candidate in search.ranking]
        return sorted(measured, key=lambda candidate: candidate.rank)

    def search(self, progress: Progress = lambda *_: None, executor: Executor | None = None) -> None:
        """Each search has one run going at a time, so the result does not depend on which ends first."""
        running: dict[Future[Trial], Generator[Probe, Trial, None]] = {}
        with executor or _process_pool(len(self.searches)) as pool:

            def advance(steps: Generator[Probe, Trial, None], trial: Trial | None) -> None:
                with suppress(StopIteration):
                    probe = steps.send(trial) if trial else next(steps)
                    running[pool.submit(run_trial, self.trial_plan(probe))] = steps

            for search in self.searches:
                advance(search.run(), None)
            runs = 0
            while running:
                for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                    advance(running.pop(future), future.result())
                    runs += 1
                progress(min(search.spent / search.budget for search in self.searches), self._status(runs))

    def trial_plan(self, probe: Probe) -> TrialPlan:
        """A light load takes more steps for each request, so its run judges fewer of them."""
        share = min(1, 2 * probe.rate / self._expected_rate) * (BRIEF_SHARE if probe.brief else 1)
        judged = max(
            math.ceil(self._judged * share), min(self._judged, FEWEST_JUDGED) // (1 + 3 * probe.brief)
        )
        context = self.estimator.context(probe.layout)
        settings = replace(self.estimator.settings(probe.layout), max_model_len=context)
        return TrialPlan(
            probe,
            settings,
            self.cost,
            self.config.targets,
            self.config.think_time,
            self.sample.conversations,
            judged,
        )

    def _choose_sample(self, leader: Layout) -> None:
        """Takes as many requests as a run can afford, but enough to replace those in flight twice over."""
        estimate, conversations = self.estimator.estimate(leader), self.workload.conversations
        decoders = leader.pools[-1].workers
        steps = self.estimator.output / estimate.batch_size + self.estimator.prompt / leader.max_step_tokens
        work = expected_work(leader, 1, self.estimator.prompt, self.estimator.output, steps)
        affordable = min(MOST_JUDGED, RUN_WORK / work) * math.sqrt(self.config.effort)
        fewest = max(
            FEWEST_JUDGED * min(1, math.sqrt(self.config.effort)), 2 * estimate.batch_size * decoders
        )
        self._judged = math.ceil(max(affordable, fewest) / self.config.turns)
        self.sample_start = typical_stretch(self.workload, self._judged)
        chosen = conversations[self.sample_start : self.sample_start + self._judged]
        self.sample = replace(self.workload, conversations=chosen)
        self.own_timing = bool(self.config.trace and not self.config.rate)
        if chosen[0].arrival_s == chosen[-1].arrival_s:  # There is no pattern of arrivals to keep.
            self.own_timing = False
        if not self.own_timing:
            times = arrival_times(self.config.arrivals, 1, len(chosen), self.config.seed)
            self.sample = self.sample.arriving_at(times)

    def _status(self, runs: int) -> str:
        leaders = [search.ranking[0] for search in self.searches if search.ranking]
        best = ", ".join(f"{each.layout.kind} {each.goodput:.3g}/s" for each in leaders if each.goodput)
        return f"Simulated {runs} runs. Best so far: {best or 'none'}"


def plan_workload(config: PlanConfig) -> Workload:
    """Nothing is shortened to fit a context, because a request that is too long counts against a layout."""
    sized = config.trace or config.prompts or config.requests or (config.duration and config.rate)
    if not sized:
        config = replace(config, requests=GENERATED_REQUESTS, duration=None)
    if not (config.rate or config.trace):
        config = replace(config, rate=1)  # Only the pattern of these arrivals is used.
    return experiment.plan(
        replace(config, sweep=False, sweep_steps=PlanConfig.sweep_steps), TokenCounter(), None
    )


def _process_pool(size: int) -> Executor:
    """Ctrl-C reaches the whole process group, and should end the runs at once and with no traceback."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(size, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))
