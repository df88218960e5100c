"""Where the control plane's decisions meet Ray Serve's autoscaler.

Serve asks a deployment's policy for a size on every turn of its controller, with or without replicas or
traffic. It has no call for us to wait on there, and knows nothing of what routers hold. So the control plane
decides, and writes each target to Ray's key-value store, where the policy reads it. That store also keeps the
bounds across a restart of the control plane, during which the pools stay as they are.
"""

import asyncio
import secrets

from ray import serve
from ray._private.state import available_resources_per_node
from ray.experimental import internal_kv
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy
from ray.serve.context import _get_global_client
from ray.serve.schema import DeploymentDetails, ServeInstanceDetails

from cluster.config.declaration import MAX_POOL_SIZE
from cluster.config.settings import Role, Settings
from cluster.timeouts import LEAVING_GRACE_S
from protos.control_pb2 import ScalingRecord

NAMESPACE = b"baton"


def new_launch() -> str:
    """Names one build of the application, so that it never takes up what an earlier one left in the store."""
    return secrets.token_hex(8)


def pool_options(role: Role, settings: Settings, launch: str) -> dict[str, object]:
    """A fixed pool follows the policy too, since its bounds may be changed while it runs."""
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
    """Runs in Serve's controller, which may not have Baton installed: it must need nothing but Ray."""

    def __init__(self, launch: str, initial: int) -> None:
        self._launch, self._initial = launch, initial

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict]:
        key = _key(context.app_name, self._launch, context.deployment_name)
        target = internal_kv._internal_kv_get(key, namespace=NAMESPACE)
        return self._initial if target is None else int(target), {}


class ServeOrchestrator:
    """Runs in the control plane's replica."""

    def __init__(self, launch: str) -> None:
        self._app, self._launch = serve.get_replica_context().app_name, launch

    def recall(self) -> ScalingRecord:
        """What an earlier control plane of this launch left. Older launches' keys are removed."""
        for key in internal_kv._internal_kv_list(f"{self._app}\n", namespace=NAMESPACE):
            if not key.startswith(self._key("").encode()):
                internal_kv._internal_kv_del(key, namespace=NAMESPACE)
        stored = internal_kv._internal_kv_get(self._key("record"), namespace=NAMESPACE)
        return ScalingRecord.FromString(stored or b"")

    async def apply(self, record: ScalingRecord) -> None:
        values = {pool.role: str(pool.target_workers).encode() for pool in record.pools}
        for name, value in {"record": record.SerializeToString(), **values}.items():
            await asyncio.to_thread(internal_kv._internal_kv_put, self._key(name), value, namespace=NAMESPACE)

    async def why_unplaced(self, role: str) -> str:
        return await asyncio.to_thread(self._why_unplaced, role)

    def _why_unplaced(self, role: str) -> str:
        client = _get_global_client()  # `serve.status` tells neither what a replica needs nor where it is.
        assert client
        details = ServeInstanceDetails(**client.get_serve_details())
        pool = details.applications[self._app].deployments.get(role)
        return explain(pool, list(available_resources_per_node().values())) if pool else ""

    def _key(self, name: str) -> str:
        return _key(self._app, self._launch, name)


def explain(pool: DeploymentDetails, free_by_node: list[dict[str, float]]) -> str:
    """Why Serve has fewer replicas under way than it wants, if there is more to it than time."""
    needs = {name: amount for name, amount in pool.required_resources.items() if amount}
    unscheduled = any(replica.state == "STARTING" and not replica.node_id for replica in pool.replicas)
    if unscheduled and not any(all(free.get(n, 0) >= needs[n] for n in needs) for free in free_by_node):
        wanted = " and ".join(f"{amount:g} {name}" for name, amount in needs.items())
        most = " and ".join(
            f"{max((free.get(name, 0) for free in free_by_node), default=0):g} {name}" for name in needs
        )
        return f"a worker needs {wanted} on one node, and the most free on any node is {most}"
    if unscheduled and "to be scheduled" in pool.message:
        return "Ray has yet to start its process; `ray status` may say why"
    if pool.message and (pool.status == "DEPLOY_FAILED" or "failed to start" in pool.message):
        return pool.message.strip().splitlines()[-1][:300]
    return ""


def _key(app: str | None, launch: str, name: str) -> str:
    return f"{app}\n{launch}\n{name}"
