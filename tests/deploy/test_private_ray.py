"""Checks that the installed Ray still has each internal that deploy/ray/private.py relies on.

Nothing here starts Ray or opens a socket. After an upgrade of Ray, each failure names what moved.
"""

import ast
import inspect
import io
import os
import pickle
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import ray

import deploy
from cluster.config.settings import Settings
from deploy import app
from deploy.ray import private, scaling, start

RAY = Path(ray.__file__).parent
DEPLOY = Path(deploy.__file__).parent
DOCUMENTED_VARIABLES = {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN"}

# Each callable, with the parameters that Baton passes to it.
CALLABLES = {
    "ray.experimental.internal_kv:_internal_kv_get": "key namespace",
    "ray.experimental.internal_kv:_internal_kv_put": "key value overwrite namespace",
    "ray.experimental.internal_kv:_internal_kv_del": "key namespace",
    "ray.experimental.internal_kv:_internal_kv_list": "prefix namespace",
    "ray._private.node:Node.kill_log_monitor": "self check_alive",
    "ray.util:get_node_ip_address": "",
    "ray._private.state:available_resources_per_node": "",
    "ray._private.state:state.get_max_resources_from_cluster_config": "",
    "ray.serve.context:_get_global_client": "raise_if_no_controller_running",
    "ray.serve._private.client:ServeControllerClient.get_serve_details": "self",
    "ray.serve._private.client:ServeControllerClient.get_deployment_info": "self name app_name",
    "ray.serve._private.client:ServeControllerClient.shutdown_async": "self timeout_s",
    "ray.serve._private.controller:ServeController.get_deployment_status": "self name app_name",
    "ray.serve:RunTarget": "target name route_prefix logging_config",
    "ray.serve:run_many": "targets wait_for_applications_running",
    "ray.serve._private.replica:add_port_to_grpc_server": "server address",
}
# Each variable, name or message, with the file of Ray that reads or writes it.
TEXTS = {
    "RAY_USAGE_STATS_ENABLED": "_common/usage/usage_constants.py",
    "RAY_USAGE_STATS_REPORT_URL": "_common/usage/usage_lib.py",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "_private/ray_constants.py",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "_private/ray_constants.py",
    "RAY_worker_niceness": "_private/ray_constants.py",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "serve/_private/constants.py",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "serve/_private/constants.py",
    "REPORTER_UPDATE_INTERVAL_MS": "dashboard/modules/reporter/reporter_consts.py",
    # Ray's C++ core reads the variables that are in lower case.
    **{name: "_raylet.so" for name in private.QUIET if not name.isupper()},
    "_global_node = ": "_private/worker.py",
    "RAY_gcs_server_port_wait_time_s": "_private/node.py",
    "RAY_gcs_server_request_timeout_seconds": "_private/ray_constants.py",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "_private/accelerators/nvidia_gpu.py",
    f"~/{private.BOOTSTRAP_FILE}": "dashboard/modules/usage_stats/usage_stats_head.py",
    private.NOT_A_NODE_MESSAGE: "_private/services.py",
    private.SLOW_SCHEDULING_MESSAGE: "serve/_private/deployment_state.py",
    private.FAILED_START_MESSAGE: "serve/_private/deployment_state.py",
    '"_temp_dir"': "_private/worker.py",
    '"session_dir":': "_private/node.py",
    "self.address_info =": "_private/worker.py",
    '= add_port_to_grpc_server(self._server, "[::]:0")': "serve/_private/replica.py",
    "start_time_ms = curr_deployment_info.start_time_ms": "serve/_private/deployment_state.py",
    "__serve_build_asgi_app__": "serve/_private/replica.py",
}


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    """Many of Ray's functions start Ray if it is not running, and would do so without `isolate`."""
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("something tried to start Ray"))


def moved(what):
    return f"Ray {ray.__version__} no longer has {what}: update deploy/ray/private.py"


def resolve(name):
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(moved(name), pytrace=False)


