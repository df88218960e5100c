"""One rank's model, KV pool and sampler, behind the few calls that the engine makes.

One thread makes all calls. Every rank of a group launches the same batches in the same order. On a GPU
nothing here waits for the device except `PendingTokens`: the sampled ids stay there for the next step to
read, so that step can be queued before this one has run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cluster.errors import SetupError
from cluster.model import memory
from cluster.model.sharding import shard_of
from cluster.model.spec import ModelSpec, read_model_spec
from cluster.requests import Sampling
from workers.kernels.interface import AttentionMetadata, Kernels
from workers.kernels.reference import ReferenceKernels
from workers.kernels.select import resolve_dtype, select_kernels
from workers.layers.weights import Checkpoint, RandomWeights
from workers.models.llama import Decoder
from workers.process.groups import Group
from workers.runner import sizing
from workers.runner.batch import Details, Draw, ForwardBatch, Ints
from workers.runner.graphs import DecodeGraphs
from workers.runner.inputs import upload, upload_batch
from workers.runner.options import RunnerOptions
from workers.sampling.logits import steer, updates_for
from workers.sampling.logprobs import PendingLogprobs, score
from workers.sampling.sampler import NO_DRAWS, DrawPlan, plan_draws, row_runs, sample

__all__ = ["ModelRunner", "PendingTokens", "RunnerOptions"]


@dataclass(frozen=True, slots=True)
class PendingTokens:
    tokens: Tensor  # on the host, and valid once `finished` has fired
    finished: torch.cuda.Event | None
    scored_draws: list[int]
    draw_logprobs: list[PendingLogprobs]
    prompt_logprobs: list[PendingLogprobs]
    failures: dict[int, str]

    def result(self) -> list[int]:
        """Waits for the step, and returns one token for each of its sample rows."""
        self._wait()
        return self.tokens.tolist()

    def details(self) -> Details:
        """Waits likewise. The token of a draw that failed means nothing."""
        self._wait()
        drawn = [score for run in self.draw_logprobs for score in run.result()]
        given = [score for run in self.prompt_logprobs for score in run.result()]
        return Details(dict(zip(self.scored_draws, drawn, strict=True)), given, self.failures)

    def _wait(self) -> None:
        if self.finished is not None:
            self.finished.synchronize()


class ModelRunner:
    """Loads the model, sizes the pool and warms up.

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
        self.overlaps = self.device.type == "cuda"
        if self.overlaps and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._claim_device()
        self._group = group if group is not None and group.size() > 1 else None
        self.spec = random_spec or read_model_spec(options.folder)
        self.shard = shard_of(self.spec, *((0, 1) if group is None else (group.rank(), group.size())))
        self.dtype = resolve_dtype(options.dtype, self.device)
        self.kernels = kernels or select_kernels(self.device)
        if options.max_model_len > self.spec.max_positions:
            raise SetupError(
                f"--max-model-len {options.max_model_len} is over the model's {self.spec.max_positions}"
            )
        uncapturable = self.overlaps and isinstance(self.kernels, ReferenceKernels)
        if options.graphs and uncapturable:
            raise SetupError("the plain PyTorch kernels wait for the GPU, so they cannot run in CUDA graphs")

        self._graphs: DecodeGraphs | None = None
        self._sampled = torch.zeros(options.max_batch_size, dtype=torch.int32, device=self.device)
        try:
            self._load(random=random_spec is not None)
            if options.graphs or (options.graphs is None and self.overlaps and not uncapturable):
                max_pages = options.pages_for(options.max_model_len)
                self._graphs = DecodeGraphs(self.decoder, self._forward, options.max_batch_size, max_pages)
        except torch.OutOfMemoryError as error:
            figures = str(error).split(" If reserved")[0]
            raise SetupError(
                f"not enough memory on {self.device}; raise --tp or lower --max-batch-size. {figures}"
            ) from None

    def launch(self, batch: ForwardBatch, draws: Sequence[Draw]) -> PendingTokens:
        """Starts a step. Rank 0 passes a draw for each sample row; the others pass none and get no tokens."""
        leads, count = self.shard.rank == 0, len(batch.sample_rows)
        if len(draws) != (count if leads else 0) or count > len(self._sampled):
            raise ValueError(f"rank {self.shard.rank} got {len(draws)} draws for {count} sample rows")
        plan = plan_draws(draws, self.spec.vocab_size)
        hidden, draw_table = self._run(batch, plan)
        prompt_logprobs = self._prompt_logprobs(batch, hidden[count:]) if len(batch.logprob_rows) else []
        logits = self._logits(hidden[:count])
        edits, failures = updates_for(draws)  # On a GPU, masks are worked out while the model runs.
        sampled = self._sampled[:count]
        if count and leads:
            sampled.copy_(sample(logits, plan, draw_table, partial(steer, edits) if edits else None))
        if count and self._group is not None:
            self._group.broadcast(sampled, 0).wait()
        widths = {row: draw.top_logprobs for row, draw in enumerate(draws) if draw.top_logprobs is not None}
        draw_logprobs = self._draw_logprobs(logits, sampled, widths) if widths else []
        tokens = torch.empty(len(draws), dtype=torch.int32, pin_memory=self.overlaps)
        tokens.copy_(sampled[: len(draws)], non_blocking=True)
        finished = None
        if self.overlaps and leads:
            finished = torch.cuda.Event()
            finished.record()
        return PendingTokens(tokens, finished, list(widths), draw_logprobs, prompt_logprobs, failures)

    def logits(self, batch: ForwardBatch) -> Tensor:
        """Runs a step without sampling: `[sample rows, vocabulary]`."""
        return self._logits(self._run(batch, NO_DRAWS)[0][: len(batch.sample_rows)])

    def gather(self, slots: Ints) -> Tensor:
        """A copy of the slots' KV, `[local KV heads, layers, 2, n, head_dim]`, made on the current stream."""
        self._claim_device()
        kv = self.cache.new_empty(
            len(self.shard.kv_heads), self.spec.layers, 2, len(slots), self.spec.head_dim
        )
        self.kernels.gather(self.cache, upload([slots], self.device)[0], kv)
        return kv

    def scatter(self, slots: Ints, first_head: int, kv: Tensor) -> None:
        """Stores gathered KV from local head `first_head` on. The caller keeps `kv` until that has run."""
        expected = (self.spec.layers, 2, len(slots), self.spec.head_dim)
        fits = 0 <= first_head <= len(self.shard.kv_heads) - len(kv)
        if kv.shape[1:] != expected or kv.dtype != self.dtype or not fits:
            raise ValueError(f"{kv.dtype} {list(kv.shape)} at head {first_head} does not fit this cache")
        self._claim_device()
        kv = kv.to(self.device, non_blocking=True).contiguous()
        self.kernels.scatter(self.cache, upload([slots], self.device)[0], first_head, kv)

    def _run(self, batch: ForwardBatch, plan: DrawPlan) -> tuple[Tensor, Tensor]:
        """Hidden states of the sample rows, then of the score rows; and the plan's table on the device."""
        self._claim_device()
        if self._graphs is not None and self._graphs.accepts(batch):
            inputs, hidden = self._graphs.run(batch, plan.table)
            return hidden.index_select(0, inputs.wanted_rows), inputs.draw_table
        inputs = upload_batch(batch, plan.table, self.device)
        token_ids = self._resolve(inputs.token_ids) if batch.token_ids.min() < 0 else inputs.token_ids
        return self.decoder.forward(
            token_ids, inputs.metadata, self.cache, inputs.wanted_rows
        ), inputs.draw_table

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden) if len(hidden) else hidden.new_empty(0, self.spec.vocab_size)

    def _prompt_logprobs(self, batch: ForwardBatch, hidden: Tensor) -> list[PendingLogprobs]:
        """A few rows at a time, since a whole chunk's logits take gigabytes. Every rank takes part."""
        [targets], scores = upload([batch.logprob_targets], self.device), []
        for run in row_runs(len(hidden)):
            logits = self.decoder.logits(hidden[run])
            if self.shard.rank == 0:
                scores.append(score(logits, targets[run], batch.logprob_widths[run].tolist()))
        return scores

    def _draw_logprobs(
        self, logits: Tensor, sampled: Tensor, widths: dict[int, int]
    ) -> list[PendingLogprobs]:
        """`widths` says, by row, how many alternatives to list."""
        [rows], counts = upload([np.array(list(widths), np.int32)], self.device), list(widths.values())
        return [score(logits[rows[run]], sampled[rows[run]], counts[run]) for run in row_runs(len(rows))]

    def _forward(self, token_ids: Tensor, metadata: AttentionMetadata) -> Tensor:
        """What a graph captures."""
        return self.decoder.forward(self._resolve(token_ids), metadata, self.cache)

    def _resolve(self, token_ids: Tensor) -> Tensor:
        """Puts the previous step's tokens in the place of negative ids."""
        earlier = self._sampled.index_select(0, (-1 - token_ids).clamp_(min=0))
        return torch.where(token_ids < 0, earlier, token_ids)

    def _claim_device(self) -> None:
        """The current GPU is a setting of each thread, and Triton launches on it."""
        if self.overlaps:
            torch.cuda.set_device(self.device)

    def _load(self, *, random: bool) -> None:
        options, spec, item_bytes = self.options, self.spec, self.dtype.itemsize
        used = memory.footprint(spec, self.shard, item_bytes, options.limits, gpu=self.overlaps)
        sizing.check_weights_fit(used, self.device)
        self.decoder = Decoder(
            spec,
            self.shard,
            self._group,
            self.kernels,
            RandomWeights() if random else Checkpoint(options.folder),
            dtype=self.dtype,
            device=self.device,
            positions=options.max_model_len,
        )
        self.cache = self.decoder.empty_cache(1, options.page_size).zero_()
        if self.overlaps:
            torch.cuda.empty_cache()
            self._warm_up(options.max_batch_size, options.max_step_tokens)
            used, room = sizing.measure_gpu(used, self.device, options.sharers)
        else:
            self._warm_up(min(2, options.max_batch_size), min(8, options.max_step_tokens))
            room = memory.host_pool_bytes(used, memory.available_host_bytes(), options.sharers)
        token_bytes = memory.kv_bytes_per_token(spec, len(self.shard.kv_heads), item_bytes)
        self.footprint = used
        self.page_count = sizing.agree_on_pages(options, used, room, token_bytes, self._group)
        self.cache = self.decoder.empty_cache(self.page_count, options.page_size)
        if self.overlaps:  # Kernels are compiled for the pool's strides.
            self._warm_up(min(2, options.max_batch_size), options.max_step_tokens)

    def _warm_up(self, sequences: int, tokens: int) -> None:
        """Runs each kind of step and of sampling at this size, on the cache's first page."""
        self.cache[:, :, 0] = 0
        tokens, longest = max(tokens, sequences), self.options.max_model_len
        even = [min(longest, (tokens + index) // sequences) for index in range(sequences)]
        mixed = [1] * (sequences - 1) + [min(longest, tokens - sequences + 1)]
        steps = [
            (even, Sampling(temperature=1, top_k=self.spec.vocab_size, top_p=0.9)),  # the most memory: a sort
            (mixed, Sampling(temperature=1, top_k=50, top_p=0.9)),
            ([1] * sequences, Sampling()),
        ]
        for lengths, sampling in steps:
            draws = [Draw(sampling, 0)] * sequences if self.shard.rank == 0 else []
            self.launch(_trial_batch(lengths, self.options), draws)
        slots = np.arange(self.options.page_size, dtype=np.int32)
        self.scatter(slots, 0, self.gather(slots))


def _trial_batch(lengths: list[int], options: RunnerOptions) -> ForwardBatch:
    """New sequences of these lengths, whose every page is page 0."""
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    return ForwardBatch(
        token_ids=np.zeros_like(positions),
        positions=positions,
        slots=positions % options.page_size,
        query_starts=starts,
        context_lens=np.array(lengths, np.int32),
        page_table=np.zeros((len(lengths), options.pages_for(max(lengths))), np.int32),
        sample_rows=starts[1:] - 1,
    )
