"""Whole workers in one process, with the test as their router.

The engine, the scheduler, the executor, KV transfer, gRPC and gloo are real. The model is the checksum of
`tests.support.fake_model`, and `FifoGpus` stands in for NCCL.
"""

import itertools
import os
import queue
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Pipe

import numpy as np
import torch

from cluster import rpc
from cluster.config.settings import Settings
from cluster.model.cache_spec import CacheSpec, LayerCache
from cluster.model.sharding import shard_of
from cluster.model.spec import spec_from_config
from cluster.model.transfer_budget import directions
from protos import worker_pb2_grpc
from protos.rank_pb2 import TransferEvent
from protos.worker_pb2 import Commands, Destination, Submit
from tests.support.checkpoints import TINY_CONFIG
from tests.support.fake_model import VOCAB, answer, next_token
from tests.workers.kv_transfer.fifo import FifoGpus
from workers.engine.executor import RankExecutor
from workers.engine.loop import Engine, Inbox, SessionMessage
from workers.engine.reports import RouterSession
from workers.kernels.reference import ReferenceKernels
from workers.kv_cache.staging import StagingBuffer
from workers.kv_cache.tensors import KvCache
from workers.kv_transfer.channel import NcclChannel
from workers.kv_transfer.endpoint import Endpoint
from workers.kv_transfer.order import LaunchOrder, follow
from workers.kv_transfer.peers import NcclPolicy
from workers.kv_transfer.sides import TransferSides
from workers.runner.batch import StepOutput
from workers.scheduling.limits import SchedulerLimits
from workers.scheduling.scheduler import Scheduler

HOST, CPU = "127.0.0.1", torch.device("cpu")
WAIT_S = 30
STEP_TOKENS = 16
LIMITS = SchedulerLimits(
    page_count=128,
    page_size=4,
    max_model_len=4096,
    max_batch_size=8,
    max_step_tokens=STEP_TOKENS,
    staging_tokens=2 * STEP_TOKENS,
)
ALL_REDUCES = 2


class Deadlock(Exception):
    pass


@dataclass
class Step:
    all_reduce: object
    tokens: list

    def result(self):
        self.all_reduce.wait()
        return StepOutput([[token] for token in self.tokens])


class ChecksumRunner:
    """A token's KV in head h is its id plus h times the vocabulary, so every rank can check its own heads."""

    overlaps = True

    def __init__(self, cache_spec, group):
        self.cache = KvCache(cache_spec, LIMITS.page_count, LIMITS.page_size, ReferenceKernels(), CPU)
        self.sampled = []  # by step
        self._pages = (
            self.cache.tensors[0].fill_(-1).numpy().transpose(2, 4, 3, 0, 1, 5)
        )  # page, slot, head, ...
        self._marks = VOCAB * np.array(cache_spec.layers[0].own_heads)[:, None, None, None]
        self._group = group

    def launch(self, batch, draws):
        tokens = [token if token >= 0 else self.sampled[-1][-1 - token] for token in batch.token_ids]
        for slot, token in zip(batch.slots, tokens, strict=True):
            self._pages[divmod(slot, LIMITS.page_size)] = token + self._marks
        self.sampled.append([self._sample(batch, row) for row in batch.sample_rows])
        return Step([self._group.allreduce([]) for _ in range(ALL_REDUCES)][-1], self.sampled[-1])

    def _sample(self, batch, row):
        sequence = batch.query_starts.searchsorted(row, side="right") - 1
        kv = np.concatenate(self._pages[batch.page_table[sequence]])[: batch.positions[row] + 1] - self._marks
        context = kv.reshape(len(kv), -1)
        assert (context == context[:, :1]).all() and context.min() >= 0 and context.max() < VOCAB, "wrong KV"
        return next_token(context[:, 0])


