"""Putting one rank together from settings: model, KV channels, gRPC server and, on rank 0, the engine."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from cluster import rpc
from cluster.config.settings import PAGE_SIZE, Settings
from cluster.model.generation import read_eos_ids
from cluster.model.hub import weights_fingerprint
from cluster.model.memory import limits_of
from cluster.model.sharding import shards_of
from protos import worker_pb2_grpc
from protos.control_pb2 import Compatibility, Profile
from protos.rank_pb2 import RankLaunch, TransferEvent
from workers.engine.executor import RankExecutor
from workers.engine.loop import Engine, Inbox
from workers.engine.service import WorkerService
from workers.engine.sizes import build_scheduler, capacity_profile, receiver_tokens, scheduler_limits
from workers.kv_transfer.channel import TransferEndpoint
from workers.kv_transfer.receiver import KvReceiver
from workers.kv_transfer.sender import KvSender
from workers.models.loader import read_supported_spec
from workers.process.groups import Group, host_store, join_group, join_store
from workers.runner.model_runner import ModelRunner
from workers.runner.options import RunnerOptions
from workers.sampling.processors import LogitsProcessorFactory

# Ranks meet again after loading, and one may read its weights much more slowly than another.
TP_TIMEOUT_S = 3600.0
# One for each router's session and each incoming KV channel. Threads are made only when needed.
SERVER_THREADS = 1024


class AssembledRank:
    """`peers` are rank 0's sockets to the other ranks, or another rank's one socket to rank 0."""

    def __init__(self, launch: RankLaunch, peers: Sequence[Connection]) -> None:
        settings = Settings.from_json(launch.settings_json)
        tp = settings.tp_of(launch.role)
        self._peers = peers
        self._peer_lock = threading.Lock()
        self._options = options = _runner_options(launch, settings)
        self._runner = runner = ModelRunner(options, _tensor_group(launch, tp, peers) if tp > 1 else None)

        self._limits = scheduler_limits(
            settings,
            launch.role,
            options.limits,
            on_gpu=runner.on_gpu,
            page_count=runner.page_count,
            head_token_bytes=runner.cache.spec.bytes_per_head_token,
            ranks=tp,
            stored_heads=sum(len(shard.kv_heads) for shard in shards_of(runner.spec, tp)),
        )

        inbox = Inbox()
        notify: Callable[[TransferEvent], None] = self._tell_leader if launch.rank else inbox.put
        endpoint = TransferEndpoint(
            worker_id=launch.worker_id,
            rank=launch.rank,
            host=launch.host,
            spec=runner.spec,
            cache=runner.cache.spec,
            device=runner.device,
            nccl_permits=threading.Semaphore(options.channel_count),
        )
        receiver = KvReceiver(endpoint, receiver_tokens(self._limits), notify)
        self._executor = RankExecutor(
            runner, receiver, KvSender(endpoint, tp, notify), () if launch.rank else peers
        )
        self._engine = None if launch.rank else self._build_engine(settings, inbox)

        self._server = rpc.server(SERVER_THREADS)
        if launch.role == "decode":
            worker_pb2_grpc.add_KvTransferServicer_to_server(receiver, self._server)
        if self._engine:
            worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(self._engine), self._server)
        self.address = rpc.address(launch.host, self._server.add_insecure_port(rpc.address(launch.host, 0)))
        self._server.start()

    def run(self) -> None:
        """Ends only by raising, as it does when another rank has gone."""
        if self._engine is None:
            self._executor.follow(self._peers[0].recv_bytes)
            return
        for peer in self._peers:
            threading.Thread(target=_relay_events, args=(peer, self._engine.inbox), daemon=True).start()
        self._engine.run()

    def profile(self) -> Profile:
        runner = self._runner
        profile = Profile(
            compatibility=Compatibility(
                protocol_version=rpc.PROTOCOL_VERSION,
                dtype=str(runner.dtype).removeprefix("torch."),
                kv_cache=runner.cache.spec.describe(),
                model_config=runner.spec.digest,
                weights=weights_fingerprint(self._options.folder),
            ),
            device=str(runner.device),
            kernels=runner.kernels.name,
        )
        profile.MergeFrom(capacity_profile(self._limits))
        return profile

    def _build_engine(self, settings: Settings, inbox: Inbox) -> Engine:
        folder, spec = self._options.folder, self._runner.spec
        scheduler = build_scheduler(settings, self._limits)
        head_token_bytes = self._runner.cache.spec.bytes_per_head_token
        eos_ids = read_eos_ids(folder, spec.config.eos_token_id)
        processors = LogitsProcessorFactory(folder, spec.vocab_size, eos_ids)
        return Engine(scheduler, self._executor, inbox, spec.vocab_size, head_token_bytes, processors.build)

    def _tell_leader(self, event: TransferEvent) -> None:
        with self._peer_lock:
            self._peers[0].send_bytes(event.SerializeToString())


def _relay_events(follower: Connection, inbox: Inbox) -> None:
    try:
        while True:
            inbox.put(TransferEvent.FromString(follower.recv_bytes()))
    except (EOFError, OSError):
        return  # The supervisor ends the whole worker when any rank ends.


def _runner_options(launch: RankLaunch, settings: Settings) -> RunnerOptions:
    folder, device = Path(settings.model), torch.device(launch.device)
    limits = limits_of(settings, launch.role, read_supported_spec(folder), gpu=device.type == "cuda")
    return RunnerOptions(
        folder=folder,
        device=device,
        dtype=settings.dtype,
        quantization=settings.quantization,
        kv_cache_dtype=settings.kv_cache_dtype,
        gpu_memory_utilization=settings.gpu_memory_utilization,
        page_size=PAGE_SIZE,
        kv_tokens=settings.kv_tokens,
        sharers=launch.sharers,
        graphs=False if launch.role == "prefill" else None,
        **asdict(limits),
    )


def _tensor_group(launch: RankLaunch, tp: int, peers: Sequence[Connection]) -> Group:
    """A worker's ranks share a machine, so they meet on loopback."""
    if launch.rank:
        store = join_store("127.0.0.1", int(peers[0].recv_bytes()), TP_TIMEOUT_S)
    else:
        store = host_store("127.0.0.1", TP_TIMEOUT_S)
        for peer in peers:
            peer.send_bytes(str(store.port).encode())
    return join_group(store, launch.rank, tp, torch.device(launch.device), "127.0.0.1", TP_TIMEOUT_S)
