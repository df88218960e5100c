"""The requests that every layout is tried on, and how one run replays them.

A run that starts empty and ends by draining flatters a layout. So a run repeats the sample in a cycle, and
judges one stretch in the middle: a lead-in fills the cluster first, and a lead-out keeps it loaded while the
judged requests finish. The stretch starts and ends at the same point of the cycle, so a layout that keeps up
has the same backlog at both ends.
"""

import math
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from loadgen.workload.plan import Conversation, Turn, Workload
from loadgen.workload.text import Passage, Writer
from loadgen.workload.tokens import TokenCounter

LEAD_IN_LIFETIMES = 1.5  # of a conversation, because answers are quicker while the cluster is still filling
LEAST_LEAD_IN = 0.1  # of the judged stretch, so that it inherits the backlog of a burst just before it
STRETCHES_COMPARED = 200


@dataclass(frozen=True)
class Replay:
    workload: Workload
    # The requests that arrive between these two times are judged.
    start_s: float
    end_s: float


def lengths(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """The prompt and output tokens of each request. A prompt includes its conversation's history."""
    prompts, outputs = [], []
    for conversation in workload.conversations:
        history = 0
        for turn in conversation.turns:
            prompts.append(history + turn.prompt_tokens)
            outputs.append(turn.output_tokens)
            history += turn.prompt_tokens + turn.output_tokens
    return np.array(prompts), np.array(outputs)


def typical_stretch(workload: Workload, size: int) -> int:
    """The start of the `size` consecutive conversations whose mean lengths are nearest to the whole's."""
    firsts = [conversation.turns[0] for conversation in workload.conversations]
    table = np.array(
        [(turn.prompt_tokens, turn.prompt_tokens**2, turn.output_tokens) for turn in firsts], float
    )
    starts = range(0, max(1, len(table) - size + 1), max(1, len(table) // STRETCHES_COMPARED))
    means = table.mean(axis=0)
    return min(starts, key=lambda at: np.abs(table[at : at + size].mean(axis=0) / means - 1).max())


def replay(sample: list[Conversation], rate: float, judged: int, token_s: float, think_s: float) -> Replay:
    """Replays `sample` at `rate` requests a second, keeping the pattern of its arrivals.

    At least `judged` conversations are judged. `token_s` is the expected time for each token of an answer,
    which decides how long the lead-in and the lead-out must be.
    """
    cycle = sample[:judged]
    period = sum(len(conversation.turns) for conversation in cycle) / rate
    offsets = np.array([conversation.arrival_s - cycle[0].arrival_s for conversation in cycle])
    offsets = offsets * (period * (1 - 1 / len(cycle)) / offsets[-1] if offsets[-1] else 0)
    lifetimes = [
        sum(turn.output_tokens * token_s + think_s for turn in conversation.turns) - think_s
        for conversation in cycle
    ]
    span = period * math.ceil(judged / len(cycle))
    lead_in = max(
        LEAD_IN_LIFETIMES * float(np.mean(lifetimes)),
        float(np.percentile(lifetimes, 90)),
        LEAST_LEAD_IN * span,
    )
    horizon = span + float(np.mean([turn.output_tokens for each in cycle for turn in each.turns])) * token_s

    conversations = []
    for lap in takewhile(lambda lap: lap * period < horizon, count(-math.ceil(lead_in / period))):
        for conversation, offset in zip(cycle, offsets.tolist(), strict=True):
            if -lead_in <= (at := lap * period + offset) < horizon:
                # Answers stop soon after the lead-out, because the steps of a draining cluster tell nothing.
                longest = 1 + math.ceil((horizon - at) / token_s)
                turns = tuple(_copy(turn, lap, longest) for turn in conversation.turns)
                conversations.append(Conversation(turns, lead_in + at))
    return Replay(Workload(conversations, Writer(TokenCounter())), lead_in, lead_in + span)


def _copy(turn: Turn, lap: int, longest: int) -> Turn:
    """Each lap has words of its own, or it would find the last lap's prompts in the prefix cache."""
    passages = turn.passages or (Passage(repr(turn.verbatim), turn.prompt_tokens),)
    renamed = [Passage(f"{passage.key} in lap {lap}", passage.tokens) for passage in passages]
    return Turn.of(renamed, min(turn.output_tokens, longest))
