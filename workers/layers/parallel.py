"""The communication between tensor-parallel ranks that a forward pass needs."""

import torch.nn.functional as F
from torch import Tensor

from workers.kernels.recording import recordable
from workers.process.groups import Group


def all_reduce(partial: Tensor, group: Group | None) -> Tensor:
    """Sums `partial` over the ranks, in place."""
    return partial if group is None else _all_reduce(partial, group)


@recordable
def _all_reduce(partial: Tensor, group: Group) -> Tensor:
    if len(partial):  # Every rank has the same rows, so they all skip together.
        group.allreduce([partial]).wait()  # With NCCL the stream waits, not the host.
    return partial


def all_gather_columns(own: Tensor, columns: int, group: Group | None) -> Tensor:
    """`[rows, own columns] -> [rows, columns]`, in rank order. Only the last rank may have fewer."""
    if group is None:
        return own
    rows, width = len(own), -(-columns // group.size())
    if own.shape[1] < width:
        own = F.pad(own, (0, width - own.shape[1]))
    gathered = own.new_empty(group.size() * rows, width)
    group._allgather_base(gathered, own).wait()
    return gathered.view(-1, rows, width).transpose(0, 1).flatten(1)[:, :columns]
