"""The steady state of one colocated worker under a closed loop, in closed form.

The simulator gives the same figures with more care, but a fit needs them a million times.
"""

from dataclasses import dataclass

import numpy as np

from loadgen.simulation.cost.model import WorkerCost

Step = tuple[np.ndarray, np.ndarray, int]


@dataclass(frozen=True, slots=True)
class ClosedLoop:
    """In a round, every running stream completes one request. Requests of one length stay in a bunch, so
    some steps of a round are full of prompt tokens, and the others only decode."""

    mixed_step: Step
    decode_step: Step
    mixed_steps: float  # in a round
    output: int
    first_token_steps: float
    waiting: float  # the streams that wait for room, for each one that runs

    @classmethod
    def of(cls, streams: int, prompt: int, output: int, step_tokens: int, kv_tokens: int) -> "ClosedLoop":
        # The running streams are limited by KV, and by the prompts that fit in one request's decode steps.
        running = max(
            1, min(streams, kv_tokens // (prompt + output), output * step_tokens // (prompt + output))
        )
        chunk = min(running * prompt, step_tokens - running)
        mixed_steps = min(running * prompt / chunk, output)
        prompts = max(1, round(chunk / prompt))
        query, context = chunk // prompts, prompt + output // 2
        decoding = running - min(prompts, running)
        queries = np.array([1] * decoding + [query] * prompts)
        contexts = np.array([context] * decoding + [(prompt + query) // 2] * prompts)
        return cls(
            mixed_step=(queries, contexts, len(queries)),
            decode_step=(np.ones(running, int), np.full(running, context), running),
            mixed_steps=mixed_steps,
            output=output,
            # A new request waits for the step that is queued ahead of it, and then for its own.
            first_token_steps=min(mixed_steps, 1 + max(1, prompt / chunk)),
            waiting=streams / running - 1,
        )

    def latencies(self, cost: WorkerCost) -> tuple[float, float]:
        """Returns the TTFT and the TPOT in seconds."""
        mixed_s, decode_s = (
            max(cost.step_seconds(*step), cost.host_seconds(step[2]))
            for step in (self.mixed_step, self.decode_step)
        )
        prefill_s = self.first_token_steps * mixed_s
        stalls = self.mixed_steps - self.first_token_steps
        tpot = decode_s + stalls * (mixed_s - decode_s) / max(self.output - 1, 1)
        return decode_s + prefill_s + self.waiting * (prefill_s + self.output * tpot), tpot