def imports_from_ray(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "ray":
            yield from (f"{node.module}:{alias.name}" for alias in node.names)


@pytest.mark.parametrize("name", CALLABLES)
def test_ray_still_has_the_callable(name):
    lost = set(CALLABLES[name].split()) - inspect.signature(resolve(name)).parameters.keys()
    assert not lost, moved(f"the parameters {sorted(lost)} of {name}")


@pytest.mark.parametrize("name", sorted(set(imports_from_ray(Path(private.__file__)))))
def test_ray_still_has_the_import(name):
    module, _, attribute = name.partition(":")
    assert hasattr(resolve(module), attribute) or resolve(f"{module}.{attribute}")


@pytest.mark.parametrize("text", TEXTS)
def test_rays_source_still_has_the_text(text):
    path = RAY / TEXTS[text]
    found = path.is_file() and text.encode() in path.read_bytes()
    assert found, moved(f"{text!r} in {TEXTS[text]}")


def test_every_variable_that_baton_sets_is_checked_above():
    assert set(re.findall(r'"(RAY_\w+)"', Path(private.__file__).read_text())) <= TEXTS.keys()


def test_ray_still_uses_the_same_names():
    assert resolve("ray._common.constants:HEAD_NODE_RESOURCE_NAME") == private.HEAD_NODE, moved("HEAD_NODE")
    assert resolve("ray._common.constants:NODE_ID_PREFIX") == "node:", moved("a resource for each node")
    latest = resolve("ray._private.ray_constants:SESSION_LATEST")
    assert private.logs_in_temp_dir(Path()) == Path(latest, "logs"), moved("session_latest")
    for agent in ("DASHBOARD_AGENT", "RUNTIME_ENV_AGENT"):
        title = resolve(f"ray._private.ray_constants:AGENT_PROCESS_TYPE_{agent}")
        assert private.AGENT_COMMAND.search(title), moved(f"the process title of {agent}")


def test_the_bootstrap_file_still_spares_the_metadata_calls(tmp_path, monkeypatch):
    usage = resolve("ray._common.usage.usage_lib")
    monkeypatch.setattr(usage, "requests", None)  # Whatever Ray now does, it has nothing to call out with.
    monkeypatch.setattr(usage, "get_cloud_from_metadata_requests", lambda: "asked the metadata addresses")
    monkeypatch.setattr(os, "environ", {})
    start.isolate(tmp_path)
    assert (private.NO_USAGE_REPORTS | private.LOOPBACK_BY_DEFAULT).items() <= os.environ.items()
    report = usage.get_cluster_config_to_report(str(Path.home() / private.BOOTSTRAP_FILE))
    assert (Path.home(), report.cloud_provider) == (tmp_path, "local"), moved("its use of the bootstrap file")


def test_a_replicas_port_is_bound_to_the_address_given(monkeypatch):
    replica, bound = resolve("ray.serve._private.replica"), []
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda *arguments: bound.append(arguments))
    private.bind_replica_port_to("127.0.0.1:0")
    replica.add_port_to_grpc_server("server", "[::]:0")
    assert bound == [("server", "127.0.0.1:0")]
    source = inspect.getsource(replica)
    ways = source.count("add_port_to_grpc_server("), re.findall(r"add_(?:in)?secure_port\(", source)
    assert ways == (1, []), moved("just one way for a replica to open a port")


def test_only_a_change_that_no_rollout_can_apply_gives_the_deployments_a_new_version():
    def versions(**arguments):
        application = app.build({"device": "cpu"} | arguments)
        built = resolve("ray.serve._private.build_app:build_app")(application, name="baton")
        deploy_args = resolve("ray.serve._private.deploy_utils:get_deploy_args")
        for deployment in built.deployments:
            config = deployment._deployment_config
            deploy_args(
                deployment.name, deployment._replica_config, deployment_config=config, version="Serve's"
            )
        return {deployment._deployment_config.version for deployment in built.deployments}

    with mock.patch.object(ray, "get_runtime_context"):
        (first,) = versions(model="a")
        assert versions(model="b", dtype="float16", max_model_len=99) == {first}
        assert versions(model="a", max_queue=7) != {first}, moved("the way that it sets a version")


