"""How `baton serve` refuses to start, and how it ends. Each test that gets as far as Ray ends that Ray."""

import os
import shutil
import signal
import socket
import time

import pytest

from tests.end_to_end.declared import ENDLESS
from tests.support.checkpoints import LLAMA_70B, config_folder
from tests.support.live import Live, eventually, greedy, survivors


def refusal(*arguments):
    """The one line with which `baton serve` gives up."""
    cluster = Live(*arguments)
    assert cluster.wait() == 1
    complaints = [line for line in cluster.output if line.startswith("baton: ")]
    assert complaints == cluster.output[-1:]
    assert not any("Traceback" in line for line in cluster.output)
    return complaints[0]


def test_a_wrong_model_name(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "nobody/no-such-model" in refusal("nobody/no-such-model")
    assert "./no/such/folder" in refusal("./no/such/folder")


def test_a_busy_port(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} of 127.0.0.1: Address already in use" in refusal(tiny_model, "--grpc-port", port)


def test_too_little_memory_is_found_before_any_weights_are_fetched(tmp_path):
    folder = config_folder(tmp_path, LLAMA_70B | {"num_hidden_layers": 8000})
    assert "memory" in refusal(folder, "--device", "cpu")


def test_an_architecture_that_is_not_implemented(tmp_path):
    assert "mamba" in refusal(config_folder(tmp_path, {"model_type": "mamba"}))


def test_weights_that_a_worker_cannot_load(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "broken")
    os.truncate(folder / "model.safetensors", 5000)
    assert "model.safetensors" in refusal(folder)


def test_sigterm_lets_a_stream_finish_and_leaves_nothing(tiny_model):
    # The decode worker stays at TP 1, so that the stream ends well within the grace period.
    with Live(tiny_model, "--prefill-tp", 2, "--disaggregate", "always") as cluster:
        assert [worker["tp"] for worker in cluster.workers()] == [2, 1]
        processes = cluster.processes()
        stream = cluster.grpc.Generate(greedy([1], 1000))
        first = next(stream)
        cluster.process.terminate()
        assert len(first.token_ids) + sum(len(message.token_ids) for message in stream) == 1000
        assert cluster.wait() == 0
        assert survivors(processes) == []


@pytest.mark.long
def test_a_longer_grace_outlasts_every_other_limit_on_stopping(long_context_model):
    flags = ["--shutdown-grace", 600, "--kv-tokens", 2 * ENDLESS, "--disaggregate", "always"]
    with Live(long_context_model, *flags) as cluster:
        processes = cluster.processes()
        stream, _, _ = cluster.begin_decoding(greedy([1], ENDLESS))
        cluster.process.terminate()
        end = time.monotonic() + 40  # A leaving worker gets 30 s by default, and Serve waits as long.
        while time.monotonic() < end:
            next(stream)
        stream.cancel()
        assert cluster.wait() == 0, "it does not wait out the grace period once no request is left"
        assert survivors(processes) == []


@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_an_end_while_it_loads_leaves_nothing(tiny_model, how):
    cluster = Live(tiny_model)
    cluster.wait_for_line("is loading the model")
    processes = cluster.processes()
    cluster.process.send_signal(how)
    assert cluster.process.wait(60) == (0 if how == signal.SIGINT else -how)
    eventually(lambda: not survivors(processes))
    cluster.wait()
