"""The time and the memory of one worker. docs/internals/cost-model.md explains the terms."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cluster.config.settings import PAGE_SIZE, Settings
from cluster.errors import SetupError
from cluster.model import memory
from cluster.model.cache_spec import ITEM_BYTES, RECURRENT, CacheSpec
from loadgen.simulation.cost.hardware import Hardware
from loadgen.simulation.cost.shape import ModelShape

# Between its products, a layer reads or writes each token's hidden state about this many times.
HIDDEN_PASSES = 10
# A guess at the recurrent kernel's share of attention's rate. It goes token by token, off the tensor cores.
STATE_FLOPS_SHARE = 0.02


class _Attention(NamedTuple):
    """The layers of one group of the cache."""

    window: int
    token_s: float  # to read one token's KV
    pair_s: float  # for one query and one key

    def seconds(self, query_lens: np.ndarray, context_lens: np.ndarray, tokens: int) -> float:
        seen = np.minimum(context_lens, self.window + query_lens // 2) if self.window else context_lens
        read_s = sum(seen.tolist()) * self.token_s
        if tokens == len(query_lens):
            return read_s
        queries = query_lens - 1.0  # Reading the KV pays for the first query of each sequence.
        return read_s + float(queries.dot(seen) - queries.dot(queries) / 2) * self.pair_s


class WorkerCost:
    """One worker of `tp` ranks. A step takes as long as it does on the rank that holds the most."""

    def __init__(self, shape: ModelShape, hardware: Hardware, tp: int, *, of_draft: bool = False) -> None:
        if hardware.on_gpu and tp > hardware.gpus_per_node:
            raise SetupError(
                f"a worker never spans nodes, so --tp {tp} needs more than {hardware.gpus_per_node} "
                "GPUs in a node: lower --tp or raise --gpus-per-node"
            )
        self.shape, self.hardware, self.tp, self.on_gpu = shape, hardware, tp, hardware.on_gpu
        card, constants = hardware.card, hardware.constants
        auto_dtype = (
            "bfloat16" if shape.spec.quantization else hardware.auto_dtype
        )  # as a CPU's runner chooses
        dtype = auto_dtype if shape.dtype == "auto" else shape.dtype
        self._sizes = shape.ranks(tp, dtype)
        size = max(self._sizes, key=lambda size: size.weight_bytes)
        self.cache = own_cache = size.cache
        self._draft = WorkerCost(shape, hardware, tp, of_draft=True) if size.draft and not of_draft else None
        if (draft := size.draft) and of_draft:
            size, own_cache = draft, draft.cache
        elif draft:
            own_cache = CacheSpec(own_cache.layers[: -len(draft.cache.layers)])
        spec, shard = size.spec, size.shard
        bandwidth = 1e9 * card.memory_gb_per_s

        def seconds(role: str) -> tuple[float, float]:
            """To read the matrices of a role, and to multiply one token by all of them."""
            own = [matrices for matrices in size.matrices if matrices.role == role]
            read_s = sum(each.bytes for each in own) / (bandwidth * constants.memory_share)
            return read_s, sum(
                2 * each.count / card.flops(each.product) for each in own
            ) / constants.compute_share

        self._overlap = constants.overlap
        self._dense, self._experts, self._head = map(seconds, ("dense", "experts", "head"))
        shares = [matrices.share for matrices in size.matrices if matrices.role == "experts"]
        self._expert_odds = max(shares, default=0.0)
        # A layer of experts has two matrices: up and down.
        self._fixed_s = spec.layers * constants.layer_s + len(shares) // 2 * constants.expert_layer_s

        hidden_bytes = spec.layers * spec.hidden_size * size.item_bytes
        self._token_s = HIDDEN_PASSES * hidden_bytes / (bandwidth * constants.memory_share)
        self._row_s = spec.vocab_size * constants.logit_s
        self._link = 1e9 * card.link_gb_per_s * constants.link_share
        if tp > 1:  # A layer has two all-reduces, and in each a rank sends nearly twice the hidden states.
            self._fixed_s += 2 * spec.layers * constants.all_reduce_s * math.log2(tp)
            self._token_s += 4 * (tp - 1) / tp * hidden_bytes / self._link

        kv_rate, flops = bandwidth * constants.kv_share, card.flops(dtype) * constants.attention_share
        self._attention = [
            _Attention(
                group.layer.window,
                group.entry_bytes / kv_rate,
                4 * group.count * len(shard.heads) * group.layer.width / flops,
            )
            for group in own_cache.token_groups
        ]
        # A step reads and writes each sequence's state, and each token takes three products with it.
        state_bytes = self.cache.page_bytes(RECURRENT, PAGE_SIZE)
        self._sequence_s = 2 * state_bytes / kv_rate
        self._token_s += 6 * state_bytes / ITEM_BYTES["float32"] / (STATE_FLOPS_SHARE * flops)

    def kv_tokens(self, settings: Settings, role: str) -> int:
        """The size of the worker's KV pool, or 0 if the worker would refuse to start."""
        limits = memory.limits_of(settings, role, self.shape.spec, gpu=self.on_gpu)
        card_bytes, rooms = self.hardware.card.memory_bytes, []
        for size in self._sizes:
            used = memory.footprint(size, limits, gpu=self.on_gpu)
            if self.on_gpu:
                room = memory.gpu_pool_bytes(used, card_bytes, settings.gpu_memory_utilization)
            else:
                ranks = sum(settings.worker_tps)
                room = memory.host_pool_bytes(used, card_bytes - ranks * (used.weights + used.runtime), ranks)
            rooms.append(limits.pool_plan(size.cache).pages_within(room, limits.max_model_len))
        pages = min(rooms)
        needed = _pages(settings.kv_tokens or min(memory.LEAST_KV_TOKENS, limits.max_model_len))
        if pages < needed:
            return 0
        if settings.kv_tokens:
            pages = needed
        elif not self.on_gpu:
            pages = min(pages, limits.max_batch_size * _pages(limits.max_model_len))
        return pages * PAGE_SIZE

    def step_seconds(self, query_lens: np.ndarray, context_lens: np.ndarray, sampled_rows: int) -> float:
        """The device's time for a step. A context includes its query, as in a `ForwardBatch`."""
        tokens = sum(query_lens.tolist())
        attention_s = sum(group.seconds(query_lens, context_lens, tokens) for group in self._attention)
        attention_s += len(query_lens) * self._sequence_s
        seconds = (
            self._fixed_s + tokens * self._token_s + attention_s + self._product_seconds(self._dense, tokens)
        )
        if odds := self._expert_odds:  # A step reads only the experts that some token chose.
            read_s, token_s = self._experts
            seconds += self._product_seconds((read_s * (1 - (1 - odds) ** tokens), token_s * odds), tokens)
        if sampled_rows:
            seconds += self._product_seconds(self._head, sampled_rows) + sampled_rows * self._row_s
        return seconds * self.hardware.slowdown

    def draft_seconds(self, query_lens: np.ndarray, context_lens: np.ndarray, proposed: np.ndarray) -> float:
        """What a draft model or head adds to a step: it follows the step, and makes a pass for each position.

        A head's first proposal needs no pass of its layer, so this overestimates it a little.
        """
        if not self._draft:
            return 0.0
        seconds, last = self._draft.step_seconds(query_lens, context_lens, 0), (proposed + 1).cumsum() - 1
        for ahead in range(proposed.max(initial=0)):
            rows = last[proposed > ahead]
            seconds += self._draft.step_seconds(query_lens[rows], context_lens[rows], len(rows))
        return seconds

    def host_seconds(self, sequences: int) -> float:
        """Python's part of a step, which is hidden when it overlaps the device's previous step."""
        constants = self.hardware.constants
        return constants.host_step_s + sequences * constants.host_sequence_s

    def transfer_seconds(self, entries: int, same_node: bool, group: int = 0) -> float:
        """The time for this worker to send a chunk of KV. Its ranks send their heads side by side."""
        card, constants = self.hardware.card, self.hardware.constants
        rate = self._link if same_node else 1e9 * card.network_gb_per_s * constants.link_share
        return constants.transfer_s + entries * self.cache.groups[group].entry_bytes / rate

    def _product_seconds(self, matrices: tuple[float, float], tokens: int) -> float:
        """A roofline with a round corner, because reading and multiplying never overlap perfectly."""
        (read_s, token_s), power = matrices, self._overlap
        return float((read_s**power + (tokens * token_s) ** power) ** (1 / power))


@dataclass(frozen=True, slots=True)
class CostModel:
    shape: ModelShape
    hardware: Hardware

    def worker(self, tp: int) -> WorkerCost:
        return WorkerCost(self.shape, self.hardware, tp)


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
