"""Everything that Baton needs from Ray beyond its stable, documented API.

A minor release of Ray may move any of this, which is why pyproject.toml caps the version. Before raising the
cap, run tests/deploy/test_private_ray.py: it names each thing that has moved.

Ray reads its environment when it is imported, and `start.py` sets that environment from this module. So Ray
is imported here only inside functions.
"""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application, Deployment
    from ray.serve.schema import LoggingConfig, ServeInstanceDetails

# Even with usage statistics off, Ray asks cloud metadata addresses what machine it is on, unless it finds
# this file in its home folder.
BOOTSTRAP_FILE, BOOTSTRAP_TEXT = "ray_bootstrap_config.yaml", "provider: {type: local}\n"
NO_USAGE_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Otherwise `ray start` would report that its statistics are off.
}
# Despite the name, this works on Linux too: a node that is given no address takes loopback, and does not look
# for a public route.
LOOPBACK_BY_DEFAULT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Under `uv run`, Ray would otherwise copy the working directory.
NO_UV_RUNTIME_ENV = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Ray lowers the priority of its workers, so any other program would get the CPU before the model.
NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}
# An embedded Ray shares the cores with the model, and a step waits for any thread that loses its core. So Ray
# gathers none of its own metrics and events, which nothing reads there, and polls less often.
QUIET = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_enable_timeline": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_ray_syncer_message_refresh_interval_ms": "30000",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_object_manager_timer_freq_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_kill_idle_workers_interval_ms": "1000",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_debug_dump_period_milliseconds": "600000",
}
# Ray would take minutes to give up joining: first on connecting, then on finding a node on this machine.
QUICK_JOIN_FAILURE = {"RAY_gcs_server_port_wait_time_s": "2", "RAY_gcs_server_request_timeout_seconds": "15"}
# NCCL is reported to hang on NVSwitch machines when processes see different GPUs, so Ray must hide none.
ALL_GPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}

# Only the head node has this resource.
HEAD_NODE = "node:__internal_head__"
# Matches the command lines of Ray's dashboard agent and runtime-env agent.
AGENT_COMMAND = re.compile(r"^ray::\w+Agent|ray/dashboard/agent\.py|ray/_private/runtime_env/agent/")

# Ray reports these conditions only in the text of its messages.
NOT_A_NODE_MESSAGE = "No node info found"
SLOW_SCHEDULING_MESSAGE = "to be scheduled"
SLOW_START_MESSAGE = "timed out during startup"
FAILED_START_MESSAGE = "failed to start"


class KeyValueStore:
    """One namespace of the store in Ray's GCS, which outlives any replica.

    Each operation is a `partial` of Ray's own function, so it can be pickled for a process without Baton.
    """

    def __init__(self, namespace: str) -> None:
        from ray.experimental import internal_kv

        self.get = partial(internal_kv._internal_kv_get, namespace=namespace)
        self.put = partial(internal_kv._internal_kv_put, namespace=namespace)
        self.delete = partial(internal_kv._internal_kv_del, namespace=namespace)
        self.keys_with_prefix = partial(internal_kv._internal_kv_list, namespace=namespace)


def end_log_monitor() -> None:
    """It polls every log file ten times a second, to forward lines that Baton does not ask for."""
    from ray._private import worker

    node: Any = worker._global_node
    node.kill_log_monitor(check_alive=False)


def temp_dir_option(folder: Path) -> dict[str, Any]:
    """The argument of `ray.init` that puts Ray's sockets and logs in `folder`."""
    return {"_temp_dir": str(folder)}


def logs_in_temp_dir(folder: Path) -> Path:
    return folder / "session_latest" / "logs"


def logs_of_joined_node(context: object) -> Path:
    """`context` is what `ray.init` returned."""
    return Path(context.address_info["session_dir"]) / "logs"  # type: ignore[attr-defined]


def node_address() -> str:
    """The address by which Ray knows this node."""
    from ray.util import get_node_ip_address

    return get_node_ip_address()


def this_node() -> str:
    """A resource that only this node has."""
    return f"node:{node_address()}"


def free_resources_by_node() -> list[dict[str, float]]:
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def autoscaler_limits() -> dict[str, int]:
    """The most of each resource that Ray's autoscaler may provide. It is empty if there is no autoscaler."""
    from ray._private.state import state

    return state.get_max_resources_from_cluster_config() or {}


def serve_is_running() -> bool:
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False) is not None


def serve_details() -> "ServeInstanceDetails":
    """Unlike `serve.status`, this tells what each replica needs and where it runs."""
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeInstanceDetails

    client = _get_global_client()
    assert client
    return ServeInstanceDetails(**client.get_serve_details())


def run_without_waiting(application: "Application", name: str, logging_config: "LoggingConfig") -> None:
    """Like `serve.run` with no route prefix, but returns before the replicas have started."""
    from ray.serve import RunTarget, run_many

    target = RunTarget(application, name, route_prefix=None, logging_config=logging_config)
    run_many([target], wait_for_applications_running=False)


async def shut_serve_down(timeout_s: float) -> None:
    """`serve.shutdown_async` would stop waiting after 30 s, whatever the replicas' grace period."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client
    await client.shutdown_async(timeout_s)


def pin_version(deployment: "Deployment", version: str) -> None:
    """Makes Serve restart the deployment's replicas only when `version` or their actor options change.

    Serve would give it a hash of the config's `args` as its version, and so restart every replica for a new
    model. It has no setting for this, so the deployment's config is made to ignore that assignment.
    """
    config = deployment._deployment_config

    class Pinned(type(config)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, version if name == "version" else value)

    object.__setattr__(config, "__class__", Pinned)


def deployed_at_ms(app_name: str, deployment_name: str) -> int:
    """When the deployment was created. Deploying over it keeps this time, and deleting it does not."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client
    return client.get_deployment_info(deployment_name, app_name)[0].start_time_ms


def serve_gave_up_on(app_name: str, deployment_name: str) -> bool:
    """Whether too many of its first starts failed. Unlike `serve.status`, this answers during a build."""
    import ray
    from ray.serve._private.common import DeploymentStatusInfo, DeploymentStatusInfoProto
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    if not (stored := ray.get(client._controller.get_deployment_status.remote(deployment_name, app_name))):
        return False
    info = DeploymentStatusInfo.from_proto(DeploymentStatusInfoProto.FromString(stored))
    return (info.status, info.status_trigger) == ("DEPLOY_FAILED", "REPLICA_STARTUP_FAILED")


def bind_replica_port_to(address: str) -> None:
    """Call this once, in a replica's constructor.

    After the constructor, Serve opens a port for calls from other deployments. It listens on every interface
    and has no setting for the address, so this patches the function that binds it. If Serve no longer has
    that function, the import fails and the replica does not start.
    """
    from ray.serve._private import replica
    from ray.serve._private.replica import add_port_to_grpc_server

    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)
