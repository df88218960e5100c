"""Which flexible workers prefill, and which decode. It does no I/O and takes the time as an argument.

In the order of their ids, a generation's first workers prefill and the rest decode, so a switch only moves
that border. The members' own roles are all the state that a restarted control plane needs.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from cluster.autoscaling.policy import SCALE_UP_UTILISATION
from protos.control_pb2 import Member

# The prefill pool asks for a worker above the first utilisation. It gives one up, however little the decode
# pool needs it, if it then stays below the second, because smaller batches make quicker tokens.
PREFILL_BUSY, PREFILL_EASY = 0.75, 0.5
# A pool that gives a worker must end up at most this share as busy as the pool that takes it was. With the
# gap above, this keeps a steady load from moving a worker back and forth.
MARGIN = 0.8
# The two queues need a while to show the effect of a switch, so it is not undone sooner than this.
HOLD_S = 10.0


class Needs(NamedTuple):
    prefill: float  # in workers
    decode: float
    streams: int
    has_served: bool  # whether any worker has run a step


def wanted_prefill(prefill: int, workers: int, needs: Needs) -> int:
    """How many of `workers` should prefill, if `prefill` do now. Each role keeps one."""

    def load(prefilling: int) -> tuple[float, float]:
        return needs.prefill / prefilling, needs.decode / (workers - prefilling)

    def may_give(after: float, taker_before: float) -> bool:
        return after < min(MARGIN * taker_before, SCALE_UP_UTILISATION)

    count = prefill
    while (
        count + 1 < workers and load(count)[0] > PREFILL_BUSY and may_give(load(count + 1)[1], load(count)[0])
    ):
        count += 1
    while 1 < count <= prefill and needs.streams > workers - count:
        if not (load(count - 1)[0] < PREFILL_EASY or may_give(load(count - 1)[0], load(count)[1])):
            break
        count -= 1
    return count


class RoleAssigner:
    """A switch happens once the load has asked for it for all of `delay_s`."""

    def __init__(self, delay_s: float) -> None:
        self._delay_s = delay_s
        self._wishes: deque[tuple[float, int]] = deque()  # when, and how many more should prefill
        self._switched_at = {True: -math.inf, False: -math.inf}  # by whether it was to prefill

    def assign(self, members: Iterable[Member], serving: str, needs: Needs, now: float) -> dict[str, str]:
        """Returns the new role of each member that must switch."""
        generations: dict[str, list[Member]] = defaultdict(list)
        for member in sorted(members, key=lambda member: member.id):
            if member.flexible and member.state == "ready":
                generations[member.generation].append(member)
        own = generations[serving]
        count = self._follow_load(sum(each.role == "prefill" for each in own), len(own), needs, now)
        share = count / len(own) if len(own) > 1 else 0.5
        roles = {}
        for workers in generations.values():  # The others are starting or retiring, and copy the share.
            border = _clamp(round(share * len(workers)), len(workers))
            for place, member in enumerate(workers):
                if member.role != (role := "prefill" if place < border else "decode"):
                    roles[member.id] = role
        return roles

    def _follow_load(self, prefill: int, workers: int, needs: Needs, now: float) -> int:
        if workers < 2 or not needs.has_served:
            self._wishes.clear()
            return workers // 2
        prefill, wishes = _clamp(prefill, workers), self._wishes
        wish = wanted_prefill(prefill, workers, needs) - prefill
        if wishes and wish * wishes[-1][1] <= 0:
            wishes.clear()
        wishes.append((now, wish))
        while len(wishes) > 1 and now - wishes[1][0] >= self._delay_s:
            wishes.popleft()
        if not wish or now - wishes[0][0] < self._delay_s or now - self._switched_at[wish < 0] < HOLD_S:
            return prefill
        change = min((each for _, each in wishes), key=abs)
        self._switched_at[wish > 0] = now
        wishes.clear()
        return prefill + change


def _clamp(prefill: int, workers: int) -> int:
    """A lone worker decodes, and computes the prompts itself."""
    return min(max(prefill, 1), workers - 1)
