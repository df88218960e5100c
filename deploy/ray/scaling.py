"""Passes the control plane's scaling decisions to Ray Serve's autoscaler.

Serve's controller asks each deployment's policy for a size on every turn of its loop. The policy cannot wait
on a call there, and it cannot see the requests that routers hold. So the control plane decides, and writes
each pool's target to Ray's key-value store, where the policy reads it. The store also keeps the pools' bounds
and the generations while the control plane restarts, and the pools keep their sizes meanwhile.
"""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable, Sequence

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy
from ray.serve.schema import DeploymentDetails

from cluster.autoscaling.autoscaler import replicas_in
from cluster.config.declaration import MAX_POOL_SIZE
from cluster.config.settings import PoolName, Settings
from cluster.model.pinning import model_settings, pin, with_model_settings
from cluster.timeouts import LEAVING_GRACE_S
from deploy.model_check import check_model
from deploy.ray import private
from deploy.ray.devices import Devices
from protos.control_pb2 import ModelGeneration, ScalingRecord

KEY_STRETCHING = 100_000
PROCESS_START_S = 60  # After this, resources that no replica is known to hold are taken to be another job's.

_store = private.KeyValueStore("baton")
_read_target = _store.get  # Unlike `_store`, this can be unpickled without Baton. See `FollowControlPlane`.


def new_launch() -> str:
    """An id for one build of the application, so that it ignores the keys that an earlier build left."""
    return secrets.token_hex(8)


def launch_of(settings: Settings, devices: Devices, listen: bool) -> str:
    """An id that stays the same for as long as a rollout can apply all that has changed."""
    rest = with_model_settings(settings, model_settings(Settings()))
    # The id is stored and logged, so it must not be a quick way to test guesses of an API key.
    text = f"{rest.to_json()} {devices} {listen}".encode()
    return hashlib.pbkdf2_hmac("sha256", text, b"baton", KEY_STRETCHING).hex()[:16]


def relaunch_if_failed(launch: str, deployments: Sequence[str]) -> str:
    """Serve retries a failed deployment only under a new version, so a corrected model needs a new launch.

    Its id begins with `launch`, which is how later builds find it and keep it.
    """
    applications = private.serve_details().applications if private.serve_is_running() else {}
    for name, application in applications.items():
        is_being_built = not application.deployments
        if is_being_built and (keys := _store.keys_with_prefix(f"{name}\n{launch}")):
            if any(private.serve_gave_up_on(name, each) for each in deployments):
                return launch + new_launch()
            return keys[0].decode().split("\n")[-2]
    return launch


def is_running(launch: str) -> bool:
    applications = private.serve_details().applications if private.serve_is_running() else {}
    return any(_store.keys_with_prefix(_key(name, launch, "")) for name in applications)


def leaving_grace_s(settings: Settings) -> float:
    return max(LEAVING_GRACE_S, settings.shutdown_grace_s)


def pool_options(
    role: PoolName, settings: Settings, launch: str, *, running: bool = False
) -> dict[str, object]:
    """A pool of fixed size gets the policy too, because `baton scale` may change its bounds later.

    When Serve builds an application again, it forgets the policy of each deployment whose config is the same.
    So every build's config differs, and has no initial size if the launch is `running`, which would reset it.
    """
    least = settings.bounds[role].least
    arguments = {"launch": launch, "initial": least, "build": new_launch()}
    return {
        "autoscaling_config": AutoscalingConfig(
            min_replicas=0,
            initial_replicas=None if running else least,
            max_replicas=MAX_POOL_SIZE,
            upscale_delay_s=0,
            downscale_delay_s=0,
            policy=AutoscalingPolicy(policy_function=FollowControlPlane, policy_kwargs=arguments),
        ),
        "graceful_shutdown_timeout_s": leaving_grace_s(settings) + 2,
    }


class FollowControlPlane:
    """The autoscaling policy. Serve pickles it with the globals that it uses, and runs it in its controller.

    The controller may not have Baton installed, so this class must refer to no other module of Baton.
    """

    def __init__(self, launch: str, initial: int, build: str) -> None:
        self._launch, self._initial = launch, initial

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict]:
        key = _key(context.app_name, self._launch, context.deployment_name)
        target = _read_target(key)
        return self._initial if target is None else int(target), {}


