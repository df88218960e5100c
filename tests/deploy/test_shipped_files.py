"""The configs, the Kubernetes manifest and the launcher file, each against the schema of what reads it.

Nothing here starts Ray or runs its launcher.
"""

import importlib.resources
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray
import yaml
from packaging.requirements import Requirement
from packaging.version import Version
from ray.serve._private.build_app import build_app
from ray.serve.schema import ServeDeploySchema

import deploy
from cluster.config.file import read_config
from cluster.config.parsing import parse_settings
from cluster.errors import SetupError
from cluster.model import memory
from deploy import app
from deploy.cli.fit import WorkerFit
from deploy.ray import private
from loadgen.simulation.cost.cards import CARDS
from router.inputs.validation import MAX_BODY_BYTES
from tests.support.checkpoints import LLAMA_70B, config_folder
from workers.models.loader import read_supported_spec
from workers.process.driver import Gpus

DEPLOY = Path(deploy.__file__).parent
PROJECT = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
LAUNCHER = yaml.safe_load((DEPLOY / "launcher/cluster.yaml").read_text())
KUBERNETES = "1.34"
CLAIM, SERVICE = yaml.safe_load_all((DEPLOY / "kubernetes/rayservice.yaml").read_text())
CLUSTER = SERVICE["spec"]["rayClusterConfig"]
SERVE_CONFIGS = {
    "serve-70b.yaml": yaml.safe_load((DEPLOY / "configs/serve-70b.yaml").read_text()),
    "rayservice.yaml": yaml.safe_load(SERVICE["spec"]["serveConfigV2"]),
}


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    """Many of Ray's functions start Ray if it is not running, and would do so without `isolate`."""
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("something tried to start Ray"))


def settings_of(name):
    if name in SERVE_CONFIGS:
        return parse_settings(SERVE_CONFIGS[name]["applications"][0]["args"])
    return parse_settings(read_config(DEPLOY / "configs" / name))


def deployments(args):
    built = build_app(app.build(args), name="baton", make_deployment_handle=lambda *_: None)
    return {deployment.name: deployment for deployment in built.deployments}


def test_the_laptop_config():
    assert settings_of("laptop.yaml").bounds == {"prefill": (1, 1), "decode": (1, 2)}


@pytest.mark.parametrize(
    ("name", "fewest_gpus", "most_gpus"),
    [
        ("one-node-70b.yaml", 8, 8),
        ("several-nodes-70b.yaml", 12, 24),
        ("serve-70b.yaml", 12, 24),
        ("rayservice.yaml", 8, 24),
    ],
)
def test_each_70b_worker_has_room_for_its_context_on_h100s(tmp_path, name, fewest_gpus, most_gpus):
    settings, folder = settings_of(name), config_folder(tmp_path, LLAMA_70B)
    spec = read_supported_spec(folder, settings.quantization, settings.kv_cache_dtype, on_gpu=True)
    gpus = [[settings.tp_of(role) * size for size in bounds] for role, bounds in settings.bounds.items()]
    assert [sum(ends) for ends in zip(*gpus, strict=True)] == [fewest_gpus, most_gpus]
    for role in settings.pools:
        limits = memory.limits_of(settings, role, spec, gpu=True)
        plan = WorkerFit(spec, CARDS["h100"].memory_bytes, settings.tp_of(role), "auto", limits)
        assert plan.kv_tokens >= settings.max_model_len


@pytest.mark.parametrize("name", SERVE_CONFIGS)
def test_serve_accepts_its_configs(name):
    config = SERVE_CONFIGS[name]
    parsed = ServeDeploySchema.model_validate(config, extra="forbid")
    assert len(parsed.grpc_options.grpc_servicer_functions) == 1
    (application,) = parsed.applications
    assert application.import_path == f"{app.__name__}:{app.build.__name__}"
    built = deployments(application.args)
    assert {override.name for override in application.deployments} <= built.keys()
    assert [built[role].ray_actor_options["num_gpus"] for role in ("prefill", "decode")] == [1, 2]


