"""What this machine's memory and arithmetic can do, and the token rates that they would allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

from cluster.model.spec import ModelSpec
from loadgen.workload.plan import Turn
from workers.process.ranks import usable_cores

STREAMED_BYTES = 1 << 29  # more than any cache holds
MATRIX_SIDE = 1024
TIMING_S = 0.4


@dataclass(frozen=True)
class Machine:
    read_bytes_per_s: float
    operations_per_s: float  # a multiplication and an addition are two


@dataclass(frozen=True)
class Allowed:
    """The output tokens a second that each limit allows."""

    by_memory: float
    by_matmul: float
    by_both: float  # prompts at the matmul rate, then decoding at the slower of the two


def measure_machine() -> Machine:
    """Measures on all cores, with whichever routine of torch or NumPy is the fastest here."""
    import torch

    torch.set_num_threads(usable_cores())
    tall, square = torch.ones(STREAMED_BYTES // 4 // MATRIX_SIDE, MATRIX_SIDE), torch.randn(2 * [MATRIX_SIDE])
    half, tall_array, square_array = square.bfloat16(), tall.numpy(), square.numpy()
    reading = _quickest(tall.sum, lambda: tall @ square[0], lambda: tall_array @ square_array[0])
    product = _quickest(lambda: square @ square.T, lambda: half @ half.T, lambda: square_array @ square_array)
    return Machine(STREAMED_BYTES / reading, 2 * MATRIX_SIDE**3 / product)


def allowed(machine: Machine, spec: ModelSpec, itemsize: int, turns: Sequence[Turn], streams: int) -> Allowed:
    """Assumes that every batch is full, and that only matmuls and reading weights and KV take time."""
    attention = spec.layers * spec.heads * spec.head_dim
    kv = 2 * spec.layers * spec.kv_heads * spec.head_dim
    body = spec.hidden_size * (2 * attention + kv + 3 * spec.layers * spec.mlp_size)
    head = spec.hidden_size * spec.vocab_size
    prompt_products = decode_products = kv_read = decoded = 0.0
    for turn in turns:
        prompt, steps = turn.prompt_tokens, turn.output_tokens - 1  # The first token comes with the prompt.
        looked_at = steps * (prompt + (steps + 1) / 2)
        prompt_products += prompt * body + head + attention * prompt**2
        decode_products += steps * (body + head) + 2 * attention * looked_at
        kv_read += kv * looked_at
        decoded += steps
    passes = max(1, decoded / min(streams, len(turns)))
    memory_s = itemsize * (passes * (body + head) + kv_read) / machine.read_bytes_per_s
    prompt_s, decode_s = (
        2 * count / machine.operations_per_s for count in (prompt_products, decode_products)
    )
    tokens = sum(turn.output_tokens for turn in turns)
    return Allowed(
        tokens / memory_s, tokens / (prompt_s + decode_s), tokens / (prompt_s + max(memory_s, decode_s))
    )


def _quickest(*ways: Callable[[], object]) -> float:
    times = []
    for way in ways:
        deadline = perf_counter() + TIMING_S
        while (began := perf_counter()) < deadline:
            way()
            times.append(perf_counter() - began)
    return min(times)