class ServeOrchestrator:
    """The control plane's side: it stores the targets, and asks Serve why a worker has not started."""

    def __init__(self, settings: Settings, launch: str) -> None:
        context = serve.get_replica_context()
        self._settings, self._launch = settings, launch
        self._app, self._deployment = context.app_name, context.deployment

    def recall(self) -> ScalingRecord:
        """Returns the record that an earlier control plane of this launch stored, and deletes older keys."""
        # An application that is deleted and deployed again may have the same launch, but starts afresh.
        deployed_at = str(private.deployed_at_ms(self._app, self._deployment)).encode()
        is_fresh = _store.get(self._key("deployed")) != deployed_at
        for key in _store.keys_with_prefix(f"{self._app}\n"):
            if is_fresh or not key.startswith(self._key("").encode()):
                _store.delete(key)
        _store.put(self._key("deployed"), deployed_at)
        stored = _store.get(self._key("record"))
        return ScalingRecord.FromString(stored or b"")

    async def apply(self, record: ScalingRecord) -> None:
        values = {role: str(count).encode() for role, count in replicas_in(record).items()}
        for name, value in {"record": record.SerializeToString(), **values}.items():
            await asyncio.to_thread(_store.put, self._key(name), value)

    async def why_unplaced(self, role: str) -> str:
        return await asyncio.to_thread(self._ask, role, explain)

    async def lacks_room(self, role: str) -> bool:
        return bool(await asyncio.to_thread(self._ask, role, _certain_shortage))

    async def check_model(self, settings_json: str) -> ModelGeneration:
        settings = with_model_settings(self._settings, settings_json)
        generation = await asyncio.to_thread(pin, settings)
        await asyncio.to_thread(check_model, settings, in_host_memory=False)
        return generation

    def _ask(self, role: str, question: Callable[[DeploymentDetails, list[dict[str, float]]], str]) -> str:
        pool = private.serve_details().applications[self._app].deployments.get(role)
        return question(pool, private.free_resources_by_node()) if pool else ""

    def _key(self, name: str) -> str:
        return _key(self._app, self._launch, name)


def explain(pool: DeploymentDetails, free_by_node: list[dict[str, float]]) -> str:
    """Why Serve has not started all of a pool's replicas, or "" if they only need more time."""
    if shortage := _shortage(pool, free_by_node):
        return shortage
    if _has_unscheduled(pool) and private.SLOW_SCHEDULING_MESSAGE in pool.message:
        return "Ray has yet to start its process; `ray status` may say why"
    if pool.message and (pool.status == "DEPLOY_FAILED" or private.FAILED_START_MESSAGE in pool.message):
        return pool.message.strip().splitlines()[-1][:300]
    return ""


def _shortage(pool: DeploymentDetails, free_by_node: list[dict[str, float]]) -> str:
    needs = {name: amount for name, amount in pool.required_resources.items() if amount}
    if not _has_unscheduled(pool) or any(
        all(free.get(n, 0) >= needs[n] for n in needs) for free in free_by_node
    ):
        return ""
    wanted = " and ".join(f"{amount:g} {name}" for name, amount in needs.items())
    most = " and ".join(
        f"{max((free.get(name, 0) for free in free_by_node), default=0):g} {name}" for name in needs
    )
    return f"a worker needs {wanted} on one node, and the most free on any node is {most}"


def _certain_shortage(pool: DeploymentDetails, free_by_node: list[dict[str, float]]) -> str:
    """Ray takes a replica's resources before its process starts, and Serve learns its node only after."""
    applications = private.serve_details().applications.values()
    deployments = [each for application in applications for each in application.deployments.values()]
    if may_be_placed(pool, deployments, ray.cluster_resources(), free_by_node, time.time()):
        return ""
    return _shortage(pool, free_by_node)


def may_be_placed(
    pool: DeploymentDetails,
    deployments: Sequence[DeploymentDetails],
    total: dict[str, float],
    free_by_node: list[dict[str, float]],
    now: float,
) -> bool:
    """Whether a young replica of `pool` could hold resources that no replica with a node accounts for."""

    def unexplained(name: str) -> float:
        held = sum(
            each.required_resources.get(name, 0)
            for each in deployments
            for replica in each.replicas
            if replica.node_id
        )
        return total.get(name, 0) - sum(free.get(name, 0) for free in free_by_node) - held

    is_young = any(not each.node_id and now - each.start_time_s < PROCESS_START_S for each in pool.replicas)
    return is_young and all(
        unexplained(name) >= need for name, need in pool.required_resources.items() if need
    )


def _has_unscheduled(pool: DeploymentDetails) -> bool:
    return any(replica.state == "STARTING" and not replica.node_id for replica in pool.replicas)


def _key(app: str | None, launch: str, name: str) -> str:
    return f"{app}\n{launch}\n{name}"
