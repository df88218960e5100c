import socket
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
import trustme

from cluster.config.settings import DEFAULT_MODEL, Settings
from cluster.errors import SetupError
from deploy.local import preflight
from deploy.local.preflight import prepare, prepare_to_join
from deploy.ray.interfaces import address_on
from loadgen.clients.local_cluster import free_ports
from protos.control_pb2 import Assignment
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fake_driver import install_driver, install_torch
from workers.process import slot
from workers.process.ranks import Placement


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Prepares to join a port that only listens, from a folder with a template and TLS files."""
    monkeypatch.chdir(tmp_path)
    own, other = (trustme.CA().issue_cert("localhost") for _ in range(2))
    own.cert_chain_pems[0].write_to_path("cert.pem")
    own.private_key_pem.write_to_path("key.pem")
    other.private_key_pem.write_to_path("other.pem")
    Path("chat.jinja").write_text("{{ messages[0].content }}")
    with socket.create_server(("127.0.0.1", 0)) as head:

        def prepare_here(address=None, **settings):
            ports = dict(zip(("http_port", "grpc_port"), free_ports(2), strict=True))
            return prepare_to_join(
                Settings(**ports, **settings), address or f"127.0.0.1:{head.getsockname()[1]}"
            )

        yield prepare_here


def test_files_become_absolute_and_a_model_id_is_left_for_each_node(join, tmp_path, fetched):
    settings = join(chat_template="chat.jinja", tls_cert="cert.pem", tls_key="key.pem")
    paths = settings.chat_template, settings.tls_cert, settings.tls_key
    assert paths == tuple(str(tmp_path / name) for name in ("chat.jinja", "cert.pem", "key.pem"))
    assert (settings.model, fetched) == (DEFAULT_MODEL, ["config"])


@pytest.mark.slow
def test_a_model_folder_keeps_the_name_that_it_was_given(join, tmp_path):
    tiny_checkpoint(tmp_path)
    settings = join(model=".")
    assert (settings.model, settings.model_name) == (str(tmp_path), ".")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"chat_template": "missing.jinja"}, "cannot read --chat-template"),
        ({"tls_cert": "cert.pem", "tls_key": "other.pem"}, "--tls-key .*other.pem"),
        ({"tls_cert": "missing.pem", "tls_key": "key.pem"}, "No such file"),
        ({"interface": "nothing0"}, "--interface nothing0: .* only .*lo"),
        ({"address": "ray://127.0.0.1:1"}, "must be auto, or HOST:PORT"),
        ({"address": "127.0.0.1"}, "must be auto, or HOST:PORT"),
        ({"address": "127.0.0.1:99999"}, "must be auto, or HOST:PORT"),
    ],
)
def test_refusals(join, settings, complaint):
    with pytest.raises(SetupError, match=complaint):
        join(**settings)


def test_an_address_at_which_nothing_listens(join):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match=r"cannot reach Ray at 127\.0\.0\.1:\d+: Connection refused"):
            join(f"127.0.0.1:{closed.getsockname()[1]}")


@pytest.fixture
def fetched(monkeypatch):
    """Stands in for the hub and the model's check, and lists what was asked of them."""
    asked = []
    monkeypatch.setattr(preflight, "check_model", lambda *_, **__: asked.append("config"))
    monkeypatch.setattr(preflight, "fetch_model", lambda *_, **__: asked.append("weights") or Path())
    return asked


def start(warn=pytest.fail, **settings):
    return prepare(
        Settings(**dict(zip(("http_port", "grpc_port"), free_ports(2), strict=True)), **settings), warn
    )


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_driver_that_is_too_old_is_refused_before_any_download(tmp_path, monkeypatch, fetched, device):
    install_driver(tmp_path, monkeypatch, cuda=12040)
    install_torch(monkeypatch, "2.11.0", cuda="13.0")
    with pytest.raises(SetupError, match=r"pip install torch==2\.11\.0\+cu126 "):
        start(device=device)
    assert fetched == []
    assert not start(device="cpu")[1].cuda


def test_a_gpu_that_torch_ignores_is_a_warning_unless_cuda_was_asked_for(tmp_path, monkeypatch, fetched):
    install_driver(tmp_path, monkeypatch)
    install_torch(monkeypatch, "2.13.0+cpu", cuda=None)
    with pytest.raises(SetupError, match="built without CUDA"):
        start(device="cuda")
    warnings = []
    settings, devices, _ = start(warnings.append)
    assert (devices.cuda, list(settings.pools)) == (False, ["prefill", "decode"])
    assert ["will run on the CPU" in line and "+cu130" in line for line in warnings] == [True]


def test_a_machine_with_one_gpu_starts_one_colocated_worker(tmp_path, monkeypatch, fetched):
    install_driver(tmp_path, monkeypatch)
    install_torch(monkeypatch, "2.11.0", cuda="13.0")
    settings, devices, gpus = start()
    assert (settings.pools, devices.cuda, gpus) == ({"colocated": 1}, True, 1)
    assert fetched == ["config", "weights"]


def test_the_node_that_joins_a_cluster_needs_no_working_driver(tmp_path, monkeypatch, fetched, join):
    install_driver(tmp_path, monkeypatch, cuda=11080)
    assert join(device="cuda").device == "cuda"


async def test_a_worker_checks_its_own_nodes_driver_before_it_downloads(tmp_path, monkeypatch):
    install_driver(tmp_path, monkeypatch, cuda=12040)
    install_torch(monkeypatch, "2.11.0", cuda="13.0")
    monkeypatch.setattr(slot, "fetch_generation", lambda *_, **__: pytest.fail("it began the download"))
    control = AsyncMock(**{"assign.return_value": Assignment(serving=True)})
    place = slot.WorkerSlot("decode", Settings(), Placement("127.0.0.1", ["cuda:0"], sharers=1), control)
    with pytest.raises(SetupError, match=r"pip install torch==2\.11\.0\+cu126 "):
        await place.start()


def test_an_interface_gives_its_address():
    assert address_on(socket.if_indextoname(1)) == "127.0.0.1"
