"""Which parts of a worker's staging buffer are in use. Rank 0 decides for every rank."""

from protos.rank_pb2 import Send
from protos.worker_pb2 import KvChunk


def header_of(send: Send) -> KvChunk:
    """What the decode worker is told of a chunk."""
    return KvChunk(
        attempt_id=send.attempt_id,
        start=send.start,
        token_count=len(send.slots),
        next_token=send.next_token if send.HasField("next_token") else None,
        group=send.group,
    )


class StagingSpace:
    """Counts in tokens. Chunks leave in any order, so a stalled transfer holds no space but its own."""

    def __init__(self, tokens: int) -> None:
        self.capacity = self.free = tokens
        self._chunks: dict[int, int] = {}  # the length at each offset

    def largest_gap(self) -> int:
        return max(length for _, length in self._gaps())

    def allocate(self, tokens: int) -> int | None:
        """Returns the offset of the first gap that is long enough, or None if there is none."""
        for offset, length in self._gaps():
            if length >= tokens:
                self._chunks[offset] = tokens
                self.free -= tokens
                return offset
        return None

    def release(self, offset: int) -> None:
        self.free += self._chunks.pop(offset)

    def _gaps(self) -> list[tuple[int, int]]:
        gaps, start = [], 0
        for offset, length in [*sorted(self._chunks.items()), (self.capacity, 0)]:
            gaps.append((start, offset - start))
            start = offset + length
        return gaps
