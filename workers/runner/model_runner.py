"""One rank's model, KV cache and sampler, behind the few calls that the engine makes.

One thread makes all calls, and every rank of a group launches the same batches in the same order. On a GPU,
only `PendingStep.result` waits for the device. The sampled ids stay there for the next step to read, so that
step can be queued before this one has run.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cluster.errors import SetupError
from cluster.model import host_memory, memory
from cluster.model.cache_spec import CacheSpec
from cluster.model.sharding import shard_of
from cluster.model.spec import ModelSpec
from workers.kernels.interface import AttentionMetadata, Kernels
from workers.kernels.reference import ReferenceKernels
from workers.kernels.select import resolve_dtype, select_kernels
from workers.kernels.upload import upload
from workers.kv_cache.tensors import KvCache
from workers.layers.weights import Checkpoint, RandomWeights, WeightReader, Weights
from workers.models.loader import load_model, read_supported_spec, size_shard
from workers.process.groups import Group
from workers.runner import sizing
from workers.runner.batch import ForwardBatch
from workers.runner.graphs import DecodeGraphs
from workers.runner.inputs import upload_batch
from workers.runner.options import RunnerOptions
from workers.runner.pending import PendingStep
from workers.runner.warm_up import warm_up_steps
from workers.sampling.draw import Draw
from workers.sampling.logits import apply_updates, updates_for
from workers.sampling.logprobs import PendingLogprobs, compute_logprobs
from workers.sampling.sampler import NO_DRAWS, DrawPlan, plan_draws, row_runs, sample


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
            options.folder, options.quantization, options.kv_cache_dtype
        )
        self.shard = shard_of(self.spec, *((0, 1) if group is None else (group.rank(), group.size())))
        self.dtype = resolve_dtype(options.dtype, self.device, quantized=self.spec.quantization is not None)
        self.kernels = kernels or select_kernels(self.device)
        if options.max_model_len > self.spec.max_positions:
            raise SetupError(
                f"--max-model-len {options.max_model_len} is over the model's {self.spec.max_positions}"
            )
        uncapturable = self.on_gpu and isinstance(self.kernels, ReferenceKernels)
        if options.graphs and uncapturable:
            raise SetupError("the plain PyTorch kernels wait for the GPU, so they cannot run in CUDA graphs")

        self.overlaps = (
            self.on_gpu and not uncapturable
        )  # whether a step may be launched before the last ends
        self._graphs: DecodeGraphs | None = None
        self._sampled = torch.zeros(options.max_batch_size, dtype=torch.int32, device=self.device)
        try:
            self._load(RandomWeights() if random_spec else Checkpoint(options.folder))
            if options.graphs or (options.graphs is None and self.on_gpu and not uncapturable):
                self._graphs = DecodeGraphs(self._decode, self.spec, options, self.dtype, self.device)
        except torch.OutOfMemoryError as error:
            figures = str(error).split(" If reserved")[0]
            raise SetupError(
                f"not enough memory on {self.device}; raise --tp or lower --max-batch-size. {figures}"
            ) from None

    def launch(self, batch: ForwardBatch, draws: Sequence[Draw]) -> PendingStep:
        """Starts a step. Rank 0 passes a draw for each sample row; the others pass none and get no tokens."""
        leads, count = self.shard.rank == 0, len(batch.sample_rows)
        if len(draws) != (count if leads else 0) or count > len(self._sampled):
            raise ValueError(f"rank {self.shard.rank} got {len(draws)} draws for {count} sample rows")
        plan = plan_draws(draws, self.spec.vocab_size)
        hidden, draw_table = self._run(batch, plan)
        prompt_logprobs = self._prompt_logprobs(batch, hidden[count:]) if len(batch.logprob_rows) else []
        logits = self._logits(hidden[:count])
        updates, failures = updates_for(draws)  # On a GPU, grammar masks are computed while the model runs.
        sampled = self._sampled[:count]
        if count and leads:
            sampled.copy_(
                sample(logits, plan, draw_table, partial(apply_updates, updates) if updates else None)
            )
        if count and self._group is not None:
            self._group.broadcast(sampled, 0).wait()
        widths = {row: draw.top_logprobs for row, draw in enumerate(draws) if draw.top_logprobs is not None}
        draw_logprobs = self._draw_logprobs(logits, sampled, widths) if widths else []
        tokens = torch.empty(len(draws), dtype=torch.int32, pin_memory=self.on_gpu)
        tokens.copy_(sampled[: len(draws)], non_blocking=True)
        finished = None
        if self.on_gpu and leads:
            finished = torch.cuda.Event()
            finished.record()
        return PendingStep(tokens, finished, list(widths), draw_logprobs, prompt_logprobs, failures)

    def logits(self, batch: ForwardBatch) -> Tensor:
        """Runs a step without sampling: `[sample rows, vocabulary]`."""
        return self._logits(self._run(batch, NO_DRAWS)[0][: len(batch.sample_rows)])

    def _run(self, batch: ForwardBatch, plan: DrawPlan) -> tuple[Tensor, Tensor]:
        """Returns the hidden states of the sample rows and the logprob rows, and the plan's table."""
        self._claim_device()
        if self._graphs is not None and self._graphs.accepts(batch):
            inputs, hidden = self._graphs.run(batch, plan.table)
            return hidden.index_select(0, inputs.wanted_rows), inputs.draw_table
        inputs = upload_batch(batch, plan.table, self.device)
        token_ids = self._resolve(inputs.token_ids) if batch.token_ids.min() < 0 else inputs.token_ids
        return self._forward(token_ids, inputs.metadata, inputs.wanted_rows), inputs.draw_table

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden) if len(hidden) else hidden.new_empty(0, self.spec.vocab_size)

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

    def _decode(self, token_ids: Tensor, metadata: AttentionMetadata) -> Tensor:
        """The step that a CUDA graph captures."""
        return self.model.forward(self._resolve(token_ids), metadata, self.cache.layers, None)

    def _resolve(self, token_ids: Tensor) -> Tensor:
        """Puts the previous step's tokens in the place of negative ids."""
        earlier = self._sampled.index_select(0, (-1 - token_ids).clamp_(min=0))
        return torch.where(token_ids < 0, earlier, token_ids)

    def _claim_device(self) -> None:
        """The current GPU is a setting of each thread, and Triton launches on it."""
        if self.on_gpu:
            torch.cuda.set_device(self.device)

    def _load(self, weights: Weights) -> None:
        options, size = self.options, size_shard(self.spec, self.shard, self.dtype)
        used = memory.footprint(size, options.limits, gpu=self.on_gpu)
        sizing.check_weights_fit(used, self.device)
        reader = WeightReader(weights, self.dtype, self.device)
        self.model, _ = load_model(
            self.spec, self.shard, self._group, self.kernels, reader, options.max_model_len
        )
        # The pool gets the memory that is left after a step has run, so the first steps use a single page.
        self._allocate_cache(size.cache, 1)
        if self.on_gpu:
            torch.cuda.empty_cache()
            self._warm_up(options.max_batch_size, options.max_step_tokens)
            used, room = sizing.measure_gpu(used, self.device, options.sharers)
        else:
            self._warm_up(min(2, options.max_batch_size), min(8, options.max_step_tokens))
            room = memory.host_pool_bytes(used, host_memory.available_host_bytes(), options.sharers)
        self.footprint = used
        self.page_count = sizing.agree_on_pages(options, used, room, size.cache.bytes_per_token, self._group)
        self._allocate_cache(size.cache, self.page_count)
        if self.on_gpu:  # Triton compiles its kernels for the pool's strides.
            self._warm_up(min(2, options.max_batch_size), options.max_step_tokens)

    def _allocate_cache(self, spec: CacheSpec, pages: int) -> None:
        """A recording holds the cache's addresses, so a new cache needs a new one."""
        self.cache = KvCache(spec, pages, self.options.page_size, self.kernels, self.device)
        model, layers = self.model, self.cache.layers
        self._forward = self.kernels.record(
            lambda ids, metadata, rows: model.forward(ids, metadata, layers, rows)
        )

    def _warm_up(self, sequences: int, tokens: int) -> None:
        self.cache.zero_page(0)
        for batch, sampling in warm_up_steps(self.options, self.spec.vocab_size, sequences, tokens):
            self.launch(batch, [Draw(sampling, 0)] * sequences if self.shard.rank == 0 else [])
        slots = np.arange(self.options.page_size, dtype=np.int32)
        self.cache.scatter(slots, 0, self.cache.gather(slots))
