"""`baton generate` and `baton chat`: text from a running cluster."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.errors import BatonError, InvalidRequest

if TYPE_CHECKING:
    from deploy.cli.connection import GrpcClient
    from protos.inference_pb2 import GenerateRequest, SamplingParams

DEFAULT_URL = "grpc://127.0.0.1:9000"
GENERATE_TOKENS = 256
CHAT_TOKENS = 1024
_INT32_MAX = 2**31 - 1
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Url = Annotated[
    str, typer.Option(help="The cluster's gRPC address, as grpc://HOST:PORT, or grpcs:// for TLS.")
]
ApiKey = Annotated[str | None, typer.Option(envvar="BATON_API_KEY", help="The cluster's key, if it has one.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, max=_INT32_MAX, help="The most tokens in an answer.")]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
TopP = Annotated[
    float | None, typer.Option(help="Sample from the likeliest tokens that hold this probability.")
]
TopK = Annotated[
    int | None, typer.Option(min=-1, max=_INT32_MAX, help="Sample from this many tokens; 0 is all.")
]
MinP = Annotated[float | None, typer.Option(help="Leave out tokens under this fraction of the likeliest.")]
Seed = Annotated[
    int | None, typer.Option(min=-(2**63), max=2**63 - 1, metavar="INT", help="Repeat the draws.")
]
Stop = Annotated[list[str] | None, typer.Option(help="End the answer before this text. Repeatable.")]


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue; - reads standard input.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send it as a user's chat message.")] = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.7,
    top_p: TopP = None,
    top_k: TopK = None,
    min_p: MinP = None,
    seed: Seed = None,
    stop: Stop = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end of the text.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Stream a completion, of up to 256 tokens by default."""
    from protos.inference_pb2 import Chat, ChatMessage, GenerateRequest

    with _connect(url, api_key) as client:
        text = sys.stdin.read() if prompt == "-" else prompt
        sampling = _sampling(max_tokens, GENERATE_TOKENS, temperature, top_p, top_k, min_p, seed, stop)
        sampling.ignore_eos = ignore_eos
        if chat:
            turn = ChatMessage(role="user", content=text)
            request = GenerateRequest(chat=Chat(messages=[turn]), sampling=sampling)
        else:
            request = GenerateRequest(prompt=text, sampling=sampling)
        _print_answer(client, request, [])


def chat(
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.7,
    top_p: TopP = None,
    top_k: TopK = None,
    min_p: MinP = None,
    seed: Seed = None,
    stop: Stop = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Hold a conversation, with answers of up to 1,024 tokens by default."""
    from protos.inference_pb2 import Chat, ChatMessage, GenerateRequest

    with _connect(url, api_key) as client:
        sampling = _sampling(max_tokens, CHAT_TOKENS, temperature, top_p, top_k, min_p, seed, stop)
        opening = [] if system is None else [ChatMessage(role="system", content=system)]
        history = list(opening)
        model = client.status()["model"]  # Finds a missing server or a wrong key before anything is typed.
        _note(f"Chatting with {model}. Ctrl-C stops an answer, /clear starts afresh, Ctrl-D leaves.")
        for line in _lines_typed():
            if line == "/clear":
                history = list(opening)
                continue
            turn = ChatMessage(role="user", content=line)
            request = GenerateRequest(chat=Chat(messages=[*history, turn]), sampling=sampling)
            chunks: list[str] = []
            try:
                with suppress(KeyboardInterrupt):
                    _print_answer(client, request, chunks)
            except BatonError as error:
                too_long = isinstance(error, InvalidRequest) and len(history) > len(opening)
                _note(f"baton: {error}" + (" (/clear starts afresh)" if too_long else ""))
            else:
                history += [turn, ChatMessage(role="assistant", content="".join(chunks))]


def printable(text: str) -> str:
    """Removes control characters, so that a model's or a server's text cannot send terminal escape codes."""
    return _TERMINAL_CONTROLS.sub("", text)


@contextmanager
def _connect(url: str, api_key: str | None) -> Iterator["GrpcClient"]:
    from deploy.cli.connection import Endpoint, GrpcClient

    try:
        with GrpcClient(Endpoint(url, api_key, ("grpc",))) as client:
            yield client
    except UnicodeError as error:
        raise BatonError(f"the text cannot be read or shown in this encoding: {error}") from None


def _sampling(
    max_tokens: int | None,
    default_max_tokens: int,
    temperature: float,
    top_p: float | None,
    top_k: int | None,
    min_p: float | None,
    seed: int | None,
    stop: list[str] | None,
) -> "SamplingParams":
    from protos.inference_pb2 import SamplingParams

    return SamplingParams(
        max_tokens=max_tokens or default_max_tokens,
        clamp_max_tokens=max_tokens is None,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        seed=seed,
        stop=stop,
    )


def _print_answer(client: "GrpcClient", request: "GenerateRequest", chunks: list[str]) -> None:
    """Adds to `chunks` as it goes, so that the caller keeps an answer that was interrupted.

    Thinking goes to stderr, so that a pipe gets the answer alone.
    """
    from protos.inference_pb2 import FINISH_REASON_LENGTH

    on_terminal, is_thinking = sys.stdout.isatty(), False
    try:
        with closing(client.generate(request)) as responses:
            for response in responses:
                if response.reasoning:
                    is_thinking = True
                    print(printable(response.reasoning), end="", file=sys.stderr, flush=True)
                if is_thinking and (response.text or response.finish_reason):
                    is_thinking = False
                    print("\n", file=sys.stderr, flush=True)
                chunks.append(response.text)
                print(printable(response.text) if on_terminal else response.text, end="", flush=True)
    finally:
        if chunks:
            print(flush=True)
    if on_terminal and response.finish_reason == FINISH_REASON_LENGTH:
        _note(f"[cut at {response.usage.completion_tokens} tokens]")


def _lines_typed() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives `input` line editing and history.
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except KeyboardInterrupt:
            if not interactive:
                raise
            _note("\n(Ctrl-D leaves)")
        except EOFError:
            if interactive:
                print()
            return
        else:
            if line:
                yield line


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
