"""What a router expects a worker's cache tiers to hold. A wrong prediction only costs time."""

from bisect import bisect_left
from collections import OrderedDict

# This bounds the router's memory for one worker's device, or for one tier, at about 10 MB.
MAX_REMEMBERED_PAGES = 65_536
# Loading a token's KV counts as this share of computing it, so that a nearer copy still attracts a request.
HOST_COST, DISK_COST = 1 / 32, 1 / 8


class TierMemory:
    """Of a large tier it remembers only every few pages, each of which stands for those before it."""

    def __init__(self, pages: int, cost: float) -> None:
        self.cost = cost
        self._stride = -(-pages // MAX_REMEMBERED_PAGES)
        self._most = pages // self._stride
        self._keys: OrderedDict[bytes, None] = OrderedDict()  # least recent first

    def add(self, page_keys: list[bytes]) -> None:
        for key in reversed(page_keys[self._stride - 1 :: self._stride]):
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._most:
            self._keys.popitem(last=False)

    def prefix_pages(self, page_keys: list[bytes]) -> int:
        places = range(self._stride - 1, len(page_keys), self._stride)
        return self._stride * bisect_left(places, True, key=lambda place: page_keys[place] not in self._keys)
