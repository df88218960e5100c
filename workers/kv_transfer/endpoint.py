"""What the parts of KV transfer know about their own rank."""

import os
from dataclasses import dataclass, field

import torch

from cluster.model.sharding import Route, kv_routes, shard_of
from cluster.model.spec import ModelSpec
from workers.kv_cache.staging import StagingBuffer

SENDING, RECEIVING = True, False  # the values of `Endpoint.sends`


@dataclass(frozen=True)
class Endpoint:
    worker_id: str
    sends: bool  # A prefill worker sends, a decode worker receives, and a flexible one has both endpoints.
    rank: int
    tp: int
    host: str
    spec: ModelSpec
    staging: StagingBuffer
    _routes: dict[int, list[Route]] = field(default_factory=dict, init=False)

    def routes(self, peer_tp: int) -> list[Route]:
        """One for each channel to a worker with `peer_tp` ranks. Both workers list them in the same order."""
        if peer_tp not in self._routes:
            shard_of(self.spec, 0, peer_tp)  # The number comes from another process, and this checks it.
            tps = (self.tp, peer_tp) if self.sends else (peer_tp, self.tp)
            self._routes[peer_tp] = kv_routes([g.layer.heads for g in self.staging.spec.groups], *tps)
        return self._routes[peer_tp]

    def ends(self, route: Route) -> tuple[int, int]:
        """The route's rank in this worker, and its rank in the other."""
        return (route.source, route.target) if self.sends else (route.target, route.source)

    def own_routes(self, peer_tp: int) -> list[Route]:
        return [route for route in self.routes(peer_tp) if self.ends(route)[0] == self.rank]


def gpu_id(device: torch.device) -> str:
    """Returns the pair by which NCCL tells GPUs apart, or the empty string for a CPU."""
    if device.type != "cuda":
        return ""
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"
