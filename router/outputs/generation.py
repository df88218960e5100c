"""A running request: its choices, read as one stream of deltas."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from protos.inference_pb2 import StageTimings, Usage
from router.outputs.choice import Choice, Delta


@dataclass(frozen=True, slots=True)
class FinalStats:
    usage: Usage
    timings: StageTimings  # of the choice that ended last


class Generation:
    """A running request. Use it in a `with` block, because leaving the block aborts what is unfinished.

    A single choice is read directly. With several, each has a task that waits while the reader is behind.
    """

    def __init__(self, choices: Sequence[Choice], model_name: str, token_bytes: Mapping[int, bytes]) -> None:
        self.id = choices[0].stream.id
        # These are of the model that answers, which a rollout may have replaced since.
        self.model_name, self.token_bytes = model_name, token_bytes
        self.choice_count = len(choices)
        self._choices = choices
        self._unfinished = 0  # counted only when there are several choices
        self._tasks: list[asyncio.Task] = []
        self._deltas = choices[0].deltas() if len(choices) == 1 else self._merged()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        # Close followers before their leader, or one of them would take over the leader's prefill.
        for choice in reversed(self._choices):
            choice.stream.close()

    def __aiter__(self) -> AsyncIterator[Delta]:
        return self._deltas

    def final_stats(self, delta: Delta) -> FinalStats | None:
        """Returns None unless `delta`, which was just read, is the request's last."""
        if not delta.finish or self._unfinished:
            return None
        return FinalStats(self.usage(), self._choices[delta.index].stream.timings())

    async def _merged(self) -> AsyncGenerator[Delta, None]:
        # A queue of one makes the reader yield to other streams between deltas, however many choices wait.
        ready: asyncio.Queue[Delta | Exception] = asyncio.Queue(1)
        self._tasks = [asyncio.create_task(_forward(choice, ready)) for choice in self._choices]
        self._unfinished = len(self._choices)
        while self._unfinished:
            if isinstance(item := await ready.get(), Exception):
                raise item
            self._unfinished -= item.finish is not None
            yield item

    def usage(self) -> Usage:
        """Counts the tokens so far. Each prompt counts once, whatever `n` is."""
        prompt = completion = cached = reasoning = 0
        for choice in self._choices:
            completion += choice.token_count
            reasoning += choice.reasoning_tokens
            if choice.leader is None:
                prompt += len(choice.prompt.ids)
                cached += choice.stream.cached_tokens
        return Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            cached_tokens=cached,
            reasoning_tokens=reasoning,
        )


async def _forward(choice: Choice, ready: asyncio.Queue[Delta | Exception]) -> None:
    try:
        async for delta in choice.deltas():
            await ready.put(delta)
    except Exception as error:
        await ready.put(error)
