"""The requests of `baton bench speculation`, and which answers are left out of it."""

import random
from dataclasses import replace
from pathlib import Path

from loadgen.records import Message, Request
from loadgen.workload.lengths import CHAT_OUTPUT_TOKENS
from loadgen.workload.plan import chat_workload, scaled
from loadgen.workload.prompts import read_prompts
from loadgen.workload.text import PHRASES, Passage, Writer
from loadgen.workload.tokens import TokenCounter

Turns = tuple[Request, ...]  # Each turn's prompt has only its new messages.

EDITS = (
    "Repeat this text word for word.\n\n{text}",
    "Copy this text, and replace every name with {name}.\n\n{text}",
    "Correct any spelling mistakes in this text.\n\n{text}",
    "Rewrite this text in the present tense.\n\n{text}",
)
EDITED_TOKENS = 128
ANSWER_TOKENS = 256
# An answer is in a loop if this share of its stretches of so many characters occurred earlier in it.
LOOP_SHARE, LOOP_STRETCH = 0.15, 32


def editing(counter: TokenCounter, count: int, scale: float) -> list[Turns]:
    writer, draw = Writer(counter), random.Random(0)
    texts = (writer.write([Passage(str(n), scaled(EDITED_TOKENS, scale))], "edit") for n in range(count))
    prompts = (
        EDITS[n % len(EDITS)].format(text=text, name=draw.choice(PHRASES["name"]))
        for n, text in enumerate(texts)
    )
    return [(_asking(prompt, scale),) for prompt in prompts]


def sampled(counter: TokenCounter, count: int, scale: float) -> list[Turns]:
    """The standard workload at a temperature of 1, whose answers copy little."""
    workload = chat_workload(counter, requests=count, length_scale=scale)
    return [
        (replace(workload.request(turn), temperature=1, seed=n),) for n, turn in enumerate(workload.turns)
    ]


def from_file(path: Path, counter: TokenCounter, count: int, scale: float) -> list[Turns]:
    """Conversations from all through the file, since a file may be sorted by topic."""
    every = read_prompts(path, counter, CHAT_OUTPUT_TOKENS, seed=0)
    chosen = dict.fromkeys(n * len(every) // count for n in range(count))
    return [tuple(_asking(turn.verbatim or "", scale) for turn in every[n].turns) for n in chosen]


def is_loop(answer: str) -> bool:
    """Digits are ignored, because a list may count up while it repeats."""
    text = "".join(character for character in answer if not character.isdigit())
    stretches = [text[at : at + LOOP_STRETCH] for at in range(len(text) - LOOP_STRETCH + 1)]
    return len(stretches) - len(set(stretches)) > LOOP_SHARE * len(stretches)


def _asking(prompt: str | tuple[Message, ...], scale: float) -> Request:
    messages = (Message("user", prompt),) if isinstance(prompt, str) else prompt
    return Request(messages, scaled(ANSWER_TOKENS, scale), ignore_eos=False)
