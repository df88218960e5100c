"""The pool of KV pages."""

from workers.scheduling.sequence import Sequence


class PagePool:
    """A page is free or in exactly one sequence's `pages`.

    A page may be handed out again the moment it is released, because everything that touches pages (steps,
    copies out, copies in) runs in the order it was planned, and transfers touch only their own buffers.
    """

    def __init__(self, total: int, page_size: int) -> None:
        self.total = total
        self.page_size = page_size
        # A stack: reusing the latest page keeps the part of the pool that was ever touched small.
        self._free = list(range(total - 1, -1, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def held(self) -> int:
        return self.total - self.free

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Gives `sequence` room for `tokens` in all, or nothing."""
        missing = self.pages_for(tokens) - len(sequence.pages)
        if missing > self.free:
            return False
        sequence.pages += [self._free.pop() for _ in range(missing)]
        return True

    def release(self, sequence: Sequence) -> None:
        """Idempotent."""
        self._free += reversed(sequence.pages)
        sequence.pages = []

    def slots(self, sequence: Sequence, start: int, stop: int) -> list[int]:
        size, pages = self.page_size, sequence.pages
        return [pages[position // size] * size + position % size for position in range(start, stop)]
