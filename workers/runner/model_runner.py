"""One rank's model, KV cache and sampler, behind the few calls that the engine makes.

One thread makes all calls, and every rank of a group launches the same batches in the same order. On a GPU,
only `PendingStep.result` waits for the device. The sampled ids stay there for the next step to read, so that
step can be queued before this one has run.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from cluster.errors import SetupError
from cluster.model import host_memory, memory
from cluster.model.sharding import shard_of
from cluster.model.spec import ModelSpec
from workers.kernels.interface import Kernels
from workers.kernels.select import resolve_dtype, select_kernels
from workers.kernels.upload import reserve_pinned_memory, upload
from workers.kv_cache.tensors import KvCache
from workers.layers.weights import Checkpoint, RandomWeights, WeightReader, Weights
from workers.models.interface import Model
from workers.models.loader import load_draft, load_model, read_supported_spec, size_shard
from workers.process.groups import Group
from workers.runner import sizing, warm_up
from workers.runner.batch import ForwardBatch, Step
from workers.runner.drafters import drafter_for
from workers.runner.forward_pass import ForwardPass
from workers.runner.options import RunnerOptions
from workers.runner.pending import PendingStep, to_host
from workers.sampling.draw import Draw
from workers.sampling.host import HostSampler
from workers.sampling.logprobs import PendingLogprobs, compute_logprobs
from workers.sampling.sampler import Sampler, row_runs
from workers.speculation.verification import Chains, LateInputs, Verifier, redraw_processed


class ModelRunner:
    """Loads the model, sizes the KV cache and warms up.

    With `random_spec` the weights are random and `options.folder` is not read. `kernels` replaces the
    device's usual back end.
    """

    def __init__(
        self,
        options: RunnerOptions,
        group: Group | None = None,
        *,
        random_spec: ModelSpec | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        self.options, self.device = options, options.device
        self.on_gpu = self.device.type == "cuda"
        if self.on_gpu and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._claim_device()
        self._group = group if group is not None and group.size() > 1 else None
        self.spec = random_spec or read_supported_spec(
            options.folder,
            options.quantization,
            options.kv_cache_dtype,
            options.model_impl,
            options.draft,
            on_gpu=self.on_gpu,
            task=options.task,
        )
        self.shard = shard_of(self.spec, *((0, 1) if group is None else (group.rank(), group.size())))
        self.dtype = resolve_dtype(options.dtype, self.device, quantized=self.spec.quantization is not None)
        self.kernels = kernels or select_kernels(self.device)
        if options.max_model_len > self.spec.max_positions:
            raise SetupError(
                f"--max-model-len {options.max_model_len} is over the model's {self.spec.max_positions}"
            )
        self._triton = self.kernels.name == "cuda-triton"
        # Whether a step may be launched before the last has ended. The plain PyTorch kernels wait for a GPU.
        self.overlaps = self.on_gpu and self._triton
        if options.graphs and self.on_gpu and not self._triton:
            raise SetupError("the plain PyTorch kernels wait for the GPU, so they cannot run in CUDA graphs")

        self._verifier = Verifier(options.max_batch_size, self.device)
        try:
            self._load(RandomWeights() if random_spec else Checkpoint(options.folder))
        except torch.OutOfMemoryError as error:
            figures = str(error).split(" If reserved")[0]
            raise SetupError(
                f"not enough memory on {self.device}; raise --tp, or lower --gpu-memory-utilization or "
                f"--max-batch-size. {figures}"
            ) from None

    def launch(self, batch: ForwardBatch, draws: Sequence[Draw]) -> Step:
        """Starts a step. Rank 0 passes the draws; the others pass none and get no tokens."""
        leads, count = self.shard.rank == 0, len(batch.sample_rows)
        chains = Chains.of(batch.proposed) if len(batch.proposed) else None
        row_draws = chains.row_draws(draws) if chains else draws
        if len(row_draws) != (count if leads else 0) or count > self.options.max_batch_size:
            raise ValueError(f"rank {self.shard.rank} got {len(draws)} draws for {count} sample rows")
        self._claim_device()
        late = self._late_inputs(batch, chains, draws)
        hidden, prompt_logprobs = self.forward(batch, late), []
        if len(batch.logprob_rows):
            hidden, prompt_logprobs = hidden[:count], self._prompt_logprobs(batch, hidden[count:])

        logits, failures = self.model.logits(hidden) if count else hidden, {}
        drawn = self._verifier.tokens.new_zeros(count) if chains else self._verifier.tokens[:count]
        if draws:  # On a GPU the model is running by now, which hides the time that grammar masks take.
            failures = self._sampler.sample(logits, row_draws, drawn, _sample_shifts(batch, late))
        if chains and late:
            failures = redraw_processed(self._sampler, logits, draws, chains, late.token_ids, drawn, failures)
        self._broadcast(drawn)
        verdict = self._verifier.accept(chains, late.token_ids, drawn) if chains and late else None

        widths = {row: own.top_logprobs for row, own in enumerate(row_draws) if own.top_logprobs is not None}
        draw_logprobs = self._draw_logprobs(logits, drawn, widths) if widths else []
        accepted = (verdict.chains, to_host(verdict.accepted)) if verdict and leads else None
        tokens, finished = to_host(drawn if leads else drawn[:0]), self._mark_end()
        if self.drafter and late:
            self.drafter.follow(batch, late, drawn, verdict.last_rows if verdict else None)
        return PendingStep(tokens, accepted, finished, list(widths), draw_logprobs, prompt_logprobs, failures)

    def logits(self, batch: ForwardBatch) -> Tensor:
        """Runs a step without sampling: `[sample rows, vocabulary]`."""
        self._claim_device()
        hidden = self.forward(batch)[: len(batch.sample_rows)]
        return self.model.logits(hidden) if len(hidden) else hidden.new_empty(0, self.spec.vocab_size)

    def _mark_end(self) -> torch.cuda.Event | None:
        if not (self.on_gpu and self.shard.rank == 0):
            return None
        finished = torch.cuda.Event()
        finished.record()
        return finished

    def _late_inputs(
        self, batch: ForwardBatch, chains: Chains | None, draws: Sequence[Draw]
    ) -> LateInputs | None:
        """None unless speculation has a part in this step, since a plain one takes fewer launches."""
        if not (chains or self.drafter or self._verifier.accepted is not None):
            return None
        late = self._verifier.begin(batch.token_ids, chains)
        if chains and self.drafter:
            self.drafter.propose(batch, chains, draws, late, self._draw_proposals)
        return late

    def _draw_proposals(self, logits: Tensor, draws: Sequence[Draw], shifts: Tensor | None) -> Tensor:
        drawn = self._verifier.tokens.new_zeros(len(logits))
        if draws:
            self._sampler.sample(logits, draws, drawn, shifts)
        self._broadcast(drawn)
        return drawn

    def _broadcast(self, drawn: Tensor) -> None:
        if self._group is not None and len(drawn):
            self._group.broadcast(drawn, 0).wait()

    def _prompt_logprobs(self, batch: ForwardBatch, hidden: Tensor) -> list[PendingLogprobs]:
        """Takes a few rows at a time, since a whole chunk's logits need gigabytes. Every rank takes part."""
        [targets], runs = upload([batch.logprob_targets], self.device), []
        for run in row_runs(len(hidden)):
            logits = self.model.logits(hidden[run])
            if self.shard.rank == 0:
                runs.append(compute_logprobs(logits, targets[run], batch.logprob_widths[run].tolist()))
        return runs

    def _draw_logprobs(
        self, logits: Tensor, sampled: Tensor, widths: dict[int, int]
    ) -> list[PendingLogprobs]:
        """`widths` says, by row, how many alternatives to list."""
        [rows], counts = upload([np.array(list(widths), np.int32)], self.device), list(widths.values())
        return [
            compute_logprobs(logits[rows[run]], sampled[rows[run]], counts[run])
            for run in row_runs(len(rows))
        ]

    def _claim_device(self) -> None:
        """The current GPU is a setting of each thread, and Triton launches on it."""
        if self.on_gpu:
            torch.cuda.set_device(self.device)

    def _load(self, weights: Weights) -> None:
        options, size = self.options, size_shard(self.spec, self.shard, self.dtype)
        used = memory.footprint(size, options.limits, gpu=self.on_gpu)
        sizing.check_weights_fit(used, self.device)
        reader = WeightReader(weights, self.dtype, self.device)
        common = self._group, self.kernels, reader, options.max_model_len
        self.model, target = load_model(self.spec, self.shard, *common)
        self._draft: Model | None = None
        if self.spec.draft:
            reader = replace(reader, weights=Checkpoint(options.draft) if options.draft else weights)
            rows = max(options.max_step_tokens, options.max_batch_size)
            common = self._group, self.kernels, reader, options.max_model_len
            self._draft, _ = load_draft(self.model, target, *common, rows)
        self._sampler, self._pools = (
            self._build_sampler(),
            options.limits.pool_plan(size.cache, options.page_size),
        )
        if self.on_gpu:
            # The pool gets the memory that is left after a step has run, so the first steps use one page.
            self._allocate_cache(0)
            torch.cuda.empty_cache()
            self._warm_up(every_size=False)
            self.footprint = used = sizing.measure_gpu(used, self.device)
            self.page_count = sizing.fill_gpu(options, used, self._pools, self._group, self._build_pool)
        else:
            self.footprint = used
            available = host_memory.available_host_bytes() - options.host_tier_bytes
            room = memory.host_pool_bytes(used, available, options.sharers)
            self.page_count = sizing.agree_on_pages(options, used, room, self._pools, self._group)
            self._build_pool(self.page_count)

    def _build_sampler(self) -> Sampler:
        if not self._triton or self.shard.rank:  # Only rank 0 samples, so the others need no tables.
            return HostSampler()
        from workers.sampling.fused import FusedSampler

        return FusedSampler(self.options.max_batch_size, self.spec.vocab_size, self.device)

    def _build_pool(self, pages: int) -> None:
        """Makes the pool and all that depends on its address or its strides."""
        options = self.options
        if self.on_gpu:  # An earlier pool and its graphs must make way.
            self._allocate_cache(0)
            torch.cuda.empty_cache()
        self._allocate_cache(pages)
        for run in (self.forward, *([self.drafter.run] if self.drafter else [])):
            if self.overlaps and run.model.capturable if options.graphs is None else options.graphs:
                run.capture(self.dtype)
        if self.on_gpu:  # This follows the graphs, because a capture empties torch's cache of pinned memory.
            reserve_pinned_memory()
        self._warm_up(every_size=self._triton)

    def _allocate_cache(self, pages: int) -> None:
        """With 0 `pages`, every pool has only the page that warm-up uses."""
        spec, size = self._pools.cache, self.options.page_size
        sparse = self._sparse_pages(pages) if pages else [1] * len(spec.retentions)
        self.cache = KvCache(spec, pages or 1, size, self.kernels, self.device, sparse)
        common = self.cache, self.kernels, self.options, self._verifier.resolve
        self.forward = ForwardPass(self.model, *common)
        self.drafter = self._draft and drafter_for(ForwardPass(self._draft, *common), self.spec, self.options)

    def _sparse_pages(self, pages: int) -> list[int]:
        return self._pools.sparse_pages(pages)

    def _warm_up(self, *, every_size: bool) -> None:
        options = self.options
        sequences, tokens = options.max_batch_size, options.max_step_tokens
        if not self.on_gpu:  # A CPU's memory is not measured, so small steps will do.
            sequences, tokens = min(2, sequences), min(8, tokens)
        steps = warm_up.every_path(options, self.spec.vocab_size, sequences, tokens)
        if options.speculates:
            steps = chain(steps, warm_up.with_proposals(options, self.spec.vocab_size))
        self.cache.zero_page(0)
        for batch, draws in chain(steps, warm_up.every_size(options) if every_size else ()):
            self.launch(batch, () if self.shard.rank else draws).result()
        if every_size:  # The output head is in no graph, so it meets every number of rows.
            for model in filter(None, (self.model, self._draft)):
                hidden = torch.zeros(sequences, model.hidden_size, dtype=self.dtype, device=self.device)
                for rows in range(sequences, 0, -1):
                    model.logits(hidden[:rows])
        for number, group in enumerate(self.cache.spec.groups):
            slots = np.arange(group.entries_in_page(options.page_size), dtype=np.int32)
            self.cache.scatter(slots, 0, self.cache.gather(slots, group=number), number)


def _sample_shifts(batch: ForwardBatch, late: LateInputs | None) -> Tensor | None:
    if late is None or late.shifts is None:
        return None
    [rows] = upload([batch.sample_rows], late.shifts.device)
    return late.shifts[rows]
