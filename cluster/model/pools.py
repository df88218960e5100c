"""How a rank's KV memory is divided between the full pool and the sparse pools.

The full pool has a page for every token. Sliding windows and recurrent states take a bounded number of pages
for each sequence, from sparse pools. Their sizes follow from the full pool's, so one number settles all.
"""

from bisect import bisect_right
from dataclasses import dataclass

from cluster.model.cache_spec import CacheSpec, Retention

LEAST_SEQUENCES = 4
# The sparse pools are worth filling up to this many batches, since idle pages there are the prefix cache.
MOST_BATCHES = 4
SHORT_CONVERSATION = 1024  # Beyond one batch, the full pool must have this many tokens for each sequence.
SPARE_STATES = 2  # Without these a full pool could save no state in the middle of a prompt.
MOST_PAGES = 1 << 26  # A slot's number must fit 31 bits.


def step_pages(retention: Retention, page_size: int, max_batch_size: int, max_step_tokens: int) -> int:
    """The pages of a sparse pool that prompts hold only during a step."""
    if retention.recurrent:
        return SPARE_STATES
    return -(-max_step_tokens // page_size) + min(max_batch_size, max_step_tokens // 2)


@dataclass(frozen=True, slots=True)
class PoolPlan:
    cache: CacheSpec
    page_size: int
    max_batch_size: int
    max_step_tokens: int

    def sparse_capacities(self, pages: int) -> list[int]:
        """The pages that sequences may keep in each sparse pool, beside a full pool of `pages`.

        The sparse pools take as much memory as the full one, unless they need less. Bytes are the whole
        model's, so that unequal ranks agree.
        """
        cache, size = self.cache, self.page_size
        kept = {retention: retention.kept_pages(size) for retention in cache.retentions}
        sequence = sum(count * cache.page_bytes(r, size, whole_model=True) for r, count in kept.items())
        sequences = MOST_BATCHES * self.max_batch_size
        if sequence and (full := cache.page_bytes(None, size, whole_model=True)):
            sequences = min(sequences, max(self.max_batch_size, pages * size // SHORT_CONVERSATION))
            sequences = min(sequences, max(LEAST_SEQUENCES, pages * full // sequence))
        return [min(sequences * count, pages) for count in kept.values()]

    def sparse_pages(self, pages: int) -> list[int]:
        """The size of each sparse pool. Page 0 stands for no page."""
        return [
            1 + capacity + step_pages(retention, self.page_size, self.max_batch_size, self.max_step_tokens)
            for retention, capacity in zip(self.cache.retentions, self.sparse_capacities(pages), strict=True)
        ]

    def bytes_of(self, pages: int) -> int:
        """What all pools take on this rank."""
        sizes = {None: pages} | dict(zip(self.cache.retentions, self.sparse_pages(pages), strict=True))
        return sum(count * self.cache.page_bytes(kind, self.page_size) for kind, count in sizes.items())

    def pages_within(self, room: int, max_model_len: int) -> int:
        """The largest full pool that fits `room` bytes together with its sparse pools."""
        most = MOST_PAGES
        if not self.cache.page_bytes(None, self.page_size):  # Its pages cost nothing, so room is no bound.
            most = min(most, MOST_BATCHES * self.max_batch_size * -(-max_model_len // self.page_size))
        return bisect_right(range(1, most + 1), room, key=self.bytes_of)

    def sequences(self, pages: int) -> int | None:
        """How many sequences longer than every window fit the sparse pools, or None if there are none."""
        capacities = zip(self.cache.retentions, self.sparse_capacities(pages), strict=True)
        return min((max(1, size // r.kept_pages(self.page_size)) for r, size in capacities), default=None)