class Worker:
    """`gpu` names its ranks' GPUs. The empty string keeps the worker from using NCCL."""

    def __init__(self, rig, worker_id, tp, *, gpu=None, channels=8, nccl_only=False):
        self.id, self.stopped, pool = worker_id, False, worker_id.partition("-")[0]
        self.session, self.errors = RouterSession(rig.reports), []
        self.unpaused = threading.Event()
        self.unpaused.set()
        self.runners, endpoints = [], []
        for rank in range(tp):
            heads = shard_of(rig.spec, rank, tp).kv_heads
            spec = CacheSpec((LayerCache("kv", rig.spec.kv_heads, heads, 2, "float32"),) * 2)
            self.runners.append(ChecksumRunner(spec, rig.gpus.group(worker_id, tp, (worker_id, rank), rank)))
            stagings = {
                sends: StagingBuffer(spec, LIMITS.staging_tokens, CPU)
                for sends in directions(Settings(), pool)
            }
            endpoints.append(
                [
                    Endpoint(worker_id, sends, rank, tp, HOST, rig.spec, staging)
                    for sends, staging in stagings.items()
                ]
            )
        orders, transfers = ([Pipe() for _ in range(1, tp)] for _ in range(2))
        self._sockets = [pair[0] for pair in orders], [pair[0] for pair in transfers]
        for endpoint, runner, order, transfer in zip(
            endpoints[1:], self.runners[1:], orders, transfers, strict=True
        ):
            self._start(
                RankExecutor(runner, follow(endpoint, runner.cache, transfer[1])).follow, order[1].recv_bytes
            )

        inbox, self.order = Inbox(), LaunchOrder(endpoints[0], self.runners[0].cache, self._sockets[1])
        gpu = worker_id if gpu is None else gpu
        policy = NcclPolicy([gpu and f"{gpu}/{rank}" for rank in range(tp)], channels, nccl_only)
        self.sides = TransferSides(self.order, policy, inbox.put)
        self.peers = self.sides.sides[-1]
        executor = RankExecutor(self.runners[0], self.order.own_part, self.sides, self._sockets[0])
        self.engine = Engine(Scheduler(LIMITS), executor, inbox, VOCAB, None)
        self._start(self._run_engine)
        if self.sides.receiver:
            self.serve()

    def serve(self):
        self.server = rpc.server(16)
        worker_pb2_grpc.add_KvTransferServicer_to_server(self.peers, self.server)
        self.address = rpc.address(HOST, self.server.add_insecure_port(rpc.address(HOST, 0)))
        self.server.start()

    def command(self, **commands):
        self.engine.inbox.put(SessionMessage(self.session, Commands(**commands)))

    def transports(self):
        return {channel.peer: channel.transport for channel in self.sides.channels()}

    def is_clean(self):
        load = self.engine.load()
        with self.order.lock:
            staged = self.sides.receiver and self.peers._space.free < LIMITS.staging_tokens
            held = load.waiting or load.running or load.kv_pages_held or load.open_transfers
            return not (staged or held or self.order._awaited)

    def stop(self):
        """Its streams end with no last word, as those of a killed process do."""
        if self.stopped:
            return
        self.stopped = True
        self.engine.inbox.put(TransferEvent())
        with self.order.lock:
            for connection in (each for side in self.sides.sides for each in side._connections):
                connection.outbox.put(None)
        if self.sides.receiver:
            self.server.stop(None).wait()
        for side in self.sides.sides:
            side.close()

    def close_sockets(self):
        for end in itertools.chain(*self._sockets):
            with socket.socket(fileno=os.dup(end.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake the threads that read.

    def _run_engine(self):
        while self.unpaused.wait() and not self.stopped:
            if not self.engine.step():
                self.engine._wait_for_message()

    def _start(self, job, *arguments):
        def run():
            try:
                job(*arguments)
            except Exception as error:
                if not self.stopped:
                    self.errors.append(error)

        threading.Thread(target=run, daemon=True).start()


@dataclass(eq=False)
class Request:
    prefill: Worker
    decode: Worker
    prompt: list
    max_tokens: int
    attempt_id: int
    tokens: dict = field(default_factory=dict)  # by position
    reserved: bool = False
    failure: str = ""

    @property
    def answered(self):
        return len(self.tokens) == self.max_tokens

    @property
    def ended(self):
        return self.answered or bool(self.failure)


class Rig:
    """`defaults` are the options of every `Worker`."""

    def __init__(self, monkeypatch, seed=0, kv_heads=2, **defaults):
        self._defaults = defaults
        self.gpus = gpus = FifoGpus(seed)
        self.spec = spec_from_config(TINY_CONFIG | {"model_type": "llama", "num_key_value_heads": kv_heads})
        self.workers, self.requests, self.reports = [], [], queue.SimpleQueue()

        def join(channel, store_address, *_):
            end, route = channel._endpoint, channel._route
            name = store_address, route.source, route.target
            channel._group = gpus.group(name, 2, (end.worker_id, end.rank), side=int(not end.sends))

        monkeypatch.setattr(NcclChannel, "_join", join)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.stop()
        self.gpus.stop()
        for worker in self.workers:
            worker.close_sockets()

    def add(self, role, tp=1, **options):
        self.workers.append(Worker(self, f"{role}-{len(self.workers)}", tp, **self._defaults | options))
        return self.workers[-1]

    def alive(self, role=""):
        return [worker for worker in self.workers if worker.id.startswith(role) and not worker.stopped]

    def introduce(self, prefill):
        """Does what a prefill worker's supervisor does once a second."""
        peers = [each for each in self.alive() if each.sides.receiver and each is not prefill]
        return prefill.sides.set_peers({peer.id: peer.address for peer in peers})

    def connect(self):
        self.run_until(
            lambda: not any(self.introduce(each).unconnected for each in self.alive() if each.sides.sender)
        )

    def kill(self, worker):
        self.gpus.kill(worker.id)
        self.gpus.dawdle()
        worker.stop()
        for request in self.requests:
            if worker in (request.prefill, request.decode):
                self.cancel(request, "its worker died")

    def open(self, prefill, decode, prompt_tokens=40, max_tokens=4):
        attempt_id = len(self.requests)
        prompt = np.random.default_rng(attempt_id).integers(VOCAB, size=prompt_tokens).tolist()
        self.requests.append(Request(prefill, decode, prompt, max_tokens, attempt_id))
        self._submit(self.requests[-1], decode, awaits_kv=True)
        return self.requests[-1]

    def serve(self, prefill, decode, **sizes):
        """Returns the request's failure, or the empty string."""
        request = self.open(prefill, decode, **sizes)
        self.run_until(lambda: request.ended)
        return request.failure

    def cancel(self, request, cause="it was cancelled"):
        if not request.ended:
            request.failure = cause
            for worker in (request.prefill, request.decode):
                worker.command(cancels=[request.attempt_id])

    def pump(self, seconds=0.005):
        """Handles one report, if one comes in time."""
        if self.gpus.deadlock:
            raise Deadlock(self.gpus.deadlock)
        for worker in self.workers:
            if worker.errors:
                raise worker.errors[0]
        with suppress(queue.Empty):
            self._handle(self.reports.get(timeout=seconds))

    def run_until(self, condition):
        deadline = time.monotonic() + WAIT_S
        while not condition():
            assert time.monotonic() < deadline, f"stalled, with {self.gpus.queued()} queued"
            self.pump()

    def settle(self):
        """Runs until every request has ended and nothing is held."""
        self.run_until(lambda: all(request.ended for request in self.requests))
        self.run_until(lambda: all(worker.is_clean() for worker in self.alive()) and not self.gpus.queued())
        self.pump(0)

    def _submit(self, request, worker, **hand_off):
        common = {"token_ids": request.prompt, "max_tokens": request.max_tokens}
        worker.command(submits=[Submit(attempt_id=request.attempt_id, **common, **hand_off)])

    def _handle(self, report):
        for request in map(self.requests.__getitem__, report.admitted):
            if not request.ended and not request.reserved:
                request.reserved = True
                destination = Destination(worker_id=request.decode.id, address=request.decode.address)
                self._submit(request, request.prefill, destination=destination)
        for attempt_id, position, token in zip(
            report.attempt_ids, report.positions, report.token_ids, strict=True
        ):
            request = self.requests[attempt_id]
            request.tokens[position] = token
            assert token == answer(request.prompt, position - len(request.prompt) + 1)[-1]
        for failure in report.failures:
            self.cancel(self.requests[failure.attempt_id], failure.reason)
