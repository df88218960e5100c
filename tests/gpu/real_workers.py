"""Real workers, as processes, with the test in the place of their supervisors and their router."""

import asyncio
import queue
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice

import grpc

from cluster import rpc
from cluster.config.settings import FLEXIBLE
from cluster.timeouts import TRANSFER_TIMEOUT_S
from protos.worker_pb2 import Commands, Destination, InspectRequest, PeersRequest, SamplingSpec, Submit
from protos.worker_pb2_grpc import WorkerStub
from tests.gpu.checkpoint import reference_logits
from tests.gpu.devices import devices_for, nccl_environment
from workers.process.ranks import Placement, RankProcesses

NEAR_TIE = 1e-3  # Rounding may put two logits that are this close in either order.
SETTINGS = {
    "dtype": "float32",
    "max_model_len": 512,
    "max_batch_size": 8,
    "max_step_tokens": 128,  # The KV of a longer prompt travels in several chunks.
    "kv_tokens": 2048,
}


class Worker(RankProcesses):
    """`nccl_devices` lists the devices of all the ranks that may meet over NCCL."""

    def __init__(self, role, settings, placement, nccl_devices):
        self.role, self._nccl_devices = role, nccl_devices
        super().__init__(role, settings, placement)

    def _spawn(self, launch, environment):
        super()._spawn(launch, environment | nccl_environment(self._nccl_devices))

    @contextmanager
    def session(self, reports):
        """Waits for the ranks to start, and then puts the worker's reports in `reports`."""
        leader, *_ = asyncio.run(self.started())
        self.profile = leader.profile
        self.destination = Destination(worker_id=self.worker_id, address=leader.address)
        self._commands = queue.SimpleQueue()

        def read():
            with suppress(grpc.RpcError):
                for report in self.stub.Session(iter(self._commands.get, None)):
                    reports.put((self, report))

        with rpc.channel(self.destination.address) as channel:
            self.stub = WorkerStub(channel)
            threading.Thread(target=read, daemon=True).start()
            yield
            self._commands.put(None)

    def submit(self, attempt_id, prompt, max_tokens, **hand_off):
        common = {"max_tokens": max_tokens, "sampling": SamplingSpec(top_p=1), **hand_off}
        self._commands.put(Commands(submits=[Submit(attempt_id=attempt_id, token_ids=prompt, **common)]))

    def cancel(self, attempt_id):
        self._commands.put(Commands(cancels=[attempt_id]))

    def load(self):
        return self.stub.Inspect(InspectRequest())


class Router:
    """It hands every prompt off. `answers` has the tokens of each request that has ended, by attempt id."""

    def __init__(self, workers, reports):
        self.prefill, self.decode = ([w for w in workers if w.role == role] for role in ("prefill", "decode"))
        self.prompts, self.answers, self.open = [], {}, {}
        self._reports, self._held = reports, {}

    def connect(self):
        peers = PeersRequest(addresses={each.worker_id: each.destination.address for each in self.decode})
        deadline = time.monotonic() + TRANSFER_TIMEOUT_S
        while missing := [peer for each in self.prefill for peer in each.stub.SetPeers(peers).unconnected]:
            assert time.monotonic() < deadline, f"no connection to {missing}"

    def transports(self):
        return [channel.transport for each in self.prefill for channel in each.load().kv_channels]

    def submit(self, prefill, decode, prompt, max_tokens):
        attempt_id = len(self.prompts)
        self.prompts.append(prompt)
        self.open[attempt_id] = prefill, decode, [None] * max_tokens
        decode.submit(attempt_id, prompt, max_tokens, awaits_kv=True)

    def cancel(self, attempt_id):
        for worker in self.open.pop(attempt_id)[:2]:
            worker.cancel(attempt_id)

    def handle_report(self):
        try:
            worker, report = self._reports.get(timeout=TRANSFER_TIMEOUT_S)
        except queue.Empty:
            raise AssertionError(f"no worker has reported for {TRANSFER_TIMEOUT_S:g} s") from None
        for failure in report.failures:
            assert failure.attempt_id not in self.open, f"{worker.worker_id}: {failure.reason}"
        if worker.role == "decode":
            self._held |= report.cached_tokens
        for attempt_id in report.admitted:
            if worker.role == "decode" and attempt_id in self.open:
                prefill, _, answer = self.open[attempt_id]
                destination = Destination(held_tokens=self._held.get(attempt_id, 0))
                destination.MergeFrom(worker.destination)
                prefill.submit(attempt_id, self.prompts[attempt_id], len(answer), destination=destination)
        for attempt_id, position, token in zip(
            report.attempt_ids, report.positions, report.token_ids, strict=True
        ):
            if attempt_id in self.open:
                answer = self.open[attempt_id][2]
                answer[position - len(self.prompts[attempt_id])] = token
                if None not in answer:
                    self.answers[attempt_id] = answer
                    self.cancel(attempt_id)

    def finish(self):
        while self.open:
            self.handle_report()

    def gap_to_best_logit(self, model, attempt_ids):
        """How far the worst token of these answers lies below the one that transformers would choose."""
        gap = 0.0
        for attempt_id in attempt_ids:
            answer = self.answers[attempt_id]
            logits = reference_logits(model, self.prompts[attempt_id] + answer[:-1])[-len(answer) :]
            gap = max(gap, (logits.amax(1) - logits[range(len(answer)), answer]).max().item())
        return gap


@contextmanager
def connected_workers(settings, roles, *, nccl):
    """Yields their `Router`. With `nccl`, ranks that share a GPU pose as separate hosts."""
    devices, reports = devices_for(sum(map(settings.tp_of, roles))), queue.SimpleQueue()
    unused, sharers = iter(devices), max(Counter(devices).values())
    with ExitStack() as running:
        workers = []
        for role in roles:
            placement = Placement("127.0.0.1", list(islice(unused, settings.tp_of(role))), sharers)
            workers.append(Worker(role, settings, placement, devices if nccl else []))
            running.callback(workers[-1].kill)
        for worker in workers:
            running.enter_context(worker.session(reports))
        for place, worker in enumerate(sorted(workers, key=lambda worker: worker.worker_id)):
            if worker.role == FLEXIBLE:
                worker.role = "decode" if place else "prefill"
        router = Router(workers, reports)
        router.connect()
        yield router
