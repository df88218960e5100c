"""Baton as a Ray Serve application."""

import os
from collections.abc import Mapping

import ray
from ray import serve

from cluster.settings import Settings, canonical_keys
from deploy.devices import Devices, choose_devices, local_gpu_count
from deploy.replicas.control_plane import ControlPlaneReplica
from deploy.replicas.node import SHUTDOWN_GRACE_S
from deploy.replicas.router import RouterReplica
from deploy.replicas.worker import WorkerReplica

CONTROL_PLANE = "control-plane"
# NCCL is reported to hang on NVSwitch machines when processes see different GPUs, so Ray must hide none.
ALL_GPUS_VISIBLE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


def build(args: Mapping[str, object]) -> serve.Application:
    """The builder for `serve run` and `serve deploy`. Its arguments are the keys of a config file.

    The router opens ports of its own only if one is named, since the defaults are those of Serve's proxies.
    """
    values = {"api_key": os.environ.get("BATON_API_KEY") or None, **canonical_keys(args)}
    settings = Settings.from_mapping(values)
    gpus = int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else local_gpu_count(settings)
    return application(
        settings, choose_devices(settings, gpus), listen=bool({"http_port", "grpc_port"} & set(values))
    )


def application(settings: Settings, devices: Devices, *, listen: bool) -> serve.Application:
    control_plane = serve.deployment(
        ControlPlaneReplica,
        name=CONTROL_PLANE,
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=SHUTDOWN_GRACE_S + 3,
    ).bind()
    pools = [
        serve.deployment(
            WorkerReplica,
            name=role,
            num_replicas=size,
            # One actor holds all of a worker's GPUs, so Ray places them on one node.
            ray_actor_options={
                "num_cpus": 0,
                "num_gpus": devices.gpus_for(settings.tp_of(role)),
                **({"runtime_env": ALL_GPUS_VISIBLE} if devices.cuda else {}),
            },
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=SHUTDOWN_GRACE_S + 3,
        ).bind(role, settings, devices, control_plane)
        for role, size in settings.pools.items()
    ]
    return serve.deployment(
        RouterReplica,
        name="router",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=1_000_000,  # The router has a limit of its own, --max-queue.
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=SHUTDOWN_GRACE_S + 3,
    ).bind(settings, listen, control_plane, *pools)
