"""Which generation serves, which is starting and which are retiring. It does no I/O.

A rollout checks the model, starts its workers, moves new requests to them, and lets the old workers finish.
Until requests move, any failure only abandons the new generation.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster.config.settings import Settings
from cluster.control.replacement import PoolReplacement, PoolView, spare_workers
from cluster.errors import InvalidRequest, Unavailable
from protos.admin_pb2 import RolloutRequest, RolloutStatus
from protos.control_pb2 import Assignment, Generations, Member, ModelGeneration, RolloutRecord
from protos.routers_pb2 import RouterModels

log = logging.getLogger(__name__)

# One failed start may be bad luck, such as a lost node, so it does not end a rollout.
MAX_FAILED_STARTS = 3
NAMES_KEPT = 64
MAX_NAME_CHARS = 4096


@dataclass(frozen=True)
class ClusterView:
    pools: Mapping[str, PoolView]
    routers: Sequence[RouterModels]
    now: float

    def in_use(self, generation: str) -> bool:
        """With no word from any router, every generation may have requests."""
        return not self.routers or any(generation in router.in_use for router in self.routers)


def first_record(generation: ModelGeneration, declared_json: str, *, keeps_name: bool) -> RolloutRecord:
    generations = Generations(serving=generation, served_names=[generation.name])
    return RolloutRecord(generations=generations, declared_json=declared_json, keeps_name=keeps_name)


class Rollouts:
    """`record` is all that a restarted control plane needs to carry a rollout on."""

    def __init__(self, settings: Settings, record: RolloutRecord) -> None:
        self.record = record
        self.generations = record.generations
        self._pools: dict[str, PoolReplacement] = {
            role: PoolReplacement(
                record.pools[role], required=role != "prefill" or settings.disaggregate == "always"
            )
            for role in settings.bounds
        }
        self._failed_starts = 0

    @property
    def status(self) -> RolloutStatus:
        return self.generations.rollout

    def listed(self, generation: str) -> ModelGeneration | None:
        every = (self.generations.serving, self.generations.next, *self.generations.retiring)
        return next((each for each in every if each.id and each.id == generation), None)

    # Beginning and ending.

    def request(self, request: RolloutRequest) -> None:
        """Keeps the serving generation's other settings. Raises `InvalidRequest`."""
        if not request.model:
            raise InvalidRequest("name the model to roll out: a Hugging Face id or a folder", "model")
        for name in ("model", "revision", "speculate"):
            text = getattr(request, name)
            if len(text) > MAX_NAME_CHARS or not text.isprintable():
                raise InvalidRequest(
                    f"the {name} must be at most {MAX_NAME_CHARS} printable characters", name
                )
        values = json.loads(self.generations.serving.settings_json)
        values |= {"model": request.model, "revision": request.revision or None}
        if request.speculate:
            values["speculate"] = request.speculate
        if not self.record.keeps_name:
            values["served_model_name"] = None
        self._begin(json.dumps(values))

    def declare(self, settings_json: str) -> None:
        """Every new router repeats the configuration, and that must not undo a later `request`."""
        if settings_json != self.record.declared_json:
            self.record.declared_json = settings_json
            self.record.keeps_name = bool(json.loads(settings_json)["served_model_name"])
            self._begin(settings_json)

    def checked(self, generation: ModelGeneration, view: ClusterView) -> None:
        """Takes the generation that `record.checking_json` was pinned to."""
        self.record.checking_json = ""
        self.status.generation, self.status.commit = generation.id, generation.commit
        if generation.id == self.generations.next.id:  # It was asked for again, and keeps its workers.
            self._enter("starting", "")
            return
        self._abandon()
        for role, pool in self._pools.items():
            pool.begin(view.pools[role], self.generations.serving.id)
        if generation.id == self.generations.serving.id:
            self._enter("draining", "")
            return
        self._keep_retiring([each for each in self.generations.retiring if each.id != generation.id])
        self.generations.next.CopyFrom(generation)
        self._enter("starting", "")

    def fail(self, why: str) -> None:
        self._abandon()
        self._enter("failed", why)

    def _begin(self, settings_json: str) -> None:
        """A generation that is starting stands still, until the check shows whether it is still wanted."""
        self.record.checking_json = settings_json
        model = json.loads(settings_json)["model"]
        self.status.CopyFrom(RolloutStatus(number=self.status.number + 1, model=model))
        self._enter("checking", "")

    def _abandon(self) -> None:
        if self.generations.next.id:
            self.generations.retiring.append(self.generations.next)
            self.generations.ClearField("next")
        self.record.checking_json, self.generations.paused, self._failed_starts = "", False, 0

    def _enter(self, state: str, detail: str) -> None:
        if (state, detail) != (self.status.state, self.status.detail):
            self.status.state, self.status.detail = state, detail
            log.log(logging.ERROR if state == "failed" else logging.INFO, "%s", describe(self.status))

    def _keep_retiring(self, kept: list[ModelGeneration]) -> None:
        copies = Generations(retiring=kept).retiring
        del self.generations.retiring[:]
        self.generations.retiring.extend(copies)

    # What the workers and the orchestrator report.

    def assign(self, role: str, view: ClusterView) -> Assignment:
        """Chooses what a new worker loads. Raises `Unavailable` if it should load nothing for now."""
        generations, pool, replacement = self.generations, view.pools[role], self._pools[role]
        if generations.next.id and len(pool.staying(generations.next.id)) < replacement.record.wanted:
            return Assignment(generation=generations.next)
        needed = [each for each in generations.retiring if view.in_use(each.id)]
        for old in needed:
            if replacement.required and not pool.staying(old.id) and pool.staying(generations.serving.id):
                return Assignment(generation=old)
        if not (generations.next.id or needed) and replacement.turns_away(
            pool, generations.serving.id, view.now
        ):
            raise Unavailable(f"the {role} pool has all of its workers")
        return Assignment(generation=generations.serving, serving=True)

    def worker_failed_to_start(self, member: Member, why: str) -> None:
        if self.generations.next.id and member.generation == self.generations.next.id:
            self._failed_starts += 1
            if self._failed_starts >= MAX_FAILED_STARTS and not self.record.checking_json:
                self.fail(f"its workers failed to start {MAX_FAILED_STARTS} times; last, {member.id}: {why}")

    def worker_started(self, member: Member) -> None:
        if member.generation == self.generations.next.id:
            self._failed_starts = 0

    def awaiting_a_place(self, view: ClusterView) -> list[str]:
        """The pools in which a worker that the rollout asks for has yet to appear."""
        old, new = self.generations.serving.id, self.generations.next.id
        pools = self._pools.items() if new else ()
        return [role for role, pool in pools if pool.awaits_a_place(view.pools[role], old, new)]

    def found_no_room(self, role: str, view: ClusterView) -> None:
        self._pools[role].found_no_room(view.pools[role], self.generations.next.id)

    # Moving on.

    def step(self, view: ClusterView) -> list[Member]:
        """Moves the rollout on, and returns the workers to drain."""
        drains = self._start_next(view) if self.status.state == "starting" else []
        drains += self._retire(view)
        if self.status.state == "draining":
            self._finish(view)
        needed = any(view.in_use(each.id) for each in self.generations.retiring)
        for role, replacement in self._pools.items():
            pool = view.pools[role]
            mixed = any(member.generation != self.generations.serving.id for member in pool.members)
            in_rollout = bool(self.generations.next.id or needed or (mixed and self.generations.retiring))
            replacement.resize(pool, in_rollout=in_rollout, now=view.now)
        return drains

    def _start_next(self, view: ClusterView) -> list[Member]:
        old, new = self.generations.serving.id, self.generations.next.id
        if failures := [router.failures[new] for router in view.routers if new in router.failures]:
            self.fail(f"a router cannot load it: {failures[0]}")
            return []
        if not view.routers or not all(new in router.loaded for router in view.routers):
            self._enter("starting", "the routers are loading its tokenizer")
            return []
        behind = [r for r, pool in self._pools.items() if not pool.can_take_over(view.pools[r], old, new)]
        if not behind:
            self._switch()
            return []
        drains = self._make_room(behind, view)
        if self.generations.next.id:
            self._enter("starting", self._progress(view))
        return drains

    def _make_room(self, behind: list[str], view: ClusterView) -> list[Member]:
        old, new = self.generations.serving.id, self.generations.next.id
        due = [role for role in behind if self._pools[role].is_due(view.pools[role], old, new)]
        last = [role for role in due if self._pools[role].needs_a_pause(view.pools[role], old)]
        if last == behind:  # The pause comes after all that can be done without it, to keep it short.
            self.generations.paused = True
        drains = []
        for role in due:
            if role in last and (not self.generations.paused or view.in_use(old)):
                continue
            if not (member := self._pools[role].make_room(view.pools[role], old, new)):
                self.fail(f"there is no room for a {role} worker, and no old one to give up its place")
                return []
            drains.append(member)
        return drains

    def _progress(self, view: ClusterView) -> str:
        new = self.generations.next.id
        counts = " and ".join(f"{len(pool.ready(new))} {role}" for role, pool in view.pools.items())
        if self.generations.paused:
            return f"{counts} ready; there is no spare room, so new requests wait for the new workers"
        if any(pool.record.cramped for pool in self._pools.values()):
            return f"{counts} ready; there is no spare room, so old workers leave first"
        return f"{counts} ready"

    def _switch(self) -> None:
        generations = self.generations
        generations.retiring.append(generations.serving)
        generations.serving.CopyFrom(generations.next)
        generations.ClearField("next")
        generations.paused = False
        names = [name for name in generations.served_names if name != generations.serving.name]
        generations.served_names[:] = [*names, generations.serving.name][-NAMES_KEPT:]
        self._enter("draining", "it takes the new requests")

    def _retire(self, view: ClusterView) -> list[Member]:
        """A worker of no known generation is left from an earlier deployment, and leaves too."""
        members = [member for pool in view.pools.values() for member in pool.members]
        present = {member.generation for member in members}
        retiring = self.generations.retiring
        self._keep_retiring([each for each in retiring if each.id in present or view.in_use(each.id)])
        drains = [each for each in members if each.state != "draining" and not self.listed(each.generation)]
        for old in retiring:
            for pool in view.pools.values():
                drains += spare_workers(pool, old.id, in_use=view.in_use(old.id))
        return drains

    def _finish(self, view: ClusterView) -> None:
        serving = self.generations.serving.id
        whole = all(
            len(pool.ready(serving)) >= min(pool.size, self._pools[role].record.ready_before)
            for role, pool in view.pools.items()
        )
        if whole and not self.generations.retiring:
            self._enter("done", "")


def describe(status: RolloutStatus) -> str:
    stage = {
        "checking": "is checking the model",
        "starting": "is starting workers",
        "draining": "is replacing the last old workers",
        "done": "is done",
        "failed": "failed, and the old model still serves",
    }.get(status.state, status.state)
    return f"The rollout of {status.model} {stage}{': ' * bool(status.detail)}{status.detail}"