def test_a_deployment_that_serve_gave_up_gets_a_new_launch_which_later_builds_keep(monkeypatch):
    common, statuses, keys = resolve("ray.serve._private.common"), {}, [b"app\nsame\ndeployed"]
    client = mock.Mock()
    client._controller.get_deployment_status.remote = lambda name, app_name: statuses.get((app_name, name))
    monkeypatch.setattr("ray.serve.context._get_global_client", lambda **_: client)
    monkeypatch.setattr(ray, "get", lambda stored: stored)
    applications = {"other": mock.Mock(deployments={"decode": None}), "app": mock.Mock(deployments={})}
    monkeypatch.setattr(private, "serve_details", lambda: mock.Mock(applications=applications))
    monkeypatch.setattr(
        scaling._store, "keys_with_prefix", lambda prefix: [k for k in keys if k.startswith(prefix.encode())]
    )

    def launch_after(app_name, status, trigger):
        info = common.DeploymentStatusInfo(
            "decode", common.DeploymentStatus(status), common.DeploymentStatusTrigger(trigger)
        )
        statuses[app_name, "decode"] = info.to_proto().SerializeToString()
        return scaling.relaunch_if_failed("same", ["router", "decode"])

    keys.append(b"other\nsame\ndeployed")
    assert launch_after("other", "DEPLOY_FAILED", "REPLICA_STARTUP_FAILED") == "same"
    assert launch_after("app", "UNHEALTHY", "REPLICA_STARTUP_FAILED") == "same"
    second = launch_after("app", "DEPLOY_FAILED", "REPLICA_STARTUP_FAILED")
    assert second != "same"
    keys[0] = f"app\n{second}\ndeployed".encode()
    assert launch_after("app", "HEALTHY", "CONFIG_UPDATE_COMPLETED") == second


def test_ray_is_not_imported_before_its_environment_is_set():
    code = "import sys, deploy.local.announcer, deploy.ray.start; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=DEPLOY.parent).returncode == 0


def test_the_autoscaling_policy_loads_in_a_controller_without_baton():
    class WithoutBaton(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.split(".")[0] not in ("cluster", "deploy", "protos"), f"it needs {module}.{name}"
            assert name != "subimport", "it refers to a whole module"
            return super().find_class(module, name)

    policy = scaling.pool_options("decode", Settings(), "launch")["autoscaling_config"].policy
    assert (
        WithoutBaton(io.BytesIO(policy.get_serialized_policy_def())).load().__name__ == "FollowControlPlane"
    )


def test_no_other_module_uses_rays_internals():
    for path in set(DEPLOY.rglob("*.py")) - {Path(private.__file__)}:
        source = path.read_text()
        found = [name for name in imports_from_ray(path) if re.search(r"[.:]_|experimental", name)]
        found += re.findall(r"\b(?:ray|serve)(?:\.\w+)*\.(?:_\w+|experimental)", source)
        found += set(re.findall(r"\bRAY_\w+", source)) - DOCUMENTED_VARIABLES
        assert not found, f"move these from {path.name} to deploy/ray/private.py"


@pytest.mark.parametrize(("gpus", "age_s", "placed"), [(2, 10, True), (1, 10, False), (2, 100, False)])
def test_a_replica_that_is_slow_to_start_on_the_last_gpu_is_not_short_of_one(gpus, age_s, placed):
    from deploy.ray import scaling

    replicas = [SimpleNamespace(node_id=node, start_time_s=0) for node in ("node", None)]
    pool = SimpleNamespace(replicas=replicas, required_resources={"GPU": 1, "CPU": 0})
    assert scaling.may_be_placed(pool, [pool], {"GPU": gpus}, [{"GPU": 0}], now=age_s) == placed
