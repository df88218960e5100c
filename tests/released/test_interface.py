"""The commands, routes, metrics, protos, stubs and paths of the release."""

import importlib
import json
import pkgutil
from contextlib import suppress

import grpc
import pytest

from tests.released import ROOT, STORED, surface
from tests.router.api.harness import serving
from tests.support.tokenizers import EOS

# The docs tell users to pass, copy or compile these.
PATHS = [
    "deploy/Dockerfile",
    "deploy/configs/laptop.yaml",
    "deploy/configs/one-node-70b.yaml",
    "deploy/configs/serve-70b.yaml",
    "deploy/configs/several-nodes-70b.yaml",
    "deploy/kubernetes/rayservice.yaml",
    "deploy/launcher/cluster.yaml",
    "deploy/monitoring/alerts.yml",
    "deploy/monitoring/dashboard.json",
    "deploy/monitoring/prometheus.yml",
    "protos/admin.proto",
    "protos/inference.proto",
]
BODIES = {
    "/v1/completions": {"prompt": "hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}]},
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [1]},
}


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text())


def assert_kept(name, today):
    released = stored(name)
    assert {key: today.get(key, "gone") for key in released} == released


def test_every_command_keeps_its_flags_and_their_defaults():
    assert_kept("commands", surface.commands())


def test_no_command_gains_a_required_flag():
    def command_of(name):
        return name.partition(" --")[0].partition(" argument")[0]

    released = stored("commands")
    added = [
        name for name, facts in surface.commands().items() if "required" in facts and name not in released
    ]
    assert set(map(command_of, added)).isdisjoint(map(command_of, released)), added


def test_the_public_protos_keep_their_numbers_types_and_methods():
    assert_kept("protos", surface.protos())


async def test_every_metric_keeps_its_type_labels_and_buckets():
    assert_kept("metrics", await surface.metrics())


def test_the_stubs_keep_their_names():
    for module, names in stored("stubs").items():
        assert set(names.split()) - set(dir(importlib.import_module(module))) == set()


async def test_every_route_and_grpc_method_answers():
    async with serving() as server:
        server.backend.play([EOS])
        for route in stored("routes"):
            method, path = route.replace("{name:path}", "org/tiny").split()
            async with server.http.request(method, path, json=BODIES.get(path)) as response:
                assert response.status == 200, route
        for method in (name for name in stored("protos") if name.startswith("/")):
            call = server.channel.unary_stream(method)(b"")
            with suppress(
                grpc.RpcError
            ):  # Some methods refuse an empty request, which shows that they exist.
                while await call.read() is not grpc.aio.EOF:
                    pass
            assert await call.code() != grpc.StatusCode.UNIMPLEMENTED, method


@pytest.mark.parametrize("name", ["deploy.app:build", "deploy.cli.main:main"])
def test_the_entry_point_is_where_configs_and_scripts_look(name):
    assert callable(pkgutil.resolve_name(name))


def test_the_files_that_the_docs_name_are_there():
    assert [path for path in PATHS if not (ROOT / path).is_file()] == []
