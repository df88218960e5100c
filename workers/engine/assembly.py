"""Putting one rank together from settings: model, KV transfer and, on rank 0, the engine and its server."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from cluster import rpc
from cluster.config.settings import PAGE_SIZE, Settings
from cluster.errors import SetupError
from cluster.model.checkpoint import weights_fingerprint
from cluster.model.generation import read_eos_ids
from cluster.model.memory import limits_of
from cluster.model.sharding import shard_of
from cluster.model.spec import ModelSpec
from cluster.model.transfer_budget import directions
from protos import worker_pb2_grpc
from protos.control_pb2 import Compatibility, Profile
from protos.rank_pb2 import RankLaunch
from workers.engine.executor import RankExecutor
from workers.engine.loop import Engine, Inbox
from workers.engine.service import WorkerService
from workers.engine.sizes import build_proposer, build_scheduler, capacity_profile, scheduler_limits
from workers.engine.tiers import RankTiers, disk_weights
from workers.kernels.select import resolve_dtype
from workers.kv_cache.staging import StagingBuffer
from workers.kv_transfer.endpoint import Endpoint, gpu_id
from workers.kv_transfer.order import LaunchOrder, follow
from workers.kv_transfer.peers import NcclPolicy
from workers.kv_transfer.sides import TransferSides
from workers.models.loader import size_shard, spec_for
from workers.process.groups import Group, host_store, join_group, join_store
from workers.runner.idle_cores import idle_cores
from workers.runner.model_runner import ModelRunner
from workers.runner.options import RunnerOptions
from workers.runner.pooling_runner import PoolingRunner
from workers.sampling.processors import LogitsProcessorFactory

# Ranks meet again after loading, and one may read its weights much more slowly than another.
TP_TIMEOUT_S = 3600.0
# One for each router's session and each prefill worker's connection. Threads are made only when needed.
SERVER_THREADS = 1024


class AssembledRank:
    def __init__(self, launch: RankLaunch) -> None:
        self._launch, self._settings = launch, Settings.from_json(launch.settings_json)
        settings, device = self._settings, torch.device(launch.device)
        if settings.kv_transfer == "nccl" and device.type != "cuda":
            raise SetupError("--kv-transfer nccl needs GPUs, but this worker is on a CPU; use auto or host")
        self._order_sockets = [Connection(fd) for fd in launch.order_fds]
        transfer_sockets = [Connection(fd) for fd in launch.transfer_fds]

        spec = spec_for(settings, on_gpu=device.type == "cuda")
        options, tp = _runner_options(launch, settings, spec), settings.tp_of(launch.role)
        # The staging buffers come first, so that the KV pool gets only the memory that is really left.
        dtype = resolve_dtype(settings.dtype, device, quantized=spec.quantization is not None)
        size = size_shard(spec, shard_of(spec, launch.rank, tp), dtype)
        stage = partial(StagingBuffer, size.cache, options.staging_tokens, device)
        endpoints = [
            Endpoint(launch.worker_id, sends, launch.rank, tp, launch.host, spec, stage())
            for sends in directions(settings, launch.role)
        ]
        tier_staging = StagingBuffer(
            size.cache, size.cache.tier_staging_tokens(options.tier_tokens, PAGE_SIZE), device
        )
        group = _tensor_group(launch, tp, self._order_sockets) if tp > 1 else None
        weights = [] if launch.rank else disk_weights(settings)  # Only rank 0 uses the disk.
        self._runner = runner = (PoolingRunner if spec.pooling else ModelRunner)(options, group)
        self._tiers = (
            RankTiers(settings, runner, tier_staging, self._order_sockets, weights)
            if settings.has_tiers
            else None
        )
        copier = self._tiers.copier if self._tiers else None
        compiled = runner.kernels.name.startswith("cpu-")
        self._cores = (
            idle_cores(launch.shared_cores, launch.rank, tp, compiled=compiled)
            if launch.shared_cores
            else None
        )

        self._limits = scheduler_limits(
            settings,
            launch.role,
            options.limits,
            size.cache,
            on_gpu=runner.on_gpu,
            page_count=runner.page_count,
        )

        self._proposer = build_proposer(settings, self._limits)

        own_gpu = "" if settings.kv_transfer == "host" else gpu_id(runner.device)
        self.address = ""
        if launch.rank:
            self._order_sockets[0].send_bytes(own_gpu.encode())
            self._executor = RankExecutor(
                runner, follow(endpoints, runner.cache, transfer_sockets[0], copier), cores=self._cores
            )
        else:
            gpu_ids = [own_gpu, *(socket.recv_bytes().decode() for socket in self._order_sockets)]
            nccl = NcclPolicy(gpu_ids, options.channel_count, required=settings.kv_transfer == "nccl")
            self._lead(LaunchOrder(endpoints, runner.cache, transfer_sockets, copier), nccl)

    def run(self) -> None:
        """Ends only by raising, as it does when another rank has gone."""
        if self._launch.rank:
            self._executor.follow(self._order_sockets[0].recv_bytes)
        else:
            self._engine.run()

    def profile(self) -> Profile:
        runner = self._runner
        profile = Profile(
            compatibility=Compatibility(
                protocol_version=rpc.PROTOCOL_VERSION,
                dtype=str(runner.dtype).removeprefix("torch."),
                kv_cache=runner.cache.spec.describe(),
                model_config=runner.spec.digest,
                weights=weights_fingerprint(runner.options.folder),
                quantization=runner.spec.quantization_name,
            ),
            device=str(runner.device),
            kernels=runner.kernels.name,
            speculation=self._describe_speculation(),
        )
        profile.MergeFrom(capacity_profile(self._limits))
        if self._tiers:
            profile.MergeFrom(self._tiers.profile())
        return profile

    def _describe_speculation(self) -> str:
        if draft := self._runner.spec.draft:
            return "by an EAGLE-3 head" if draft.eagle3 else "by a draft model"
        if self._proposer:
            return "off" if self._launch.role == "prefill" else "by n-grams"
        return "off" if self._settings.speculation == "off" else "off, since the model has a recurrent state"

    def _lead(self, order: LaunchOrder, nccl: NcclPolicy) -> None:
        inbox, host = Inbox(), self._launch.host
        sides = TransferSides(order, nccl, inbox.put)
        self._executor = RankExecutor(self._runner, order.own_part, sides, self._order_sockets, self._cores)
        self._engine = self._build_engine(inbox, order)
        self._server = rpc.server(SERVER_THREADS)
        worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(self._engine, sides), self._server)
        if sides.receiver:
            worker_pb2_grpc.add_KvTransferServicer_to_server(sides.receiver, self._server)
        self.address = rpc.address(host, self._server.add_insecure_port(rpc.address(host, 0)))
        self._server.start()

    def _build_engine(self, inbox: Inbox, order: LaunchOrder) -> Engine:
        folder, spec = self._runner.options.folder, self._runner.spec
        scheduler = build_scheduler(self._settings, self._limits, self._proposer)
        if self._tiers:
            scheduler.tiers = self._tiers.lead(order, inbox.put, scheduler.pool, scheduler.counters)
        eos_ids = read_eos_ids(folder, spec.eos_token_id)
        processors = LogitsProcessorFactory(
            Path(self._settings.tokenizer or folder), spec.vocab_size, eos_ids
        )
        return Engine(scheduler, self._executor, inbox, spec.vocab_size, processors.build)


def _runner_options(launch: RankLaunch, settings: Settings, spec: ModelSpec) -> RunnerOptions:
    folder, device = Path(settings.model), torch.device(launch.device)
    limits = limits_of(settings, launch.role, spec, gpu=device.type == "cuda")
    return RunnerOptions(
        folder=folder,
        device=device,
        dtype=settings.dtype,
        quantization=settings.quantization,
        kv_cache_dtype=settings.kv_cache_dtype,
        model_impl=settings.model_impl,
        task=settings.task,
        speculates=settings.speculation != "off" and launch.role != "prefill",
        draft=Path(settings.draft) if settings.draft else None,
        gpu_memory_utilization=settings.gpu_memory_utilization,
        page_size=PAGE_SIZE,
        kv_tokens=settings.kv_tokens,
        sharers=launch.sharers,
        host_tier_bytes=settings.host_tier_bytes,
        graphs=False if launch.role == "prefill" else None,
        **asdict(limits),
    )


def _tensor_group(launch: RankLaunch, tp: int, sockets: Sequence[Connection]) -> Group:
    """A worker's ranks share a machine, so they meet on loopback."""
    if launch.rank:
        store = join_store("127.0.0.1", int(sockets[0].recv_bytes()), TP_TIMEOUT_S)
    else:
        store = host_store("127.0.0.1", TP_TIMEOUT_S)
        for socket in sockets:
            socket.send_bytes(str(store.port).encode())
    return join_group(store, launch.rank, tp, torch.device(launch.device), "127.0.0.1", TP_TIMEOUT_S)
