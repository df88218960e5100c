"""Collecting the vectors of one call, which may have more inputs than the queue has places.

Each input is a request to the cluster. The queue accepts or refuses a call by its first. The others follow as
places come free in half of the queue, so a large call crowds out no other. Calls of one key and priority take
turns for an equal share of those places, which leaves the order between keys and priorities to the queue.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from cluster.config.settings import queue_places
from cluster.errors import BatonError
from cluster.requests import TokenRequest
from protos.inference_pb2 import StageTimings, Usage
from router.backend import Backend, TokenStream
from router.inputs.budget import Budget
from router.inputs.caller import current_caller

# A call may hold no place while it waits, so the memory of each key's calls is bounded instead.
BYTES_A_KEY = 256 * 2**20
CALL_BYTES, INPUT_BYTES, TOKEN_BYTES = 64 * 1024, 512, 40


@dataclass(frozen=True, slots=True)
class Vectors:
    id: str
    model_name: str
    rows: NDArray[np.float32]  # one for each input
    token_counts: list[int]  # likewise
    usage: Usage
    timings: StageTimings  # of the last input

    def shortened(self, dimensions: int, *, normalize: bool) -> "Vectors":
        rows = self.rows[:, :dimensions].copy()
        if normalize:
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return replace(self, rows=rows)

    def ranking(self, top_n: int | None) -> list[tuple[int, float]]:
        """Of a reranker's scores: each document's index and score, best first. Ties keep their order."""
        return sorted(enumerate(self.rows[:, 0].tolist()), key=lambda pair: -pair[1])[:top_n]


@dataclass(eq=False)
class _Share:
    """The places of the calls that have one key and one priority."""

    calls: int = 0
    taken: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # Its waiters go in order.
    freed: asyncio.Event = field(default_factory=asyncio.Event)


class _Call:
    """Keeps only the vector of an input that has ended, since a whole request takes far more memory."""

    def __init__(self, inputs: int, size: int) -> None:
        self.rows = np.empty((inputs, size), "<f4")
        self.left, self.cached_tokens = inputs, 0
        self.error: BatonError | None = None
        self.over = asyncio.Event()
        self._open: set[TokenStream] = set()

    def follow(self, index: int, stream: TokenStream, share: _Share | None) -> None:
        """The stream takes one of the places of `share` until it ends."""

        def on_end() -> None:
            self._open.remove(stream)
            self.left -= 1
            self.error = self.error or stream.error
            self.cached_tokens += stream.cached_tokens
            if stream.vector:
                self.rows[index] = np.frombuffer(stream.vector, "<f4")
            if share:
                share.taken -= 1
                share.freed.set()
            if self.error or not self.left:
                self.over.set()

        self._open.add(stream)
        stream.read_with(on_end)
        if share:
            share.taken += 1

    def close(self) -> None:
        for stream in list(self._open):
            stream.close()


class VectorCollector:
    def __init__(self, backend: Backend, max_queue: int, routers: int) -> None:
        self._backend, self._max_queue, self._routers = backend, max_queue, routers
        self._shares: dict[tuple[str, int, bool], _Share] = defaultdict(_Share)
        self._budgets: dict[str, Budget] = defaultdict(lambda: Budget(BYTES_A_KEY, "inputs of this key"))

    async def collect(self, asks: Sequence[TokenRequest], size: int, model_name: str) -> Vectors:
        """Each vector has `size` numbers. If an input fails or the caller leaves, the others are stopped."""
        counts = [len(ask.prompt_ids) for ask in asks]
        held_bytes = CALL_BYTES + len(asks) * (INPUT_BYTES + 4 * size) + sum(counts) * TOKEN_BYTES
        call = _Call(len(asks), size)
        with ExitStack() as cleanup:
            share = cleanup.enter_context(self._joined(asks[0], held_bytes)) if len(asks) > 1 else _Share()
            cleanup.callback(call.close)
            call.follow(0, first := self._backend.open(asks[0]), None)
            last = first
            for index, ask in enumerate(asks[1:], 1):
                await self._wait_for_place(share, ask.background)
                if call.error:
                    break
                call.follow(index, last := self._backend.open(replace(ask, is_follow_up=True)), share)
            await call.over.wait()
        if call.error:
            raise call.error
        usage = Usage(prompt_tokens=sum(counts), total_tokens=sum(counts), cached_tokens=call.cached_tokens)
        return Vectors(first.id, model_name, call.rows, counts, usage, last.timings())

    @contextmanager
    def _joined(self, ask: TokenRequest, held_bytes: int) -> Iterator[_Share]:
        key = current_caller().key
        self._budgets[key].take(held_bytes)
        share = self._shares[name := (key, ask.priority, ask.background)]
        share.calls += 1
        try:
            yield share
        finally:
            self._budgets[key].give_back(held_bytes)
            share.calls -= 1
            if not share.calls:
                del self._shares[name]

    async def _wait_for_place(self, share: _Share, background: bool) -> None:
        places = queue_places(self._max_queue, background) // (2 * self._routers)
        async with share.turn:
            while share.taken >= max(1, places // len(self._shares)):
                share.freed.clear()
                await share.freed.wait()
