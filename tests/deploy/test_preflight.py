import socket
from pathlib import Path

import pytest
import trustme

from cluster.config.settings import DEFAULT_MODEL, Settings
from cluster.errors import SetupError
from deploy.local.preflight import prepare_to_join
from deploy.ray.interfaces import address_on
from loadgen.clients.local_cluster import free_ports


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

        def prepare(address=None, **settings):
            ports = dict(zip(("http_port", "grpc_port"), free_ports(2), strict=True))
            return prepare_to_join(
                Settings(**ports, **settings), address or f"127.0.0.1:{head.getsockname()[1]}"
            )

        yield prepare


@pytest.mark.slow
def test_files_become_absolute_and_a_model_id_is_left_for_each_node(join, tmp_path):
    settings = join(chat_template="chat.jinja", tls_cert="cert.pem", tls_key="key.pem")
    paths = settings.chat_template, settings.tls_cert, settings.tls_key
    assert paths == tuple(str(tmp_path / name) for name in ("chat.jinja", "cert.pem", "key.pem"))
    assert settings.model == DEFAULT_MODEL


@pytest.mark.slow
def test_a_model_folder_keeps_the_name_that_it_was_given(join, tmp_path):
    config = '{"model_type": "llama", "vocab_size": 9, "hidden_size": 64, "intermediate_size": 64, '
    config += '"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}'
    Path("config.json").write_text(config)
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


def test_an_interface_gives_its_address():
    assert address_on(socket.if_indextoname(1)) == "127.0.0.1"
