"""A `Backend` that plays a script, so that an answer can be worked out by hand."""

import asyncio
import math

from cluster.errors import NotFound, Overloaded
from protos.admin_pb2 import ClusterStatus, PoolStatus, RolloutStatus, WorkerStatus
from protos.inference_pb2 import StageTimings
from protos.worker_pb2 import Logprobs

HANG = object()
TIMINGS = {"queue_seconds": 0.25, "prefill_seconds": 0.5, "transfer_seconds": 0.0, "decode_seconds": 2.0}


def logprobs_at(position, alternatives):
    """Token 10 + k is always the kth likeliest, and the sampled token is less likely than those."""
    top = range(alternatives)
    return Logprobs(
        position=position,
        logprob=-100 - position,
        top_ids=[10 + k for k in top],
        top_logprobs=[-(k + 1) / 4 for k in top],
    )


class FakeStream:
    def __init__(self, id_, request, script, leader, cached_tokens):
        self.id = id_
        self.request = request
        self.leader = leader
        self.cached_tokens = cached_tokens
        self.logprobs, self.prompt_logprobs = [], []
        self.closed = asyncio.Event()
        self.hanging = asyncio.Event()
        self._script = script

    async def __aiter__(self):
        for step in self._script:
            await asyncio.sleep(0)
            if step is HANG:
                self.hanging.set()
                await self.closed.wait()
            if self.closed.is_set():
                return
            if isinstance(step, Exception):
                raise step
            if isinstance(step, asyncio.Event):
                await step.wait()
            else:
                self._add_logprobs(step)
                yield step

    def _add_logprobs(self, token_ids):
        length, ask = len(self.request.prompt_ids), self.request
        if ask.prompt_top_logprobs is not None and not self.prompt_logprobs:
            self.prompt_logprobs += [
                logprobs_at(position, ask.prompt_top_logprobs) for position in range(1, length)
            ]
        if ask.top_logprobs is not None:
            for _ in token_ids:
                self.logprobs.append(logprobs_at(length + len(self.logprobs), ask.top_logprobs))

    def timings(self):
        return StageTimings(**TIMINGS)

    def close(self):
        self.closed.set()


class FakeBackend:
    """Each step of `script` is a list of tokens, an exception to raise, an event to wait for, or HANG.

    `scripts` gives particular streams, by number, a script of their own.
    """

    def __init__(self):
        self.script = []
        self.scripts = {}
        self.cached_tokens = 0
        self.room = {False: math.inf, True: math.inf}  # for streams in all, by `background`
        self.streams = []
        self.opened = asyncio.Event()
        self.refusal = None
        self.is_ready = True
        self.kv_tokens = None
        self.invalid = []
        self.drained = []
        self.scaled = []
        self.cluster = ClusterStatus(
            model="tiny",
            workers=[
                WorkerStatus(id="prefill-0001", role="prefill", state="starting"),
                WorkerStatus(
                    id="decode-a1b2",
                    role="decode",
                    state="ready",
                    node="127.0.0.1",
                    tp=1,
                    pids=[4242],
                    running=3,
                    kv_pages_held=41,
                    kv_pages_total=4096,
                ),
            ],
        )

    def play(self, token_ids, *then):
        self.script = [*([token_id] for token_id in token_ids), *then]

    @property
    def last_request(self):
        return self.streams[-1].request

    def ready(self):
        return self.is_ready

    def kv_token_limit(self):
        return self.kv_tokens

    def check_room(self, background):
        if len(self.streams) >= self.room[background]:
            raise Overloaded("the queue is full")

    def count_invalid(self, error):
        self.invalid.append(error)

    def open(self, request, leader=None):
        self.check_room(request.background)
        if self.refusal:
            raise self.refusal
        number = len(self.streams)
        script = self.scripts.get(number, self.script)
        self.streams.append(FakeStream(f"r{number}", request, script, leader, self.cached_tokens))
        self.opened.set()
        return self.streams[-1]

    async def status(self):
        if self.refusal:
            raise self.refusal
        return self.cluster

    async def drain(self, worker_id):
        if worker_id not in [worker.id for worker in self.cluster.workers]:
            raise NotFound(f"no worker {worker_id!r}")
        self.drained.append(worker_id)

    async def scale(self, role, size):
        self.scaled.append((role, size))
        return PoolStatus(role=role, min_workers=1, max_workers=4, target_workers=1)

    async def rollout(self, request):
        return RolloutStatus(number=1, model=request.model, state="checking")

    async def metrics(self):
        return b'baton_queue_depth{role="decode"} 0.0\n'
