"""Collecting the vectors of one call, which may have more inputs than the queue has places.

Each input is a request to the cluster. The queue accepts or refuses a call by its first. The others follow as
places come free in a share of the queue, for which calls take turns, so a large call crowds out no other.
"""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cluster.config.settings import queue_places
from cluster.requests import TokenRequest
from protos.inference_pb2 import StageTimings, Usage
from router.backend import Backend, TokenStream
from router.inputs.budget import Budget

WAITING_TOKENS = 2**24  # in all calls that have several inputs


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


class VectorCollector:
    def __init__(self, backend: Backend, max_queue: int, routers: int) -> None:
        self._backend = backend
        self._places = [  # by priority class
            asyncio.Semaphore(max(1, queue_places(max_queue, background) // (2 * routers)))
            for background in (False, True)
        ]
        # A call may hold no place while it waits, so this bounds both the number of calls and their memory.
        self._waiting = Budget(WAITING_TOKENS, "inputs waiting for their turn")
        self._least_charge = WAITING_TOKENS // max(max_queue, 1024)

    async def collect(self, asks: Sequence[TokenRequest], model_name: str) -> Vectors:
        """If one input fails, or the caller is cancelled, the others are stopped."""
        counts = [len(ask.prompt_ids) for ask in asks]
        tokens, streams = sum(counts), list[TokenStream]()
        with ExitStack() as cleanup:
            if len(asks) > 1:
                self._waiting.take(charge := max(tokens, self._least_charge))
                cleanup.callback(self._waiting.give_back, charge)
            await self._run(asks, streams, cleanup)
        rows = np.frombuffer(b"".join(stream.vector for stream in streams), "<f4").reshape(len(asks), -1)
        cached = sum(stream.cached_tokens for stream in streams)
        usage = Usage(prompt_tokens=tokens, total_tokens=tokens, cached_tokens=cached)
        return Vectors(streams[0].id, model_name, rows, counts, usage, streams[-1].timings())

    async def _run(
        self, asks: Sequence[TokenRequest], streams: list[TokenStream], cleanup: ExitStack
    ) -> None:
        places, left, over = self._places[asks[0].background], len(asks), asyncio.Event()
        failed: list[TokenStream] = []

        def start(ask: TokenRequest) -> None:
            def on_end() -> None:
                nonlocal left
                left -= 1
                if ask.is_follow_up:
                    places.release()
                if stream.error:
                    failed.append(stream)
                if failed or not left:
                    over.set()

            streams.append(stream := self._backend.open(ask))
            stream.read_with(on_end)
            cleanup.callback(stream.close)

        start(asks[0])
        for ask in asks[1:]:
            await places.acquire()
            with ExitStack() as undo:
                undo.callback(places.release)
                if failed:
                    break
                start(replace(ask, is_follow_up=True))
                undo.pop_all()
        await over.wait()
        if failed and (error := failed[0].error):
            raise error
