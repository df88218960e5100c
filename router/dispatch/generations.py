"""One dispatcher for each generation. Each sees only its own workers, so no retry or KV can cross."""

from collections.abc import Callable, Iterator

from protos.control_pb2 import Membership
from protos.routers_pb2 import PendingRequests
from router.dispatch.dispatcher import Dispatcher


class Dispatchers:
    """A cluster that has no rollouts has one generation, whose id is empty."""

    def __init__(self, new_dispatcher: Callable[[], Dispatcher]) -> None:
        self._new_dispatcher = new_dispatcher
        self._by_generation: dict[str, Dispatcher] = {}
        self._unstarted_elsewhere = 0

    def __iter__(self) -> Iterator[Dispatcher]:
        return iter(self._by_generation.values())

    def __getitem__(self, generation: str) -> Dispatcher:
        if generation not in self._by_generation:
            self._by_generation[generation] = self._new_dispatcher()
            self._by_generation[generation].unstarted_elsewhere = self._unstarted_elsewhere
        return self._by_generation[generation]

    def set_unstarted_elsewhere(self, unstarted: int) -> None:
        self._unstarted_elsewhere = unstarted
        for dispatcher in self:
            dispatcher.unstarted_elsewhere = unstarted

    def in_use(self) -> set[str]:
        return {generation for generation, each in self._by_generation.items() if each.has_requests}

    def update(self, membership: Membership) -> None:
        listed = membership.generations
        kept = {listed.serving.id, *(each.id for each in (listed.next, *listed.retiring) if each.id)}
        kept |= self.in_use()
        for generation in self._by_generation.keys() - kept:
            self._by_generation.pop(generation).close()
        for generation in kept:
            own = Membership()
            own.CopyFrom(membership)
            del own.members[:]
            own.members.extend(member for member in membership.members if member.generation == generation)
            self[generation].update(own)

    def pending_by_role(self) -> dict[str, PendingRequests]:
        sums: dict[str, PendingRequests] = {}
        for dispatcher in self:
            for role, pending in dispatcher.pending_by_role().items():
                total = sums.setdefault(role, PendingRequests())
                total.requests += pending.requests
                total.prompt_tokens += pending.prompt_tokens
        return sums
