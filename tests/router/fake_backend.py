"""A `Backend` that plays a script, so that an answer can be worked out by hand."""

import asyncio

from cluster.errors import NotFound
from protos.admin_pb2 import ClusterStatus, WorkerStatus
from protos.inference_pb2 import StageTimings

HANG = object()
TIMINGS = {"queue_seconds": 0.25, "prefill_seconds": 0.5, "transfer_seconds": 0.0, "decode_seconds": 2.0}


class FakeStream:
    def __init__(self, id_, request, script):
        self.id = id_
        self.request = request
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
                yield step

    def timings(self):
        return StageTimings(**TIMINGS)

    def close(self):
        self.closed.set()


class FakeBackend:
    """Each step of `script` is a list of tokens, an exception to raise, an event to wait for, or HANG."""

    def __init__(self):
        self.script = []
        self.streams = []
        self.opened = asyncio.Event()
        self.refusal = None
        self.is_ready = True
        self.kv_tokens = None
        self.drained = []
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

    def open(self, request):
        if self.refusal:
            raise self.refusal
        self.streams.append(FakeStream(f"r{len(self.streams)}", request, self.script))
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

    async def metrics(self):
        return b'baton_queue_depth{role="decode"} 0.0\n'
