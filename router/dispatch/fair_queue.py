"""Sharing the queue between API keys: who gets a place in it, and whose request goes to a worker next.

Workers start requests in their own order, and know nothing of keys. So when order matters, the router keeps
most waiting requests here, and gives workers only enough to fill their next steps. When it does not, as with
one key and no priorities, every request passes straight through. Nothing here does I/O or reads a clock.
"""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from itertools import count

from cluster.config.settings import Settings, queue_places
from cluster.requests import MAX_COUNTED_OUTPUT_TOKENS
from protos.routers_pb2 import PendingRequests
from router.dispatch.fleet import Fleet
from router.dispatch.placement import Placer
from router.dispatch.request import RoutedRequest

# With one key, requests stay in order for this long after the last one that had a priority.
ORDERED_FOR_S = 60.0
# Workers are given prompts for this many steps, so that none idles while the router hears of the last step.
STEPS_AHEAD = 2
# Keys below their shares may fill the queue to this many times its limit, while the others' requests drain.
MAX_OVERSHOOT = 2

_Place = tuple[int, int, RoutedRequest]  # priority, then order of arrival


class _Turns:
    """The requests of one priority class. The next turn goes to the key that has been served least."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[_Place]] = {}  # By key, in order. No list is empty.
        self.waiting_tokens = 0
        self.released: dict[RoutedRequest, None] = {}  # With the workers but not started, oldest first.
        self.released_tokens = 0
        self._served = Counter[str]()  # in tokens
        self._level = 0  # what the key of the latest turn had been served before it

    def add(self, place: _Place) -> None:
        request = place[-1]
        if (key := request.caller.key) not in self.waiting:
            self._served[key] = max(self._served[key], self._level)  # A key saves up nothing while it idles.
        insort(self.waiting.setdefault(key, []), place)
        self.waiting_tokens += len(request.spec.prompt_ids)

    def release_next(self) -> RoutedRequest:
        key = min(self.waiting, key=self._served.__getitem__)
        self.remove(place := self.waiting[key][0])
        request = place[-1]
        prompt_tokens = len(request.spec.prompt_ids)
        self._level = self._served[key]
        self._served[key] += prompt_tokens + min(request.spec.max_tokens, MAX_COUNTED_OUTPUT_TOKENS)
        self.released[request] = None
        self.released_tokens += prompt_tokens
        return request

    def remove(self, place: _Place) -> None:
        request = place[-1]
        key, prompt_tokens = request.caller.key, len(request.spec.prompt_ids)
        if request in self.released:
            del self.released[request]
            self.released_tokens -= prompt_tokens
            return
        places = self.waiting.get(key, [])
        if (at := bisect_left(places, place)) < len(places) and places[at] is place:
            del places[at]
            self.waiting_tokens -= prompt_tokens
            if not places:
                del self.waiting[key]


class FairQueue:
    """Every request that has not started, from `join` until `leave`."""

    def __init__(self, fleet: Fleet, placer: Placer, settings: Settings) -> None:
        self._fleet = fleet
        self._placer = placer
        self._max_queue = settings.max_queue
        self._routers = settings.routers
        self._shared = len(settings.key_names) > 1
        self._ordered_until = math.inf if self._shared else -math.inf
        self._places: dict[RoutedRequest, _Place] = {}  # Oldest first.
        self._places_by_key = Counter[str]()
        self._arrivals = count()
        self._classes = (_Turns(), _Turns())  # by a request's `background` flag

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[RoutedRequest]:
        return iter(self._places)

    def has_room(self, key: str, background: bool, elsewhere: int) -> bool:
        """A full queue still takes a key that has less than an equal share of it.

        The keys that filled it are refused until it is back under its limit, so no accepted request has to
        be dropped to make room. `elsewhere` counts the other routers' requests.
        """
        limit = queue_places(self._max_queue, background)
        if len(self) + elsewhere < limit:
            return True
        if not self._shared or len(self) >= MAX_OVERSHOOT * limit:
            return False
        # The queue may be full of another router's requests, so there are always two keys to share it.
        keys = max(2, len(self._places_by_key) + (key not in self._places_by_key))
        return self._places_by_key[key] < limit / (keys * self._routers)

    def join(self, request: RoutedRequest) -> None:
        """Gives the request a place. It gets no turn until `line_up`."""
        self._places[request] = (request.spec.priority, next(self._arrivals), request)
        self._places_by_key[request.caller.key] += 1
        if request.spec.priority:
            self._ordered_until = max(self._ordered_until, request.accepted_at + ORDERED_FOR_S)

    def line_up(self, request: RoutedRequest) -> None:
        """Makes a request wait for its turn, even if it has had one."""
        turns, place = self._classes[request.spec.background], self._places[request]
        turns.remove(place)
        turns.add(place)

    def leave(self, request: RoutedRequest) -> None:
        """The request has started or ended. Idempotent."""
        if place := self._places.pop(request, None):
            self._classes[request.spec.background].remove(place)
            self._places_by_key[key := request.caller.key] -= 1
            if not self._places_by_key[key]:
                del self._places_by_key[key]

    def due(self, now: float) -> Iterator[RoutedRequest]:
        """Yields the requests whose turn has come. The caller must place each."""
        for turns in self._classes:
            while turns.waiting and self._workers_want(len(turns.released), turns.released_tokens, now):
                yield turns.release_next()

    def surplus(self, now: float) -> list[RoutedRequest]:
        """The requests that workers have far too early, which a newer one could not overtake there.

        They were released before order mattered, or while there were no workers, or more of them.
        """
        surplus: list[RoutedRequest] = []
        for turns in self._classes:
            requests, tokens = len(turns.released), turns.released_tokens
            for request in reversed(turns.released):
                requests, tokens = requests - 1, tokens - len(request.spec.prompt_ids)
                if self._workers_want(requests // 2, tokens // 2, now):
                    break
                surplus.append(request)
        return surplus

    def held_back(self) -> PendingRequests:
        """The requests that wait here for their turn, which no worker's load shows."""
        return PendingRequests(
            requests=sum(len(places) for turns in self._classes for places in turns.waiting.values()),
            prompt_tokens=sum(turns.waiting_tokens for turns in self._classes),
        )

    def _workers_want(self, requests: int, tokens: int, now: float) -> bool:
        """Whether workers that have this much unstarted work should get more."""
        # With no workers, requests must go on to become pending, which wakes a pool and has a time limit.
        if now >= self._ordered_until or self._placer.missing_roles():
            return True
        pool = self._placer.first_pool
        workers = {*pool, *self._fleet.ready["prefill"]}
        if requests < STEPS_AHEAD * len(workers):
            return True
        batch_slots = sum(worker.member.profile.max_batch_size for worker in pool)
        step_tokens = sum(worker.member.profile.max_step_tokens for worker in workers)
        return requests < batch_slots and tokens < STEPS_AHEAD * step_tokens
