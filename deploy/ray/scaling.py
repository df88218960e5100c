"""Passes the control plane's scaling decisions to Ray Serve's autoscaler.

Serve's controller asks each deployment's policy for a size on every turn of its loop. The policy cannot wait
on a call there, and it cannot see the requests that routers hold. So the control plane decides, and writes
each pool's target to Ray's key-value store, where the policy reads it. The store also keeps the pools' bounds
while the control plane restarts, and the pools keep their sizes meanwhile.
"""

import asyncio
import secrets

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy
from ray.serve.schema import DeploymentDetails

from cluster.config.declaration import MAX_POOL_SIZE
from cluster.config.settings import Role, Settings
from cluster.timeouts import LEAVING_GRACE_S
from deploy.ray import private
from protos.control_pb2 import ScalingRecord

_store = private.KeyValueStore("baton")
_read_target = _store.get  # Unlike `_store`, this can be unpickled without Baton. See `FollowControlPlane`.


def new_launch() -> str:
    """An id for one build of the application, so that it ignores the keys that an earlier build left."""
    return secrets.token_hex(8)


def pool_options(role: Role, settings: Settings, launch: str) -> dict[str, object]:
    """A pool of fixed size gets the policy too, because `baton scale` may change its bounds later."""
    least = settings.bounds[role].least
    return {
        "autoscaling_config": AutoscalingConfig(
            min_replicas=0,
            initial_replicas=least,
            max_replicas=MAX_POOL_SIZE,
            upscale_delay_s=0,
            downscale_delay_s=0,
            policy=AutoscalingPolicy(
                policy_function=FollowControlPlane, policy_kwargs={"launch": launch, "initial": least}
            ),
        ),
        "graceful_shutdown_timeout_s": LEAVING_GRACE_S + 2,
    }


class FollowControlPlane:
    """The autoscaling policy. Serve pickles it with the globals that it uses, and runs it in its controller.

    The controller may not have Baton installed, so this class must refer to no other module of Baton.
    """

    def __init__(self, launch: str, initial: int) -> None:
        self._launch, self._initial = launch, initial

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict]:
        key = _key(context.app_name, self._launch, context.deployment_name)
        target = _read_target(key)
        return self._initial if target is None else int(target), {}


class ServeOrchestrator:
    """The control plane's side: it stores the targets, and asks Serve why a worker has not started."""

    def __init__(self, launch: str) -> None:
        self._app, self._launch = serve.get_replica_context().app_name, launch

    def recall(self) -> ScalingRecord:
        """Returns the record that an earlier control plane of this launch stored, and deletes older keys."""
        for key in _store.keys_with_prefix(f"{self._app}\n"):
            if not key.startswith(self._key("").encode()):
                _store.delete(key)
        stored = _store.get(self._key("record"))
        return ScalingRecord.FromString(stored or b"")

    async def apply(self, record: ScalingRecord) -> None:
        values = {pool.role: str(pool.target_workers).encode() for pool in record.pools}
        for name, value in {"record": record.SerializeToString(), **values}.items():
            await asyncio.to_thread(_store.put, self._key(name), value)

    async def why_unplaced(self, role: str) -> str:
        return await asyncio.to_thread(self._why_unplaced, role)

    def _why_unplaced(self, role: str) -> str:
        pool = private.serve_details().applications[self._app].deployments.get(role)
        return explain(pool, private.free_resources_by_node()) if pool else ""

    def _key(self, name: str) -> str:
        return _key(self._app, self._launch, name)


def explain(pool: DeploymentDetails, free_by_node: list[dict[str, float]]) -> str:
    """Why Serve has not started all of a pool's replicas, or "" if they only need more time."""
    needs = {name: amount for name, amount in pool.required_resources.items() if amount}
    unscheduled = any(replica.state == "STARTING" and not replica.node_id for replica in pool.replicas)
    if unscheduled and not any(all(free.get(n, 0) >= needs[n] for n in needs) for free in free_by_node):
        wanted = " and ".join(f"{amount:g} {name}" for name, amount in needs.items())
        most = " and ".join(
            f"{max((free.get(name, 0) for free in free_by_node), default=0):g} {name}" for name in needs
        )
        return f"a worker needs {wanted} on one node, and the most free on any node is {most}"
    if unscheduled and private.SLOW_SCHEDULING_MESSAGE in pool.message:
        return "Ray has yet to start its process; `ray status` may say why"
    if pool.message and (pool.status == "DEPLOY_FAILED" or private.FAILED_START_MESSAGE in pool.message):
        return pool.message.strip().splitlines()[-1][:300]
    return ""


def _key(app: str | None, launch: str, name: str) -> str:
    return f"{app}\n{launch}\n{name}"
