"""The client commands, run as a user runs them, against real listeners over a fake backend."""

import asyncio
import json
import os
import pty
import signal
import socket
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

import pytest

from cluster.errors import BatonError, Unavailable
from cluster.requests import Sampling
from deploy.cli.connection import Endpoint
from router.service import Service
from tests.router.api.harness import PATIENCE_S, serving
from tests.support.fake_backend import HANG
from tests.support.tokenizers import EOS, byte_tokens, encoded, folder, load_tokenizer, tokens

KIND = "byte_level"


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.fixture(autouse=True)
def a_proxy_that_must_not_be_used(monkeypatch, closed_port):
    for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy", "BATON_API_KEY", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port}")


@pytest.fixture(autouse=True)
def children_hear_ctrl_c():
    """A shell's background job ignores SIGINT, and so would its children.

    `preexec_fn` cannot undo that: it forces a fork, whose child gRPC's fork handler sometimes aborts.
    """
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
async def server():
    async with serving(max_model_len=128) as running:
        running.backend.play([*tokens(KIND, "hello", " world"), EOS])
        yield running


def grpc_url(server):
    return f"grpc://127.0.0.1:{server.listeners.grpc_port}"


def http_url(server):
    return f"http://127.0.0.1:{server.listeners.http_port}"


def last_prompt(server):
    spellings = load_tokenizer(folder(KIND)).spellings
    return b"".join(spellings[token_id] for token_id in server.backend.last_request.prompt_ids).decode()


@asynccontextmanager
async def running(url, *arguments, stdout=PIPE):
    command = [sys.executable, "-m", "deploy.cli.main", *arguments, "--url", url]
    child = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=stdout, stderr=PIPE)
    try:
        async with asyncio.timeout(3 * PATIENCE_S):
            yield child
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()


async def baton(url, *arguments, typed=""):
    async with running(url, *arguments) as child:
        output, errors = await child.communicate(typed.encode())
    return child.returncode, output.decode(), errors.decode()


async def failure(url, *arguments):
    code, _, errors = await baton(url, *arguments)
    assert (code, errors.count("\n"), errors.startswith("baton: ")) == (1, 1, True), errors
    return errors


async def test_generate_passes_its_flags_on(server):
    flags = (
        "--max-tokens 9 --temperature 0.5 --top-p 0.9 --top-k 4 --min-p 0.1 --seed 7 --ignore-eos --stop rld"
    )
    assert await baton(grpc_url(server), "generate", "[b]é", *flags.split()) == (0, "hello wo\n", "")
    request = server.backend.last_request
    assert (last_prompt(server), request.max_tokens, request.stop_ids) == ("[b]é", 9, set())
    assert request.sampling == Sampling(temperature=0.5, top_k=4, top_p=0.9, min_p=0.1, seed=7)


async def test_generate_applies_the_template_and_its_default_length_fits_a_small_context(server):
    assert await baton(grpc_url(server), "generate", "-", "--chat", typed="hi") == (0, "hello world\n", "")
    assert last_prompt(server) == "[user] hi[assistant]"


async def test_thinking_goes_to_stderr(server):
    server.backend.play([*encoded(KIND, "<think>hm</think>ok"), EOS])
    assert await baton(grpc_url(server), "generate", "hi", "--chat") == (0, "ok\n", "hm\n\n")


async def test_a_models_text_cannot_drive_the_terminal(server):
    server.backend.play([*byte_tokens(KIND, b"\x1b[2Ja\x07"), EOS])
    screen, terminal = pty.openpty()
    async with running(grpc_url(server), "generate", "hi", stdout=terminal) as child:
        await child.communicate()
    assert os.read(screen, 100).rstrip() == b"[2Ja"
    os.close(screen)
    os.close(terminal)


async def test_chat_keeps_the_conversation_and_survives_a_refused_turn(server):
    typed = f"zero\n/clear\none\n\n{'x' * 200}\ntwo\n"
    code, output, errors = await baton(grpc_url(server), "chat", "--system", "s", typed=typed)
    assert (code, output) == (0, "hello world\n" * 3)
    assert "no room for an answer" in errors
    assert last_prompt(server) == "[system] s[user] one[assistant] hello world[user] two[assistant]"


async def test_ctrl_c_stops_an_answer_but_not_the_chat(server):
    server.backend.play(tokens(KIND, "hello"), HANG)
    async with running(grpc_url(server), "chat") as child:
        child.stdin.write(b"one\n")
        assert await child.stdout.readexactly(5) == b"hello"
        child.send_signal(signal.SIGINT)
        await server.backend.streams[0].closed.wait()
        server.backend.play([*tokens(KIND, "ok"), EOS])
        output, _ = await child.communicate(b"two\n")
    assert (child.returncode, output) == (0, b"\nok\n")
    assert last_prompt(server) == "[user] one[assistant] hello[user] two[assistant]"


async def test_status_json_equals_the_http_endpoint(server):
    async with server.http.get("/v1/cluster") as response:
        expected = await response.json()
    for url in (grpc_url(server), http_url(server)):
        assert json.loads((await baton(url, "status", "--json"))[1]) == expected


async def test_status_shows_pools_and_workers_as_plain_text(server, monkeypatch):
    monkeypatch.setattr(Service, "model_name", "[red]tiny :smile:")
    _, output, _ = await baton(grpc_url(server), "status")
    assert output.startswith("[red]tiny :smile:\n")
    assert "decode: 1 of 1 ready, 0 waiting, 3 running, 1% of KV held" in output
    assert output.splitlines()[-1].split() == ["decode-a1b2", "ready", "127.0.0.1", "1", "0", "3", "41/4096"]


async def test_watching_outlasts_a_failure_and_ends_on_ctrl_c(server):
    async with running(grpc_url(server), "status", "--json", "--watch") as child:
        assert json.loads(await child.stdout.readline())["model"] == "org/tiny"
        server.backend.refusal = Unavailable("the control plane is away")
        assert b"the control plane is away" in await child.stderr.readline()
        child.send_signal(signal.SIGINT)
        _, errors = await child.communicate()
    assert child.returncode == 0
    assert b"Traceback" not in errors


async def test_drain_with_the_key_from_the_environment(monkeypatch):
    async with serving(api_key="s3cret") as server:
        assert "--api-key" in await failure(grpc_url(server), "drain", "decode-a1b2")
        assert "--api-key" in await failure(http_url(server), "status")
        monkeypatch.setenv("BATON_API_KEY", "s3cret")
        assert (await baton(http_url(server), "status"))[0] == 0
        assert (await baton(grpc_url(server), "drain", "decode-a1b2"))[0] == 0
        assert server.backend.drained == ["decode-a1b2"]


async def test_failures_are_one_line(server, closed_port):
    assert "no server answers" in await failure(f"grpc://127.0.0.1:{closed_port}", "chat")
    assert "no server answers" in await failure(f"http://127.0.0.1:{closed_port}", "status")
    server.backend.play(tokens(KIND, "hello"), Unavailable("the worker\ndied"))
    assert "the worker died" in await failure(grpc_url(server), "generate", "hi")


@pytest.mark.parametrize(
    "url", ["127.0.0.1:9000", "http://127.0.0.1:8000", "grpc://", "grpc://a:b", "grpc://[a"]
)
def test_a_url_of_the_wrong_form_is_explained(url):
    with pytest.raises(BatonError, match="grpc://HOST:PORT"):
        Endpoint(url, None, ("grpc",))