@pytest.mark.parametrize(
    ("args", "on_the_head"),
    [
        ({}, True),
        ({"routers": 2}, False),
        ({"routers": 2, "http_port": 8100}, True),
        ({"routers": 2, "http_port": 8100, "host": "0.0.0.0"}, False),
    ],
)
def test_routers_leave_the_head_only_if_they_can_be_reached_elsewhere(args, on_the_head):
    router = deployments({"device": "cpu", **args})[app.ROUTER]
    assert (private.HEAD_NODE in router.ray_actor_options["resources"]) == on_the_head


def test_the_builder_gives_a_cluster_with_one_gpu_one_colocated_worker(monkeypatch):
    monkeypatch.setattr(app, "local_gpus", lambda _: Gpus(1))
    built = deployments({})
    assert built.keys() == {app.CONTROL_PLANE, app.ROUTER, "colocated"}
    assert built["colocated"].ray_actor_options["num_gpus"] == 1


@pytest.mark.parametrize("args", [{"ray_address": "h:1"}, {"tls_cert": "c", "tls_key": "k"}])
def test_the_builder_refuses_what_it_would_ignore(args):
    with pytest.raises(SetupError, match=min(args)):
        app.build(args)


def test_kubernetes_accepts_the_claim_and_the_pods():
    """KubeRay's own fields, around the pods, are not checked: no package holds its schema."""
    kubernetes_validate.validate(CLAIM, KUBERNETES, strict=True)
    for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]):
        pod = group["template"]
        kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod", **pod}, KUBERNETES, strict=True)
        (container,) = pod["spec"]["containers"]
        assert {m["name"] for m in container["volumeMounts"]} == {v["name"] for v in pod["spec"]["volumes"]}
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        config = SERVE_CONFIGS["rayservice.yaml"]
        assert (ports["serve"], ports["serve-grpc"]) == (
            config["http_options"]["port"],
            config["grpc_options"]["port"],
        )


def test_the_image_and_the_manifest_name_one_ray_that_baton_supports():
    (version,) = re.findall(r"ARG RAY_VERSION=(.*)", DOCKERFILE)
    assert CLUSTER["rayVersion"] == version
    (needed,) = (r for r in map(Requirement, PROJECT["dependencies"]) if r.name == "ray")
    assert version in needed.specifier
    major, minor, *_ = Version(ray.__version__).release
    assert f"{major}.{minor + 1}.0" not in needed.specifier, "cap Ray at the minor version that is tested"


def test_the_launcher_and_the_manifest_take_their_ray_from_this_releases_image():
    groups = CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]
    images = {group["template"]["spec"]["containers"][0]["image"] for group in groups}
    assert images == {LAUNCHER["docker"]["image"]} == {f"registry.example.com/baton:{PROJECT['version']}"}


def test_the_image_keeps_ray_from_calling_out():
    assert f"echo '{private.BOOTSTRAP_TEXT.strip()}' > /home/baton/{private.BOOTSTRAP_FILE}" in DOCKERFILE
    variables = {name: value.strip('"') for name, value in re.findall(r"(RAY_\w+)=(\S+)", DOCKERFILE)}
    assert (private.NO_USAGE_REPORTS | private.NORMAL_PRIORITY).items() <= variables.items()


def test_the_image_tells_the_launcher_its_home_and_limits_serves_grpc_proxy():
    """The launcher mounts `~/.ray/auth_token` under the image's HOME, and takes /root if there is none."""
    variables = dict(
        re.findall(r"(\w+)=(\S+)", "".join(re.findall(r"^ENV (?:.*\\\n)*.*\n", DOCKERFILE, re.M)))
    )
    assert f"WORKDIR {variables['HOME']}\n" in DOCKERFILE
    code = "from ray.serve._private.constants import DEFAULT_GRPC_SERVER_OPTIONS as o; print(o)"
    limit = {name: value for name, value in variables.items() if name.startswith("RAY_SERVE")}
    options = subprocess.check_output([sys.executable, "-c", code], env=os.environ | limit, text=True)
    assert f"('grpc.max_receive_message_length', {MAX_BODY_BYTES})" in options


def test_the_image_finds_the_driver_where_gke_mounts_it():
    assert re.search(r"^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", DOCKERFILE, re.MULTILINE)


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads((importlib.resources.files(ray) / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(LAUNCHER, schema)
