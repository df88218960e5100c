"""How to run a cluster. The flags of `baton serve`, a config file and Serve's arguments all become this."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Literal, NamedTuple, get_args, get_origin

import yaml

from cluster.errors import SetupError

Role = Literal["prefill", "decode", "colocated"]
Batching = Literal["continuous", "dynamic", "static", "bucketed"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG_FORMAT_VERSION = 1
PAGE_SIZE = 16
HOST_CACHE_BYTES = 1 << 30
MAX_POOL_SIZE = 1024
POOL_SETTINGS = ("prefill", "decode", "colocated")


class Bounds(NamedTuple):
    """A pool's size, which is fixed if the two are equal."""

    least: int
    most: int


@dataclass(frozen=True)
class Settings:
    """None means that Baton chooses. docs/configuration.md describes each field."""

    model: str = DEFAULT_MODEL
    served_model_name: str | None = None
    chat_template: str | None = None
    prefill: int | str | None = None
    decode: int | str | None = None
    colocated: int | str | None = None
    scale_up_delay: float = 2.0
    scale_down_delay: float = 60.0
    tp: int = 1
    prefill_tp: int | None = None
    decode_tp: int | None = None
    disaggregate: Literal["auto", "always"] = "auto"
    local_prefill_tokens: int | None = None
    prefix_cache: bool = True
    batching: Batching = "continuous"
    batch_wait: float | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    max_batch_size: int | None = None
    max_step_tokens: int | None = None
    kv_tokens: int | None = None
    max_queue: int = 1024
    worker_wait: float = 120.0
    ray_address: str | None = None
    routers: int = 1
    interface: str | None = None
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 9000
    api_key: str | None = field(default=None, repr=False)
    tls_cert: str | None = None
    tls_key: str | None = None

    def __post_init__(self) -> None:
        for setting in fields(self):
            _check_value(setting.name, getattr(self, setting.name), setting.type)
        self._check_combinations()

    def _check_combinations(self) -> None:
        for name in ("prefill", "decode", "prefill_tp", "decode_tp"):
            if self.colocated and getattr(self, name):
                raise SetupError(f"--colocated replaces the two pools, so it cannot go with {flag(name)}")
        if self.batching != "continuous" and not self.colocated:
            raise SetupError(
                f"--batching {self.batching} is a baseline for colocated workers: add --colocated 1"
            )
        if self.batching == "continuous" and self.batch_wait is not None:
            raise SetupError("--batch-wait has no meaning with --batching continuous, which never waits")
        if self.kv_tokens is not None and self.kv_tokens < PAGE_SIZE:
            raise SetupError(f"--kv-tokens must be at least one page, {PAGE_SIZE} tokens")
        if self.max_step_tokens and self.max_batch_size and self.max_step_tokens < self.max_batch_size:
            raise SetupError("--max-step-tokens must be at least --max-batch-size")
        for name in ("http_port", "grpc_port"):
            if getattr(self, name) > 65535:
                raise SetupError(f"{flag(name)} must be at most 65535")
        if self.api_key and not is_valid_api_key(self.api_key):
            raise SetupError("--api-key must be printable ASCII with no spaces, since it travels in a header")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SetupError("--tls-cert and --tls-key go together")
        if self.http_port == self.grpc_port:
            raise SetupError(f"--http-port and --grpc-port are both {self.http_port}")

    @classmethod
    def from_mapping(cls, values: Mapping[str, object]) -> "Settings":
        """Keys are flag names, with hyphens or underscores."""
        return cls(**canonical_keys(values))  # type: ignore[arg-type]  # __post_init__ checks the types

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def bounds(self) -> dict[Role, Bounds]:
        if self.colocated:
            return {"colocated": parse_bounds("colocated", self.colocated)}
        return {
            "prefill": parse_bounds("prefill", self.prefill or 1),
            "decode": parse_bounds("decode", self.decode or 1),
        }

    @property
    def pools(self) -> dict[Role, int]:
        """Each pool at its largest."""
        return {role: bounds.most for role, bounds in self.bounds.items()}

    def tp_of(self, role: str) -> int:
        return {"prefill": self.prefill_tp, "decode": self.decode_tp}.get(role) or self.tp

    @property
    def worker_tps(self) -> list[int]:
        return [self.tp_of(role) for role, size in self.pools.items() for _ in range(size)]

    def context_limit(self, model_positions: int) -> int:
        if self.max_model_len and self.max_model_len > model_positions:
            raise SetupError(
                f"--max-model-len {self.max_model_len} is more than the model's {model_positions} positions"
            )
        return self.max_model_len or model_positions

    def step_size(self, on_gpu: bool) -> tuple[int, int]:
        """The most sequences and tokens in a step: enough to keep the device busy, and no more, since
        everything in a step waits for all of it."""
        sequences, tokens = (256, 2048) if on_gpu else (64, 256)
        sequences = self.max_batch_size or min(sequences, self.max_step_tokens or sequences)
        return sequences, self.max_step_tokens or max(tokens, 2 * sequences)

    def local_prefill_budget(self, on_gpu: bool) -> int:
        """The prompt tokens that a decode worker may add to a step that streams are waiting for."""
        return min(self.local_prefill_tokens or (256 if on_gpu else 32), self.step_size(on_gpu)[1])

    def cache_pages(self, page_count: int, page_bytes: int, on_gpu: bool) -> int:
        """The most pages that a worker keeps only for reuse. A CPU's pool takes memory only as it is used,
        and a cache with no limit would in time use it all."""
        if not self.prefix_cache:
            return 0
        return page_count if on_gpu or self.kv_tokens else min(page_count, HOST_CACHE_BYTES // page_bytes)


def queue_places(max_queue: int, background: bool) -> int:
    """Background requests may fill only half of the queue, so they never get another refused."""
    return -(-max_queue // 2) if background else max_queue


def parse_bounds(name: str, size: object) -> Bounds:
    """Reads `N` or `MIN:MAX`."""
    count = r"(0|[1-9][0-9]{0,3})"
    if type(size) in (int, str) and (match := re.fullmatch(f"(?:{count}:)?{count}", str(size))):
        least, most = int(match[1] or match[2]), int(match[2])
        if least <= most and 1 <= most <= MAX_POOL_SIZE:
            return Bounds(least, most)
    raise SetupError(
        f"{flag(name)} must be a whole number from 1 to {MAX_POOL_SIZE}, or MIN:MAX such as 0:4, not {size!r}"
    )


def is_valid_api_key(key: str) -> bool:
    """Printable ASCII with no spaces, which both HTTP headers and gRPC metadata carry unchanged."""
    return re.fullmatch(r"[!-~]+", key) is not None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def canonical_keys(values: Mapping[str, object]) -> dict[str, object]:
    known = [setting.name for setting in fields(Settings)]
    result: dict[str, object] = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            raise SetupError(f"unknown setting {key!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        if name in result:
            raise SetupError(f"the setting {name!r} is given twice")
        if value is not None:
            result[name] = value
    return result


def read_config(path: Path) -> dict[str, object]:
    try:
        values = yaml.load(path.read_bytes(), _ConfigLoader) or {}
    except yaml.MarkedYAMLError as error:  # Its own text would quote the line, which may hold the key.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise SetupError(f"cannot read {path}: line {line}: {error.problem}") from None
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise SetupError(f"{path} must hold lines such as `decode: 2`")
    version = values.pop("format_version", CONFIG_FORMAT_VERSION)
    if version != CONFIG_FORMAT_VERSION:
        raise SetupError(f"{path} has format_version {version!r}; this release reads {CONFIG_FORMAT_VERSION}")
    return canonical_keys(values)


class _ConfigLoader(yaml.SafeLoader):
    """Stops YAML's silent misreadings: a repeated key, `1:4` as 64, `010` as 8, and names as dates."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, value in node.value:
            name, line, kind = str(key.value), key.start_mark.line + 1, value.tag.rpartition(":")[2]
            if name in seen:
                raise yaml.YAMLError(f"line {line} repeats the key {name!r}")
            if kind == "null" and name in ("api_key", "api-key"):
                raise yaml.YAMLError(f"line {line} has an empty {name}: quote the key, or remove the line")
            seen.add(name)
            if kind == "timestamp" or (kind == "int" and not re.fullmatch(r"0|-?[1-9][\d_]*", value.value)):
                value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


def _check_value(name: str, value: object, kind: object) -> None:
    if get_origin(kind) is Literal:
        valid, wanted = value in get_args(kind), " or ".join(get_args(kind))
    elif value is None and type(None) in get_args(kind):
        return
    elif name in POOL_SETTINGS:
        parse_bounds(name, value)
        return
    elif kind is bool:
        valid, wanted = type(value) is bool, "true or false"
    elif int in (kind, *get_args(kind)):
        valid, wanted = type(value) is int and value >= 1, "a whole number from 1 up"
    elif float in (kind, *get_args(kind)):
        valid, wanted = type(value) in (int, float) and 0 <= value <= 3600, "from 0 to 3600 seconds"  # type: ignore[operator]
    else:
        valid, wanted = isinstance(value, str) and value != "", "text that is not empty (in a file, quote it)"
    if not valid:
        shown = "" if name == "api_key" else f", not {value!r}"
        raise SetupError(f"{flag(name)} must be {wanted}{shown}")
