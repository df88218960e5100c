"""A running request: its choices, read as one stream of deltas."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Self

from protos.inference_pb2 import StageTimings, Usage
from router.choice import Choice, Delta


@dataclass(frozen=True, slots=True)
class Totals:
    usage: Usage
    timings: StageTimings  # of the choice that ended last


class Generation:
    """Use it in a `with` block: leaving the block stops its work.

    A lone choice is read directly. Several get a task each, which waits while the reader is behind.
    """

    def __init__(self, choices: Sequence[Choice]) -> None:
        self.id = choices[0].stream.id
        self.choice_count = len(choices)
        self.totals: Totals | None = None  # set by the time that the last delta is returned
        self._choices = choices
        self._unfinished = len(choices)
        self._tasks: list[asyncio.Task] = []
        self._deltas = choices[0].deltas() if len(choices) == 1 else self._merged()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        for choice in reversed(
            self._choices
        ):  # Followers first, or they would start in their leader's stead.
            choice.stream.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        delta = await anext(self._deltas)
        if delta.finish:
            self._unfinished -= 1
            if not self._unfinished:
                self.totals = Totals(self.usage(), self._choices[delta.index].stream.timings())
        return delta

    async def _merged(self) -> AsyncGenerator[Delta, None]:
        # One place only: the reader then lets other streams run between deltas, however many choices wait.
        ready: asyncio.Queue[Delta | Exception] = asyncio.Queue(1)
        self._tasks = [asyncio.create_task(_forward(choice, ready)) for choice in self._choices]
        while self._unfinished:
            if isinstance(item := await ready.get(), Exception):
                raise item
            yield item

    def usage(self) -> Usage:
        """So far."""
        leaders = [choice for choice in self._choices if choice.leader is None]
        prompt = sum(len(choice.prompt.ids) for choice in leaders)
        completion = sum(choice.token_count for choice in self._choices)
        return Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            cached_tokens=sum(choice.stream.cached_tokens for choice in leaders),
        )


async def _forward(choice: Choice, ready: asyncio.Queue[Delta | Exception]) -> None:
    try:
        async for delta in choice.deltas():
            await ready.put(delta)
    except Exception as error:
        await ready.put(error)
