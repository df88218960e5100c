"""The settings of a cluster. Each is declared once, as a field of `Settings`.

The flags of `baton serve`, the keys of a config file and the arguments of `deploy.app:build` all come from
these fields. Workers import this module in an image with no pydantic, so user input is checked in `parsing`.
"""

import json
import re
from dataclasses import asdict, dataclass, fields
from itertools import product
from typing import Final, Literal, NamedTuple, Self, cast

from cluster.config.declaration import (
    API_KEY,
    API_KEY_PATTERN,
    COUNT,
    GIBIBYTES,
    MAX_POOL_SIZE,
    NAMED_KEYS,
    NAMES,
    ORIGINS,
    OTLP_ENDPOINT,
    POOL_SIZE,
    PORT,
    SECONDS,
    SHARE,
    SWITCH,
    TOKENS,
    Declaration,
    Range,
    setting,
    text,
)
from cluster.errors import SetupError
from cluster.timeouts import SHUTDOWN_GRACE_S

Role = Literal["prefill", "decode", "colocated"]
# A fixed pool is named after its role. The flexible pool's workers each prefill or decode, as the load asks.
PoolName = Literal[Role, "workers"]
FLEXIBLE: Final = "workers"
Task = Literal["auto", "generate", "embed", "rerank"]
Batching = Literal["continuous", "dynamic", "static", "bucketed"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAIN_KEY_NAME = "default"  # what logs and metrics call --api-key
MAX_NAMED_KEYS = 256
PAGE_SIZE = 16
GIB = 1 << 30
HOST_CACHE_BYTES = GIB
DEFAULT_DISK_GIB = 16
KV_TOKENS = Range(
    "N", f"a whole number of tokens, at least one page of {PAGE_SIZE}", least=PAGE_SIZE, suffixes=True
)

# These are about answers, or about the pools that make them.
GENERATION_ONLY = (
    *("decode", "colocated", "workers", "decode_tp", "disaggregate", "local_prefill_tokens", "kv_transfer"),
    *("batching", "chat_template", "inline_reasoning"),
)


class Bounds(NamedTuple):
    """The least and the most workers in a pool. The pool has a fixed size if the two are equal."""

    least: int
    most: int


@dataclass(frozen=True)
class Settings:
    """None means that Baton chooses. The constructor checks only how values combine, not each one's range."""

    model: str = setting(DEFAULT_MODEL, text("MODEL"), "Model", "A Hugging Face id or a folder.")
    revision: str | None = setting(
        None, text("NAME"), "Model", "A branch, tag or commit of a Hugging Face model.", chosen="main"
    )
    task: Task = setting(  # noqa: RUF009
        "auto", Range("TASK"), "Model", "auto (as the model's files say), generate, embed or rerank."
    )

    prefill: int | str | None = setting(
        None, POOL_SIZE, "Pools", "Prefill workers, or the bounds to autoscale within.", chosen="1"
    )
    decode: int | str | None = setting(
        None, POOL_SIZE, "Pools", "Decode workers, or the bounds to autoscale within.", chosen="1"
    )
    colocated: int | str | None = setting(
        None, POOL_SIZE, "Pools", "Workers that do both phases, instead of the two pools."
    )
    workers: int | str | None = setting(
        None, POOL_SIZE, "Pools", "Workers that take either role as the load asks, instead of the two pools."
    )
    scale_up_delay: float = setting(2.0, SECONDS, "Pools", "How long a pool lacks a worker before it grows.")
    scale_down_delay: float = setting(
        60.0, SECONDS, "Pools", "How long a pool has a spare worker before it shrinks."
    )
    tp: int = setting(
        1, COUNT, "Pools", "Tensor-parallel ranks in a worker.", aliases=("tensor_parallel_size",)
    )
    prefill_tp: int | None = setting(None, COUNT, "Pools", "--tp for the prefill pool alone.")
    decode_tp: int | None = setting(None, COUNT, "Pools", "--tp for the decode pool alone.")
    disaggregate: Literal["auto", "always"] = setting(
        "auto",
        Range("MODE"),
        "Pools",
        "auto lets a decode worker prefill locally when that is quicker; always never does.",
    )
    local_prefill_tokens: int | None = setting(
        None,
        COUNT,
        "Pools",
        "Prompt tokens that a decode worker may add to a step.",
        chosen="CPU 32, GPU 256",
        aliases=("assist_tokens",),
    )
    kv_transfer: Literal["auto", "nccl", "host"] = setting(
        "auto",
        Range("MODE"),
        "Pools",
        "auto uses NCCL where it can; nccl fails rather than go through host memory; host never uses NCCL.",
    )

    ray_address: str | None = setting(
        None, text("ADDRESS"), "Cluster", "Deploy onto this Ray cluster instead of starting one."
    )
    routers: int = setting(1, COUNT, "Cluster", "Router replicas.")
    interface: str | None = setting(
        None, text("NAME"), "Cluster", "The network interface for traffic between nodes.", chosen="Ray's"
    )

    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", Range("KIND"), "Engine", "auto (a GPU if there is one), cpu or cuda."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", Range("TYPE"), "Engine", "auto, float32, bfloat16 or float16."
    )
    quantization: Literal["fp8", "int8", "int4"] | None = setting(
        None,
        Range("FORMAT", "fp8, int8 or int4 (a quantised checkpoint needs no flag)"),
        "Engine",
        "Quantise a 16-bit checkpoint as it loads: fp8, int8 or int4.",
    )
    kv_cache_dtype: Literal["auto", "fp8"] = setting(
        "auto", Range("TYPE"), "Engine", "auto (the same as --dtype) or fp8, which halves the KV cache."
    )
    model_impl: Literal["auto", "native", "transformers"] = setting(
        "auto", Range("NAME"), "Engine", "Whose code runs the model: auto, native or transformers."
    )
    speculate: str | None = setting(
        None,
        text("off|ngram|MODEL"),
        "Engine",
        "What proposes tokens to verify: nothing, the text so far, or a draft model or EAGLE-3 head.",
        chosen="ngram",
    )
    gpu_memory_utilization: float = setting(
        0.98, SHARE, "Engine", "The share of a GPU's memory that its ranks may fill."
    )
    threads: int | None = setting(
        None, COUNT, "Engine", "CPU threads in a rank.", chosen="its share of the cores"
    )
    max_model_len: int | None = setting(None, TOKENS, "Engine", "The context limit.", chosen="the model's")
    max_batch_size: int | None = setting(
        None, COUNT, "Engine", "Sequences in a step.", chosen="CPU 64, GPU 256", aliases=("max_num_seqs",)
    )
    max_step_tokens: int | None = setting(
        None,
        TOKENS,
        "Engine",
        "Tokens in a step, and so in a chunk of prefill.",
        chosen="CPU 256, GPU 2048",
        aliases=("max_num_batched_tokens",),
    )
    kv_tokens: int | None = setting(
        None, KV_TOKENS, "Engine", "The KV capacity of a worker.", chosen="from free memory"
    )
    prefix_cache: bool = setting(
        True, SWITCH, "Engine", "Reuse the KV of repeated prefixes.", aliases=("enable_prefix_caching",)
    )
    kv_host_gib: float = setting(
        0.0, GIBIBYTES, "Cache tiers", "Host memory in which each worker keeps the pages that it evicts."
    )
    kv_disk: str | None = setting(
        None, text("DIR"), "Cache tiers", "A folder that keeps pages across restarts. Workers may share it."
    )
    kv_disk_gib: float | None = setting(
        None, GIBIBYTES, "Cache tiers", "The most that --kv-disk may hold.", chosen=str(DEFAULT_DISK_GIB)
    )
    batching: Batching = setting(  # noqa: RUF009
        "continuous",
        Range("POLICY"),
        "Engine",
        "continuous, or a padded baseline for colocated workers: static, dynamic or bucketed.",
    )
    batch_wait: float | None = setting(None, SECONDS, "Engine", "How long a baseline waits to fill a batch.")

    host: str = setting("127.0.0.1", text("ADDRESS"), "API", "The address to listen on.")
    http_port: int = setting(
        8000, PORT, "API", "The port of the HTTP APIs, health and metrics.", aliases=("port",)
    )
    grpc_port: int = setting(9000, PORT, "API", "The port of the gRPC API.")
    api_key: str | None = setting(
        None, API_KEY, "API", "Require this key of clients.", envvar="BATON_API_KEY", secret=True
    )
    api_keys: tuple[str, ...] = setting(
        (),
        NAMED_KEYS,
        "API",
        "Named keys for clients, which share the queue fairly and cannot change the cluster.",
        envvar="BATON_API_KEYS",
        secret=True,
    )
    otlp_traces_endpoint: str | None = setting(
        None, OTLP_ENDPOINT, "API", "Send each request's OpenTelemetry spans to this collector."
    )
    tls_cert: str | None = setting(
        None, text("FILE"), "API", "Serve TLS with this PEM certificate chain.", aliases=("ssl_certfile",)
    )
    tls_key: str | None = setting(
        None, text("FILE"), "API", "The private key of --tls-cert.", aliases=("ssl_keyfile",)
    )
    allowed_origins: tuple[str, ...] = setting(
        (), ORIGINS, "API", "Web pages that may call the API (CORS): *, or origins with commas or as JSON."
    )
    tokenizer: str | None = setting(
        None, text("NAME"), "API", "A Hugging Face id or a folder with the tokenizer.", chosen="the model's"
    )
    chat_template: str | None = setting(
        None, text("FILE"), "API", "A Jinja chat template.", chosen="the model's"
    )
    inline_reasoning: bool = setting(
        False, SWITCH, "API", "Leave a model's thinking in `content`, with its tags, not in `reasoning`."
    )
    served_model_name: str | None = setting(
        None, text("NAME"), "API", "The model name that clients use.", chosen="MODEL"
    )
    model_aliases: tuple[str, ...] = setting(
        (), NAMES, "API", "More names that clients may use, with commas."
    )
    max_queue: int = setting(1024, COUNT, "API", "Waiting requests before new ones are refused.")
    worker_wait: float = setting(
        120.0, SECONDS, "API", "How long a request with no deadline waits for a worker."
    )
    shutdown_grace: float | None = setting(
        None, SECONDS, "API", "How long running requests get to finish after SIGTERM.", chosen="10"
    )

    def __post_init__(self) -> None:
        if not self.generates:
            self._check_pooling()
        if self.colocated and self.workers:
            raise SetupError("--colocated and --workers each replace the two pools: give only one of them")
        for single, name in product(
            ("colocated", FLEXIBLE), ("prefill", "decode", "prefill_tp", "decode_tp")
        ):
            if getattr(self, single) and getattr(self, name):
                raise SetupError(f"{flag(single)} replaces the two pools, so it cannot go with {flag(name)}")
        if self.batching != "continuous" and not self.colocated:
            raise SetupError(
                f"--batching {self.batching} is a baseline for colocated workers: add --colocated 1"
            )
        if self.batching != "continuous" and self.speculation != "off":
            raise SetupError(f"--batching {self.batching} is a baseline, so it cannot go with --speculate")
        if self.batching == "continuous" and self.batch_wait is not None:
            raise SetupError("--batch-wait has no meaning with --batching continuous, which never waits")
        if self.max_step_tokens and self.max_batch_size and self.max_step_tokens < self.max_batch_size:
            raise SetupError("--max-step-tokens must be at least --max-batch-size")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SetupError("--tls-cert and --tls-key go together")
        if self.http_port == self.grpc_port:
            raise SetupError(f"--http-port and --grpc-port are both {self.http_port}")
        self._check_tiers()
        self._check_keys()

    def _check_pooling(self) -> None:
        given = [name for name in GENERATION_ONLY if getattr(self, name) != DECLARATIONS[name].default]
        if given := given + ["speculate"] * (self.speculate not in (None, "off")):
            raise SetupError(
                f"{flag(given[0])} is for generating text, and this model's task is to {self.task}: "
                "leave it out, and size its only pool with --prefill. "
                "If it can generate too, give --task generate"
            )

    def _check_tiers(self) -> None:
        if self.kv_disk_gib and not self.kv_disk:
            raise SetupError("--kv-disk-gib is the size of --kv-disk, so name a folder with that")
        if self.kv_disk and self.kv_disk_gib == 0:
            raise SetupError("--kv-disk-gib 0 leaves --kv-disk no room: raise it, or leave both out")
        if self.has_tiers and not self.caches_prefixes:
            tier = "--kv-disk" if self.kv_disk else "--kv-host-gib"
            cause = f"--batching {self.batching}" if self.prefix_cache else "--no-prefix-cache"
            raise SetupError(f"{tier} is a tier of the prefix cache, so it cannot go with {cause}")

    def _check_keys(self) -> None:
        if len(self.api_keys) > MAX_NAMED_KEYS:
            raise SetupError(f"--api-keys has more than the limit of {MAX_NAMED_KEYS} keys")
        if MAIN_KEY_NAME in self.named_keys:
            raise SetupError(f"--api-keys cannot use the name {MAIN_KEY_NAME!r}, which stands for --api-key")
        if len(set(self.named_keys.values()) - {self.api_key}) < len(self.api_keys):
            raise SetupError(
                "--api-keys repeats a name or a key: give each client its own, apart from --api-key"
            )

    @property
    def named_keys(self) -> dict[str, str]:
        return {name: key for name, _, key in (entry.partition("=") for entry in self.api_keys)}

    @property
    def key_names(self) -> list[str]:
        return [*self.named_keys, *([MAIN_KEY_NAME] if self.api_key else [])]

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Reads what `to_json` wrote. The values were checked when the user gave them."""
        values: dict = {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()}
        return cls(**values)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def generates(self) -> bool:
        """Before a cluster starts, `auto` is replaced if the model embeds or reranks."""
        return self.task in ("auto", "generate")

    @property
    def speculation(self) -> str:
        return self.speculate or ("ngram" if self.batching == "continuous" and self.generates else "off")

    @property
    def draft(self) -> str | None:
        """The model that `--speculate` names, if it names one."""
        return None if self.speculation in ("off", "ngram") else self.speculate

    @property
    def shutdown_grace_s(self) -> float:
        return SHUTDOWN_GRACE_S if self.shutdown_grace is None else self.shutdown_grace

    @property
    def bounds(self) -> dict[PoolName, Bounds]:
        if self.workers:
            return {FLEXIBLE: parse_bounds(FLEXIBLE, self.workers)}
        if self.colocated:
            return {"colocated": parse_bounds("colocated", self.colocated)}
        pools: dict[PoolName, Bounds] = {"prefill": parse_bounds("prefill", self.prefill or 1)}
        return pools | {"decode": parse_bounds("decode", self.decode or 1)} if self.generates else pools

    @property
    def pools(self) -> dict[PoolName, int]:
        """The number of workers in each pool at its largest."""
        return {role: bounds.most for role, bounds in self.bounds.items()}

    @property
    def roles(self) -> list[Role]:
        return [role for pool in self.bounds for role in roles_in(pool)]

    def tp_of(self, role: str) -> int:
        return {"prefill": self.prefill_tp, "decode": self.decode_tp}.get(role) or self.tp

    @property
    def worker_tps(self) -> list[int]:
        return [self.tp_of(role) for role, size in self.pools.items() for _ in range(size)]

    def context_limit(self, model_positions: int, trained_for: int | None = None) -> int:
        """An embedding model may have been `trained_for` fewer tokens than it has positions."""
        if self.max_model_len and self.max_model_len > model_positions:
            raise SetupError(
                f"--max-model-len {self.max_model_len} is more than the model's {model_positions} positions"
            )
        return self.max_model_len or min(model_positions, trained_for or model_positions)

    def step_size(self, on_gpu: bool) -> tuple[int, int]:
        """The most sequences and tokens in a step. The defaults are just enough to keep the device busy,
        because a larger step raises the ITL of every sequence in it. Embedding has no ITL."""
        sequences, tokens = (256, 2048) if on_gpu else (64, 256)
        if not self.generates:
            sequences, tokens = (512, 16384) if on_gpu else (128, 1024)
        sequences = self.max_batch_size or min(sequences, self.max_step_tokens or sequences)
        return sequences, self.max_step_tokens or max(tokens, 2 * sequences)

    def local_prefill_budget(self, on_gpu: bool) -> int:
        """The prompt tokens that a decode worker may add to a step while it has streams to decode."""
        return min(self.local_prefill_tokens or (256 if on_gpu else 32), self.step_size(on_gpu)[1])

    @property
    def caches_prefixes(self) -> bool:
        """Whether the prefix cache is on. The padded baselines always run without it."""
        return self.prefix_cache and self.batching == "continuous"

    @property
    def has_tiers(self) -> bool:
        return bool(self.kv_host_gib or self.kv_disk)

    @property
    def host_tier_bytes(self) -> int:
        return int(self.kv_host_gib * GIB)

    @property
    def disk_tier_bytes(self) -> int:
        return int((self.kv_disk_gib or DEFAULT_DISK_GIB) * GIB) if self.kv_disk else 0

    def cache_pages(self, page_count: int, page_bytes: int, on_gpu: bool) -> int:
        """The most idle pages that a worker keeps for the prefix cache. A CPU's page pool takes memory only
        as pages are used, so an unlimited cache would in time take all of the machine's free memory."""
        if not self.caches_prefixes:
            return 0
        return page_count if on_gpu or self.kv_tokens else min(page_count, HOST_CACHE_BYTES // page_bytes)


DECLARATIONS = {
    field.name: Declaration(field.type, field.default, **field.metadata) for field in fields(Settings)
}


def roles_in(pool: str) -> tuple[Role, ...]:
    """The roles that a pool's workers may have. A new worker has the last."""
    return ("prefill", "decode") if pool == FLEXIBLE else (cast(Role, pool),)


def queue_places(max_queue: int, background: bool) -> int:
    """Background requests may fill only half of the queue, so they never crowd out other requests."""
    return -(-max_queue // 2) if background else max_queue


def parse_bounds(name: str, size: object) -> Bounds:
    """Reads the size of the pool `name`, which is `N` or `MIN:MAX`."""
    count = r"(0|[1-9][0-9]{0,3})"
    if type(size) in (int, str) and (match := re.fullmatch(f"(?:{count}:)?{count}", str(size))):
        least, most = int(match[1] or match[2]), int(match[2])
        if least <= most and 1 <= most <= MAX_POOL_SIZE:
            return Bounds(least, most)
    raise SetupError(f"{flag(name)} must be {POOL_SIZE.wanted}, not {size!r}")


def is_valid_api_key(key: str) -> bool:
    return re.fullmatch(API_KEY_PATTERN, key) is not None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
