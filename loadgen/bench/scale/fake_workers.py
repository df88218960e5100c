"""Workers with the real engine, scheduler and service, and no model. They all fit in one process."""

import asyncio
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from cluster import rpc
from cluster.config.settings import PAGE_SIZE
from cluster.control.client import ControlClient
from cluster.errors import InvalidRequest, NotFound, Unavailable
from cluster.timeouts import HEARTBEAT_S
from protos import worker_pb2_grpc
from protos.control_pb2 import Compatibility, Member, Profile
from protos.rank_pb2 import ChunkReceived, ChunkSent, Send, Store, TransferEvent
from protos.worker_pb2 import KvChunk
from workers.engine.loop import Engine, Inbox
from workers.engine.service import WorkerService
from workers.runner.batch import ForwardBatch, StepOutput
from workers.sampling.draw import Draw
from workers.scheduling.limits import SchedulerLimits
from workers.scheduling.scheduler import Scheduler

HOST = "127.0.0.1"
STEP_TOKENS, LOCAL_PREFILL_TOKENS, PREFILL_BATCH_SLOTS = 4096, 32, 256
SERVER_THREADS = 4


@dataclass(frozen=True)
class Fleet:
    """Half of the workers prefill, and half decode."""

    workers: int
    batch_slots: int  # in a decode worker's step
    step_s: float
    max_model_len: int

    @property
    def all_batch_slots(self) -> int:
        return self.workers // 2 * self.batch_slots

    def limits(self, role: str) -> SchedulerLimits:
        # There are pages for a full batch, and for as many reservations again.
        pages = 2 * self.batch_slots * (self.max_model_len // PAGE_SIZE + 2)
        return SchedulerLimits(
            page_count=pages,
            page_size=PAGE_SIZE,
            max_model_len=self.max_model_len,
            max_batch_size=PREFILL_BATCH_SLOTS if role == "prefill" else self.batch_slots,
            max_step_tokens=STEP_TOKENS,
            staging_tokens=2 * STEP_TOKENS,
            cache_pages=pages,
            local_prefill_tokens=LOCAL_PREFILL_TOKENS if role == "decode" else 0,
        )


@dataclass(frozen=True)
class _Step:
    tokens: list[int]

    def result(self) -> StepOutput:
        return StepOutput([[token] for token in self.tokens])


class FakeWorker:
    """A step sleeps and then samples from `words` in order. A KV transfer carries only chunk headers."""

    overlaps = False

    def __init__(
        self, role: str, number: int, fleet: Fleet, words: Sequence[int], others: Mapping[str, "FakeWorker"]
    ) -> None:
        self._step_s, self._words, self._others = fleet.step_s, words, others
        limits = fleet.limits(role)
        self.engine = Engine(Scheduler(limits), self, Inbox(), 1 << 31, _no_processing)
        self._server = rpc.server(SERVER_THREADS)
        worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(self.engine), self._server)
        address = rpc.address(HOST, self._server.add_insecure_port(rpc.address(HOST, 0)))
        profile = Profile(
            compatibility=Compatibility(page_size=PAGE_SIZE, max_model_len=fleet.max_model_len),
            kv_pages_total=limits.page_count,
            max_batch_size=limits.max_batch_size,
            max_step_tokens=limits.max_step_tokens,
            local_prefill_tokens=limits.local_prefill_tokens,
        )
        self.member = Member(
            id=f"{role}-{number}",
            role=role,
            state="ready",
            node=HOST,
            address=address,
            profile=profile,
        )

    async def serve(self, control: ControlClient) -> None:
        self._server.start()
        threading.Thread(target=self.engine.run, daemon=True).start()
        try:
            while True:
                with suppress(Unavailable):
                    try:
                        await control.heartbeat(self.member.id, self.engine.load())
                    except NotFound:
                        await control.register(self.member)
                await asyncio.sleep(HEARTBEAT_S)
        finally:
            self._server.stop(None)

    def execute(
        self,
        stores: Sequence[Store],
        sends: Sequence[Send],
        batch: ForwardBatch | None,
        draws: Sequence[Draw],
    ) -> _Step | None:
        for send in sends:
            chunk = KvChunk(attempt_id=send.attempt_id, start=send.start, token_count=len(send.slots))
            if send.HasField("next_token"):
                chunk.next_token = send.next_token
            self._others[send.destination.worker_id].engine.inbox.put(
                TransferEvent(received=ChunkReceived(chunk=chunk))
            )
            self.engine.inbox.put(TransferEvent(sent=ChunkSent(send_id=send.send_id)))
        if batch is None:
            return None
        time.sleep(self._step_s)
        return _Step([self._words[draw.position % len(self._words)] for draw in draws])


def _no_processing(_: object) -> NoReturn:
    raise InvalidRequest("a fake model has no logits to process")
