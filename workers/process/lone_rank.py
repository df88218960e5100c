"""A tensor-parallel group with no peers, to time or size one rank of a large model on one device."""

from datetime import timedelta

from torch import Tensor


class _Done:
    def wait(self, timeout: timedelta = timedelta(0), /) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class LoneRank:
    """A `Group` that does one rank's arithmetic and none of its communication, so its tokens mean nothing."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def allreduce(self, tensors: list[Tensor], /) -> _Done:
        return _Done()

    def broadcast(self, tensor: Tensor, root: int, /) -> _Done:
        return _Done()

    def _allgather_base(self, output: Tensor, tensor: Tensor, /) -> _Done:
        output.view(self._size, -1).copy_(tensor.view(1, -1))
        return _Done()

    def send(self, tensors: list[Tensor], peer: int, tag: int, /) -> _Done:
        raise RuntimeError("a lone rank has no peer to send to")

    def recv(self, tensors: list[Tensor], peer: int, tag: int, /) -> _Done:
        raise RuntimeError("a lone rank has no peer to receive from")

    def abort(self) -> None:
        """There is nothing in flight."""
