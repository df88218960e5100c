"""`baton serve`."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.config.settings import DEFAULT_MODEL, Settings, read_config
from deploy.local.signals import on_stop_signals

if TYPE_CHECKING:
    from deploy.local.announcer import Announcer


def _option(panel: str, meaning: str, metavar: str = "N", envvar: str | None = None) -> object:
    return typer.Option(
        help=meaning, metavar=metavar, envvar=envvar, rich_help_panel=panel, show_default=False
    )


def serve(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(help="A Hugging Face id or a folder.", show_default=DEFAULT_MODEL)
    ] = None,
    config: Annotated[
        Path | None, _option("Options", "YAML with these flags as keys. Flags win.", "FILE")
    ] = None,
    prefill: Annotated[
        str | None, _option("Pools", "Prefill workers (1), or bounds to autoscale in.", "N|MIN:MAX")
    ] = None,
    decode: Annotated[str | None, _option("Pools", "Decode workers (1), likewise.", "N|MIN:MAX")] = None,
    colocated: Annotated[
        str | None, _option("Pools", "Workers that do both, instead of the two pools.", "N|MIN:MAX")
    ] = None,
    scale_up_delay: Annotated[
        float | None, _option("Pools", "How long a pool is short before it grows (2).", "S")
    ] = None,
    scale_down_delay: Annotated[
        float | None, _option("Pools", "How long it has a worker to spare before it shrinks (60).", "S")
    ] = None,
    tp: Annotated[int | None, _option("Pools", "Tensor-parallel ranks in a worker (1).")] = None,
    prefill_tp: Annotated[int | None, _option("Pools", "--tp for the prefill pool alone.")] = None,
    decode_tp: Annotated[int | None, _option("Pools", "--tp for the decode pool alone.")] = None,
    disaggregate: Annotated[
        str | None,
        _option("Pools", "auto lets a decode worker prefill when that is quicker; or always.", "MODE"),
    ] = None,
    local_prefill_tokens: Annotated[
        int | None, _option("Pools", "Prompt tokens in a decode worker's step (CPU 32, GPU 256).")
    ] = None,
    ray_address: Annotated[
        str | None, _option("Cluster", "Deploy onto this Ray cluster instead of starting one.", "ADDRESS")
    ] = None,
    routers: Annotated[int | None, _option("Cluster", "Router replicas (1).")] = None,
    interface: Annotated[
        str | None, _option("Cluster", "Network interface for traffic between nodes (Ray's).", "NAME")
    ] = None,
    device: Annotated[
        str | None, _option("Engine", "auto (a GPU if there is one), cpu or cuda.", "KIND")
    ] = None,
    dtype: Annotated[str | None, _option("Engine", "auto, float32, bfloat16 or float16.", "TYPE")] = None,
    threads: Annotated[
        int | None, _option("Engine", "CPU threads in a rank (its share of the cores).")
    ] = None,
    max_model_len: Annotated[int | None, _option("Engine", "Context limit (the model's).")] = None,
    max_batch_size: Annotated[int | None, _option("Engine", "Sequences in a step (CPU 64, GPU 256).")] = None,
    max_step_tokens: Annotated[int | None, _option("Engine", "Tokens in a step (CPU 256, GPU 2048).")] = None,
    kv_tokens: Annotated[int | None, _option("Engine", "KV capacity of a worker (from free memory).")] = None,
    prefix_cache: Annotated[
        bool | None,
        typer.Option(
            help="Reuse the KV of repeated prefixes (on).", rich_help_panel="Engine", show_default=False
        ),
    ] = None,
    batching: Annotated[
        str | None,
        _option("Engine", "continuous; or a colocated baseline: static, dynamic, bucketed.", "POLICY"),
    ] = None,
    batch_wait: Annotated[
        float | None, _option("Engine", "How long a baseline waits to fill a batch.", "S")
    ] = None,
    host: Annotated[str | None, _option("API", "Address to listen on (127.0.0.1).", "ADDRESS")] = None,
    http_port: Annotated[int | None, _option("API", "OpenAI API, health and metrics (8000).", "PORT")] = None,
    grpc_port: Annotated[int | None, _option("API", "gRPC API (9000).", "PORT")] = None,
    api_key: Annotated[str | None, _option("API", "Require this key.", "KEY", "BATON_API_KEY")] = None,
    tls_cert: Annotated[str | None, _option("API", "Serve TLS with this PEM chain.", "FILE")] = None,
    tls_key: Annotated[str | None, _option("API", "Its private key.", "FILE")] = None,
    chat_template: Annotated[
        str | None, _option("API", "A Jinja chat template (the model's).", "FILE")
    ] = None,
    served_model_name: Annotated[
        str | None, _option("API", "The name that clients use (MODEL).", "NAME")
    ] = None,
    max_queue: Annotated[
        int | None, _option("API", "Waiting requests before new ones are refused (1024).")
    ] = None,
    worker_wait: Annotated[
        float | None, _option("API", "How long a request with no deadline waits for a worker (120).", "S")
    ] = None,
) -> None:
    """Start a cluster, on this machine or on a running Ray cluster, and serve until Ctrl-C."""
    flags = {name: value for name, value in context.params.items() if name != "config" and value is not None}
    settings = Settings.from_mapping({**(read_config(config) if config else {}), **flags})

    from deploy.local.announcer import Announcer

    announcer = Announcer(settings)
    # Nothing needs cleaning up yet, and an orderly exit would wait for a download's threads.
    on_stop_signals(lambda *_: os._exit(0))
    with suppress(KeyboardInterrupt, SystemExit):  # Ray's own SIGTERM handler raises SystemExit.
        if settings.ray_address:
            _join_ray(settings, settings.ray_address, announcer)
        else:
            _start_ray(settings, announcer)
    announcer.say("Stopped")


def _start_ray(settings: Settings, announcer: "Announcer") -> None:
    from deploy.local.preflight import prepare
    from deploy.ray.start import embedded_ray

    announcer.say(f"Fetching {settings.model}")
    settings, devices, gpus = prepare(settings)
    announcer.devices(devices, gpus)
    on_stop_signals(signal.default_int_handler)
    announcer.say("Starting Ray")
    workers = sum(bounds.least for bounds in settings.bounds.values())
    with embedded_ray(processes=workers + settings.routers + 2, gpus=gpus) as logs:
        from deploy.local.foreground import serve_on_own_ray

        serve_on_own_ray(settings, devices, announcer, logs)


def _join_ray(settings: Settings, address: str, announcer: "Announcer") -> None:
    from deploy.local.preflight import prepare_to_join
    from deploy.ray.start import joined_ray

    settings = prepare_to_join(settings, address)
    on_stop_signals(signal.default_int_handler)
    announcer.say(f"Joining Ray at {address}")
    with joined_ray(address) as logs:
        from deploy.local.foreground import serve_on_shared_ray

        serve_on_shared_ray(settings, announcer, logs)
