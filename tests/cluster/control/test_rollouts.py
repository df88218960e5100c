"""The steps of a rollout, with a test in the part of the workers, the routers and the orchestrator."""

import itertools
import json
from copy import deepcopy

import pytest

from cluster.autoscaling.autoscaler import Autoscaler, replicas_in
from cluster.config.settings import Settings
from cluster.control.replacement import NOTICE_S, PoolView
from cluster.control.rollouts import MAX_FAILED_STARTS, ClusterView, Rollouts, first_record
from cluster.control.server import ControlPlane, Scaling
from cluster.errors import InvalidRequest, Unavailable
from cluster.model.pinning import model_settings
from protos.admin_pb2 import PoolStatus, RolloutRequest, StatusRequest
from protos.control_pb2 import DeregisterRequest, Member, ModelGeneration, ScalingRecord
from protos.routers_pb2 import RouterModels

ROLE = "colocated"


def generation(name):
    return ModelGeneration(id=name, name=name, settings_json=model_settings(Settings(model=name)))


class Cluster:
    def __init__(self, size):
        self.size, self.now, self.busy, self.numbers = size, 0, set(), itertools.count()
        self.router = RouterModels(loaded=["old", "new"], in_use=["old"])
        record = first_record(generation("old"), generation("old").settings_json, keeps_name=False)
        self.rollouts, self.members = Rollouts(Settings(colocated=size), record), []
        for _ in range(size):
            self.start()

    def view(self):
        return ClusterView({ROLE: PoolView(self.size, self.members, self.busy)}, [self.router], self.now)

    def begin(self, name="new"):
        self.rollouts.request(RolloutRequest(model=name))
        self.rollouts.checked(generation(name), self.view())

    def start(self):
        assigned = self.rollouts.assign(ROLE, self.view()).generation.id
        self.members.append(Member(id=f"w{next(self.numbers)}", state="ready", generation=assigned))
        return assigned

    def step(self):
        """Drained workers leave at once. Returns their generations."""
        drained = self.rollouts.step(self.view())
        self.members = [member for member in self.members if member not in drained]
        return [member.generation for member in drained]

    @property
    def serving(self):
        return self.rollouts.generations.serving.id

    @property
    def replicas(self):
        pools = [PoolStatus(role=ROLE, target_workers=self.size)]
        return replicas_in(ScalingRecord(pools=pools, rollouts=self.rollouts.record))[ROLE]


@pytest.mark.parametrize("size", [1, 2, 3, 10])
@pytest.mark.parametrize("restarts", [False, True])
def test_the_serving_generation_always_has_half_of_the_pool(size, restarts):
    cluster = Cluster(size)
    cluster.begin()
    while cluster.rollouts.status.state != "done":
        if restarts:
            cluster.rollouts = Rollouts(Settings(colocated=size), deepcopy(cluster.rollouts.record))
        cluster.step()
        cluster.router.in_use[:] = [cluster.serving]
        assert 2 * sum(member.generation == cluster.serving for member in cluster.members) >= size
        assert cluster.replicas <= size + 1
        if len(cluster.members) < (cluster.replicas if cluster.serving == "old" else size):
            cluster.start()
        assert next(cluster.numbers) < 200, "the rollout has stalled"
    assert [member.generation for member in cluster.members] == ["new"] * size


def test_nothing_moves_until_every_router_has_the_tokenizer_and_one_that_cannot_ends_the_rollout():
    cluster = Cluster(1)
    cluster.router.loaded[:] = ["old"]
    cluster.begin()
    assert (cluster.start(), cluster.step(), cluster.serving) == ("new", [], "old")
    cluster.router.failures["new"] = "no tokenizer.json"
    assert (cluster.step(), cluster.serving) == (["new"], "old")
    assert cluster.rollouts.status.detail == "a router cannot load it: no tokenizer.json"


def test_an_old_generation_keeps_a_worker_and_gets_a_replacement_while_it_has_requests():
    cluster = Cluster(2)
    cluster.begin()
    cluster.start()
    cluster.busy = {"w1"}
    assert (cluster.step(), cluster.serving) == (["old"], "new")
    assert cluster.members.pop(0).id == "w1"
    assert [cluster.start(), cluster.start()] == ["old", "new"]
    assert cluster.step() == []
    cluster.router.in_use[:] = ["new"]
    assert cluster.step() == ["old"]


def test_the_extra_place_is_given_up_only_once_the_orchestrator_has_noticed_the_last_old_worker_leave():
    cluster = Cluster(1)
    cluster.begin()
    cluster.start()
    cluster.router.in_use[:] = []
    assert (cluster.step(), cluster.step()) == (["old"], [])
    assert (cluster.rollouts.status.state, cluster.replicas) == ("done", 2)
    with pytest.raises(Unavailable):
        cluster.start()
    assert (cluster.step(), cluster.replicas) == ([], 1)
    cluster.members.clear()
    assert cluster.start() == "new", "a worker that the pool needs is never turned away"


def test_a_pools_only_worker_leaves_after_a_pause_has_let_its_requests_finish():
    cluster = Cluster(1)
    cluster.begin()
    assert cluster.rollouts.awaiting_a_place(cluster.view()) == [ROLE]
    cluster.rollouts.found_no_room(ROLE, cluster.view())
    assert (cluster.step(), cluster.rollouts.generations.paused, cluster.replicas) == ([], True, 1)
    cluster.router.in_use[:] = []
    assert (cluster.step(), cluster.start(), cluster.step()) == (["old"], "new", [])
    assert (cluster.serving, cluster.rollouts.generations.paused) == ("new", False)


