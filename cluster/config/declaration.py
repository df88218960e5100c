"""What a field of `Settings` declares beside its type and default: its range, help and aliases."""

from dataclasses import dataclass, field
from typing import Any

MAX_POOL_SIZE = 1024
API_KEY_PATTERN = r"^[!-~]+$"  # HTTP headers and gRPC metadata both carry these characters unchanged.


@dataclass(frozen=True)
class Range:
    """The values that a setting accepts, among those of its type."""

    metavar: str  # stands for the value in `--help`
    wanted: str = ""  # completes the error "--flag must be ..."; a `Literal` type lists its own choices
    least: float | None = None
    most: float | None = None
    pattern: str | None = None  # for a list, what each item must match
    suffixes: bool = False  # whether `32k` and `32K` are numbers


def text(metavar: str) -> Range:
    return Range(metavar, "text that is not empty (in a file, quote it)", pattern=r"(?s).")


COUNT = Range("N", "a whole number from 1 up", least=1)
TOKENS = Range("N", "a whole number from 1 up, such as 32000, 32k or 32K (32,768)", least=1, suffixes=True)
SECONDS = Range("S", "from 0 to 3600 seconds", least=0, most=3600)
GIBIBYTES = Range("X", "a number of GiB, from 0 to 1048576", least=0, most=1 << 20)
SHARE = Range("X", "from 0.01 to 1", least=0.01, most=1)
PORT = Range("PORT", "a whole number, at least 1 and at most 65535", least=1, most=65535)
SWITCH = Range("", "true or false")
POOL_SIZE = Range("N|MIN:MAX", f"a whole number from 1 to {MAX_POOL_SIZE}, or MIN:MAX such as 0:4")
API_KEY = Range("KEY", "printable ASCII with no spaces (in a file, quote it)", pattern=API_KEY_PATTERN)
NAMED_KEYS = Range(
    "NAME=KEY,...",
    "a list such as chat=KEY1,batch=KEY2, where a name has up to 64 letters, digits, _, . or -, "
    "and a key is printable ASCII with no spaces",
    pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}=[!-~]+$",
)
OTLP_ENDPOINT = Range(
    "URL",
    "a collector's address, such as grpc://localhost:4317 or http://localhost:4318/v1/traces",
    pattern=r"^((grpc|http)s?://)?([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\])"
    r"(:([0-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(/\S*)?$",
)
NAMES = Range("NAMES", "a list of names", pattern=r"(?s).")
ORIGINS = Range(
    "ORIGINS",
    "* or a list of origins as a browser sends them, such as https://app.example.com:3000, with no path",
    pattern=r"^(\*|null|[a-z][a-z0-9+.-]*://[^\s/*A-Z]+)$",
)


@dataclass(frozen=True)
class Declaration:
    type: Any
    default: Any
    range: Range
    panel: str  # the section of `--help`
    help: str
    chosen: str | None = None  # for `--help`: what Baton chooses when the default is None
    aliases: tuple[str, ...] = ()  # earlier names and vLLM's, which work as flags and as keys
    envvar: str | None = None  # supplies the value when no flag or argument of `deploy.app:build` does
    secret: bool = False  # kept out of `repr` and of error messages


def setting(default: object, range: Range, panel: str, help: str, **more: object) -> Any:  # noqa: ANN401
    """A dataclass field whose metadata holds the rest of its `Declaration`."""
    metadata = {"range": range, "panel": panel, "help": help, **more}
    return field(default=default, repr=not more.get("secret"), metadata=metadata)
