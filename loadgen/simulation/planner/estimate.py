"""Arithmetic on the cost model, which prunes layouts and picks the first rate to simulate.

It treats the load as a fluid and knows nothing of Baton's policies, so none of its figures is ever ranked.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, product, zip_longest

import numpy as np

from cluster.config.settings import Settings
from cluster.errors import SetupError
from loadgen.load.experiment import GOOD_FRACTION
from loadgen.load.summary import Targets
from loadgen.simulation.cost.model import CostModel
from loadgen.simulation.planner.layouts import (
    BATCH_SIZES,
    LOCAL_PREFILL_TOKENS,
    Layout,
    Pool,
    divisions,
    tp_choices,
)
from loadgen.simulation.planner.sample import lengths
from loadgen.workload.plan import Workload

USABLE_KV = 0.85  # of a pool, because requests come and go unevenly
MOST_ARRIVALS = 20_000  # to work out the queue from, which bounds the memory that a long trace takes
NEAR = 1.01
UNLUCKY = 1.4  # An answer at the 90th percentile meets this many times its share of steps with a prompt.
CONTEXT_ROUNDING = 1024
DECODING = np.unique(np.geomspace(1, BATCH_SIZES[-1], 80).astype(int)).tolist()  # the batch sizes to consider
UTILISATIONS = np.geomspace(0.01, 0.98, 120)


@dataclass(frozen=True)
class Estimate:
    rate: float  # requests a second; if the targets are out of reach, a light load
    batch_size: int  # of a decoding worker at that rate
    token_s: float  # for each token of an answer
    strain: float  # A lone request at the 90th percentile takes this multiple of its targets.

    @property
    def feasible(self) -> bool:
        return self.strain <= 1

    @property
    def rank(self) -> tuple[float, float]:
        return max(1, self.strain), -self.rate


class Estimator:
    def __init__(self, cost: CostModel, base: Settings, workload: Workload, targets: Targets) -> None:
        """`base` holds the settings that every layout shares."""
        self._cost, self._base = cost, base
        self._worker = cache(cost.worker)
        self._step_s = cache(self._step_seconds)
        self.estimate, self.kv_tokens = cache(self._estimate), cache(self._kv_tokens)
        prompts, outputs = (each.astype(float) for each in lengths(workload))
        share = 100 * GOOD_FRACTION
        self.prompt, self.output = float(prompts.mean()), float(outputs.mean())
        new_tokens = sum(turn.prompt_tokens for turn in workload.turns) - workload.repeated_prefix_tokens()
        self._uncached = max(1, new_tokens) / len(prompts)  # of a prompt, if the prefix cache forgets nothing
        self._long_prompt = float(np.percentile(prompts, share)) * self._uncached / self.prompt
        self._median_output = float(np.median(outputs))
        self._long_request = float(np.percentile(prompts + outputs, share))
        # These are the mean contexts of a prompt's token and of an answer's token.
        self._prompt_context = int(prompts.dot(prompts) / 2 / prompts.sum())
        self._context = int(outputs.dot(prompts + outputs / 2) / outputs.sum())
        self._backlogs = _backlogs(workload, share)
        e2e_s = (targets.e2e_ms or math.inf) / 1000
        self._ttft_s = min((targets.ttft_ms or math.inf) / 1000, e2e_s)
        self._tpot_s = min((targets.tpot_ms or math.inf) / 1000, e2e_s / float(np.percentile(outputs, share)))

    def shapes(self, gpus: int) -> list[Layout]:
        """Each division of the GPUs whose workers can start, with its best limits. The best comes first."""
        per_node = self._cost.hardware.gpus_per_node
        tps = [tp for tp in tp_choices(gpus, per_node, self._cost.shape.spec.heads) if self._splits(tp)]
        shapes = []
        for pools in divisions(gpus, per_node, tps):
            default = Layout(pools)
            steps = sorted(default.step_choices, key=lambda n: abs(math.log(n / Layout.max_step_tokens)))
            choices = (
                replace(default, max_batch_size=size).with_step(tokens)
                for size, tokens in product(self._batch_sizes(default), steps)
            )
            if startable := [layout for layout in choices if self.context(layout)]:
                shapes.append(self._best_of(startable))
        return sorted(shapes, key=lambda layout: self.estimate(layout).rank)

    def neighbours(self, layout: Layout, shapes: list[Layout]) -> Iterator[Layout]:
        """The layouts that differ from `layout` in one limit, or by the sizes of the pools."""
        own = self.estimate(layout)
        sizes = self._safe_step(layout) + _beside(layout.max_step_tokens, layout.step_choices)
        # One notch of a fine ladder may gain too little to show, so larger moves follow.
        sizes += [each for each in layout.step_choices if each > 1.4 * layout.max_step_tokens][:1]
        sizes += [each for each in layout.step_choices if each < layout.max_step_tokens / 1.4][-1:]
        steps = [layout.with_step(tokens) for tokens in sizes]
        local = [
            replace(layout, local_prefill_tokens=tokens)
            for tokens in _beside(layout.local_prefill_tokens, LOCAL_PREFILL_TOKENS)
            if not layout.colocated and tokens <= layout.max_step_tokens
        ]
        batches = [
            replace(layout, max_batch_size=size)
            for size in _beside(layout.max_batch_size, BATCH_SIZES)
            # Otherwise neither the old limit nor the new one would ever be reached.
            if min(size, layout.max_batch_size) < 1.5 * own.batch_size and size <= layout.max_step_tokens
        ]
        tps, prefills = [pool.tp for pool in layout.pools], layout.pools[0].workers
        kin = [shape.pools for shape in shapes if shape.kind == layout.kind]
        alike = [pools for pools in kin if [pool.tp for pool in pools] == tps]
        alike.sort(key=lambda pools: abs(pools[0].workers - prefills))
        resized = [replace(layout, pools=pools) for pools in alike[1:3]]
        for other in chain.from_iterable(zip_longest(resized, local, steps, batches)):
            if other and self.context(other):
                yield other

    def settings(self, layout: Layout) -> Settings:
        return replace(self._base, **layout.settings())  # type: ignore[arg-type]

    def _kv_tokens(self, layout: Layout) -> Mapping[str, int]:
        settings = self.settings(layout)
        return {pool.role: self._worker(pool.tp).kv_tokens(settings, pool.role) for pool in layout.pools}

    def context(self, layout: Layout) -> int:
        """The longest request that every worker has room for, or 0 if some worker cannot start."""
        room = min(self.kv_tokens(layout).values())
        limit = self._base.context_limit(self._cost.shape.spec.max_positions)
        return limit if room >= limit else room // CONTEXT_ROUNDING * CONTEXT_ROUNDING

    def _splits(self, tp: int) -> bool:
        """A model may have a layer with fewer heads than that. One that fits no single rank is an error."""
        try:
            self._worker(tp)
        except SetupError:
            if tp == 1:
                raise
            return False
        return True

    def _batch_sizes(self, default: Layout) -> list[int]:
        """The default comes first. A smaller batch needs less memory, which may let a worker start."""
        if not self.context(default):
            return [32]
        reached = self.estimate(default).batch_size > default.max_batch_size / 2
        return [size for size in BATCH_SIZES if size >= default.max_batch_size][: None if reached else 1]

    def _safe_step(self, layout: Layout) -> list[int]:
        """The largest colocated step that meets the TPOT target even when it is full, if there is one."""
        batch, tp = self.estimate(layout).batch_size, layout.pools[0].tp
        sizes = [size for size in layout.step_choices if size > batch and layout.colocated]
        return [size for size in sizes if self._step_s(tp, batch, size - batch) <= self._tpot_s][-1:]

    def _best_of(self, layouts: list[Layout]) -> Layout:
        """The first layout that is nearly as good as any, so that a limit stays near its default."""
        strain, rate = min(self.estimate(layout).rank for layout in layouts)
        ranks = ((layout, self.estimate(layout).rank) for layout in layouts)
        return next(layout for layout, rank in ranks if rank[0] <= strain * NEAR and rank[1] <= rate / NEAR)

    def _step_seconds(self, tp: int, decoding: int, chunk: int) -> float:
        queries = np.array([1] * decoding + [chunk] * bool(chunk))
        contexts = np.array([self._context] * decoding + [self._prompt_context + chunk // 2] * bool(chunk))
        worker = self._worker(tp)
        device_s, host_s = (
            worker.step_seconds(queries, contexts, len(queries)),
            worker.host_seconds(len(queries)),
        )
        return max(device_s, host_s) if worker.on_gpu else device_s + host_s

    def _estimate(self, layout: Layout) -> Estimate:
        if layout.flexible:
            splits = [self.estimate(split) for split in layout.fixed_splits() if self.context(split)]
            return min(splits, key=lambda estimate: estimate.rank)
        first, last, step = layout.pools[0], layout.pools[-1], layout.max_step_tokens
        most = min(layout.max_batch_size, USABLE_KV * self.kv_tokens(layout)[last.role] / self._context)
        prompt_token_s = self._step_s(first.tp, 0, step) / step
        lone_s = self._step_s(last.tp, 1, 0)
        strain = max(
            self._long_prompt * prompt_token_s / self._ttft_s,
            lone_s / self._tpot_s if self.output > 1 else 0,
            self._long_request / self.context(layout),
        )
        light = (
            min(first.workers / (self._uncached * prompt_token_s), last.workers / (self.output * lone_s)) / 4
        )
        best = Estimate(light, 1, lone_s, strain)
        for batch in (size for size in DECODING if size <= most and size < step and strain <= 1):
            decode_s = token_s = slow_token_s = self._step_s(last.tp, batch, 0)
            if layout.colocated:  # Some of the steps also carry a chunk of a prompt.
                full_s = self._step_s(last.tp, batch, step - batch)
                prompt_token_s = full_s / (step - batch)
                full_share = min(1, batch * self._uncached / self.output / (step - batch))
                token_s += full_share * (full_s - decode_s)
                # A short answer that starts in a burst has a chunk in every one of its steps.
                queued = float(np.interp(full_share, UTILISATIONS, self._backlogs)) / first.workers
                burst_share = (queued + self._uncached) / (step - batch) / self._median_output
                slow_token_s += min(1, UNLUCKY * (full_share + burst_share)) * (full_s - decode_s)
            rates = last.workers * batch / (token_s * self.output), self._prefill_rate(first, prompt_token_s)
            rate = min(rates)
            if not layout.colocated:  # Two pools that are both nearly full do worse than either would alone.
                rate /= (1 + (rate / max(rates)) ** 10) ** 0.1
            if slow_token_s <= self._tpot_s and rate > best.rate:
                best = Estimate(rate, batch, token_s, strain)
        return best

    def _prefill_rate(self, pool: Pool, token_s: float) -> float:
        """The rate at which a queue for the pool uses up what the TTFT target leaves for waiting."""
        slack_tokens = pool.workers * (self._ttft_s / token_s - self._long_prompt)
        utilisation = float(np.interp(slack_tokens, self._backlogs, UTILISATIONS, left=0))
        return utilisation * pool.workers / (self._uncached * token_s)


def _backlogs(workload: Workload, percentile: float) -> np.ndarray:
    """The prompt tokens that an arrival finds queued for one server, at each of `UTILISATIONS`."""
    conversations = workload.conversations[:MOST_ARRIVALS]
    tokens = np.array([conversation.turns[0].prompt_tokens for conversation in conversations])
    times = np.array([conversation.arrival_s for conversation in conversations])
    progress = (times - times[0]) / ((times[-1] - times[0]) or 1)
    excess = tokens.cumsum() - tokens - np.outer(tokens.sum() / UTILISATIONS, progress)
    return np.percentile(excess - np.minimum.accumulate(excess, axis=1), percentile, axis=1)


def _beside(value: int, ladder: tuple[int, ...]) -> list[int]:
    return [each for each in ladder if each > value][:1] + [each for each in ladder if each < value][-1:]