def test_failed_starts_end_a_rollout_but_one_does_not():
    cluster = Cluster(1)
    cluster.begin()
    for _ in range(MAX_FAILED_STARTS):
        assert cluster.rollouts.status.state == "starting"
        cluster.rollouts.worker_failed_to_start(Member(id="w", generation="old"), "not its fault")
        cluster.rollouts.worker_failed_to_start(Member(id="w", generation="new"), "out of memory")
        cluster.step()
    assert cluster.rollouts.status.state == "failed" and "out of memory" in cluster.rollouts.status.detail
    cluster.now += NOTICE_S + 1
    assert (cluster.step(), cluster.serving, cluster.replicas) == ([], "old", 1)


def test_rolling_out_the_serving_model_undoes_a_rollout():
    cluster = Cluster(4)
    cluster.begin()
    assert (cluster.start(), cluster.step()) == ("new", ["old"])
    cluster.begin("old")
    assert (cluster.step(), cluster.start(), cluster.step()) == (["new"], "old", [])
    assert cluster.rollouts.status.state == "done"


def test_a_config_that_is_given_again_does_not_undo_the_command_and_a_chosen_name_stays():
    rollouts = Cluster(1).rollouts
    rollouts.request(RolloutRequest(model="new", revision="v2"))
    rollouts.declare(generation("old").settings_json)
    asked = json.loads(rollouts.record.checking_json)
    assert (asked["model"], asked["revision"], asked["served_model_name"]) == ("new", "v2", None)

    named = model_settings(Settings(model="third", served_model_name="prod"))
    rollouts.declare(named)
    assert (rollouts.status.number, rollouts.status.model) == (2, "third")
    rollouts.generations.serving.settings_json = named
    rollouts.request(RolloutRequest(model="fourth"))
    assert json.loads(rollouts.record.checking_json)["served_model_name"] == "prod"


@pytest.mark.parametrize("fields", [{}, {"model": "a\nb"}, {"model": "a", "revision": "x" * 5000}])
def test_a_malformed_request_begins_nothing(fields):
    rollouts = Cluster(1).rollouts
    with pytest.raises(InvalidRequest):
        rollouts.request(RolloutRequest(**fields))
    assert rollouts.status.number == 0


def test_a_worker_of_an_earlier_deployment_is_drained():
    cluster = Cluster(1)
    cluster.members.append(Member(id="stray", state="ready", generation="earlier"))
    assert cluster.step() == ["earlier"]


def test_a_restarted_control_plane_does_not_shrink_a_pool_in_a_rollout():
    cluster = Cluster(4)
    cluster.begin()
    cluster.step()
    cluster.size = 1
    cluster.rollouts = Rollouts(Settings(colocated=4), deepcopy(cluster.rollouts.record))
    cluster.step()
    assert cluster.replicas == 5


def test_asking_again_for_the_model_that_is_starting_loses_no_worker():
    cluster = Cluster(6)
    cluster.begin()
    assert (cluster.start(), cluster.step(), cluster.start()) == ("new", ["old"], "new")
    cluster.rollouts.request(RolloutRequest(model="new"))
    for _ in range(MAX_FAILED_STARTS):
        cluster.rollouts.worker_failed_to_start(Member(id="w", generation="new"), "a lost node")
    assert (cluster.step(), cluster.rollouts.status.state) == ([], "checking")
    cluster.rollouts.checked(generation("new"), cluster.view())
    assert (cluster.step(), cluster.start(), cluster.step()) == (["old"], "new", ["old"] * 3)
    assert cluster.serving == "new"


def test_an_undone_rollout_is_done_only_once_the_pool_is_whole():
    cluster = Cluster(4)
    cluster.begin()
    assert (cluster.start(), cluster.step()) == ("new", ["old"])
    cluster.begin("old")
    assert (cluster.step(), cluster.step(), cluster.rollouts.status.state) == (["new"], [], "draining")


async def test_status_does_not_blame_a_pool_for_a_generation_that_was_abandoned():
    cluster = Cluster(1)
    plane = ControlPlane(Scaling(Autoscaler(Settings(colocated=1), on_gpu=False), None, cluster.rollouts))
    cluster.begin()
    await plane.Register(Member(id="w", role=ROLE, state="starting", generation="new"), None)
    await plane.Deregister(DeregisterRequest(id="w", failure="out of memory"), None)
    assert (await plane.Status(StatusRequest(), None)).pools[0].start_failure == "out of memory"
    cluster.rollouts.fail("it cannot start")
    assert (await plane.Status(StatusRequest(), None)).pools[0].start_failure == ""


def test_a_pool_that_has_yet_to_shrink_still_gets_a_place_for_a_new_worker():
    cluster = Cluster(3)
    cluster.size = 2
    cluster.begin()
    cluster.step()
    assert cluster.replicas == 4


@pytest.mark.parametrize("has_a_new_worker", [False, True])
def test_a_pool_with_no_room_leaves_no_worker_waiting_to_take_another_pools_place(has_a_new_worker):
    cluster = Cluster(2)
    cluster.size = 5
    cluster.router.loaded[:] = ["old"]
    cluster.begin()
    cluster.step()
    if has_a_new_worker:
        cluster.start()
    assert (cluster.replicas, cluster.rollouts.awaiting_a_place(cluster.view())) == (6, [ROLE])
    cluster.rollouts.found_no_room(ROLE, cluster.view())
    cluster.step()
    assert cluster.replicas == len(cluster.members)

    cluster.rollouts.fail("it cannot start")
    cluster.step()
    cluster.now += NOTICE_S + 1
    cluster.step()
    assert cluster.replicas == 5
