"""Baton as a Ray Serve application."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import ray
from ray import serve

from cluster.config.parsing import canonical_keys, parse_settings
from cluster.config.settings import DECLARATIONS, PoolName, Settings
from cluster.errors import SetupError
from cluster.model.pinning import model_settings
from deploy.model_check import with_task
from deploy.ray import private, scaling
from deploy.ray.devices import Devices, choose_devices, local_gpus, with_default_pools
from deploy.ray.interfaces import EVERY_INTERFACE
from deploy.ray.replicas.control_plane import ControlPlaneReplica
from deploy.ray.replicas.router import RouterReplica
from deploy.ray.replicas.worker import WorkerReplica

CONTROL_PLANE = "control-plane"
ROUTER = "router"


def build(args: Mapping[str, object]) -> serve.Application:
    """The builder for `serve run` and `serve deploy`. Its arguments are the keys of a config file.

    The router opens its own ports only if `args` names one, because Serve's proxies take the default ports.
    """
    values = _from_environment() | canonical_keys(args)
    listen = bool({"http_port", "grpc_port"} & set(values))
    if "ray_address" in values:
        raise SetupError("ray_address is for `baton serve`: Serve's own commands take --address")
    if "tls_cert" in values and not listen:
        raise SetupError("tls_cert is for the router's own ports, so it needs http_port and grpc_port")
    if "host" in values and not listen:
        logging.getLogger("ray.serve").warning("host has no effect without http_port or grpc_port")
    settings = parse_settings(values)
    if settings.kv_disk and not Path(settings.kv_disk).is_absolute():
        raise SetupError("kv_disk must be an absolute path, because each worker has its own working folder")
    # The model may be only on the cluster, where the control plane checks that it suits the task.
    settings = with_task(settings, must_read=False)
    gpus = cluster_gpu_count() if ray.is_initialized() else local_gpus(settings).count
    settings = with_default_pools(settings, gpus)
    devices = choose_devices(settings, gpus, may_grow=True)
    launch, keeps_name = scaling.launch_of(settings, devices, listen), bool(settings.served_model_name)
    if ray.is_initialized():
        launch = scaling.relaunch_if_failed(launch, [CONTROL_PLANE, ROUTER, *settings.pools])
    return application(settings, devices, launch, listen=listen, keeps_name=keeps_name, model_checked=False)


def _from_environment() -> dict[str, object]:
    variables = {name: declared.envvar for name, declared in DECLARATIONS.items() if declared.envvar}
    return {name: os.environ[variable] for name, variable in variables.items() if os.environ.get(variable)}


def cluster_gpu_count() -> int:
    """The GPUs that Ray has now, or the most that its autoscaler may provide."""
    return int(max(ray.cluster_resources().get("GPU", 0), private.autoscaler_limits().get("GPU", 0)))


def application(
    settings: Settings,
    devices: Devices,
    launch: str,
    *,
    listen: bool,
    keeps_name: bool,
    model_checked: bool = True,
    router_node: str = private.HEAD_NODE,
) -> serve.Application:
    """Routers run on the node that has the resource `router_node`, unless there are several routers and
    clients can reach them on any node. With `listen`, they open their own ports.

    Deploying another application with the same `launch` restarts nothing, and rolls its model out. With
    `keeps_name`, `baton rollout` leaves the model's name as it is.
    """

    def bind(deployment: serve.Deployment, *arguments: object) -> serve.Application:
        private.pin_version(deployment, launch)
        return deployment.bind(*arguments)

    control = _deployment(ControlPlaneReplica, CONTROL_PLANE, settings, private.HEAD_NODE)
    control_plane = bind(
        control.options(user_config={}), settings, devices, launch, model_checked, keeps_name
    )
    pools = [
        bind(_pool(role, settings, devices, launch), role, settings, devices, control_plane)
        for role in settings.pools
    ]
    anywhere = settings.routers > 1 and (not listen or settings.host in EVERY_INTERFACE)
    routers = _deployment(RouterReplica, ROUTER, settings, None if anywhere else router_node).options(
        num_replicas=settings.routers,
        max_ongoing_requests=1_000_000,  # The router has a limit of its own, --max-queue.
        user_config={"model_settings": model_settings(settings)},
    )
    return bind(routers, settings, listen, control_plane, *pools)


def _pool(role: PoolName, settings: Settings, devices: Devices, launch: str) -> serve.Deployment:
    tp, running = settings.tp_of(role), ray.is_initialized() and scaling.is_running(launch)
    return _deployment(WorkerReplica, role, settings).options(
        **scaling.pool_options(role, settings, launch, running=running),  # type: ignore[arg-type]
        # One actor holds all of a worker's GPUs, so Ray places them on one node.
        ray_actor_options={
            "num_cpus": devices.cpus_for(tp, settings.threads),
            "num_gpus": devices.gpus_for(tp),
            **({"runtime_env": {"env_vars": private.ALL_GPUS_VISIBLE}} if devices.cuda else {}),
        },
    )


def _deployment(replica: type, name: str, settings: Settings, node: str | None = None) -> serve.Deployment:
    return serve.deployment(
        replica,
        name=name,
        ray_actor_options={"num_cpus": 0, "resources": {node: 0.001} if node else {}},
        health_check_period_s=0.5,  # Serve learns that a replica is dead only from a check.
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=settings.shutdown_grace_s + 3,
    )
