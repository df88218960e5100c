"""Refusing a model or a tokenizer that could not be loaded, before any weights are downloaded.

The check builds the model on the meta device, which needs torch and transformers. It runs in a short-lived
process, so that `baton serve` does not keep a few hundred megabytes of them for as long as it runs.
"""

import subprocess
import sys
from dataclasses import replace

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.hub import fetch_model, fetch_tokenizer
from cluster.model.memory import check_host_memory
from router.inputs.model_export import describe_model

HOST_MEMORY_FLAG = "--host-memory"


def check_model(settings: Settings, *, in_host_memory: bool) -> None:
    """With `in_host_memory`, all of the workers must also fit this machine's memory."""
    folder = fetch_model(settings.model, weights=False, revision=settings.revision)
    tokenizer = settings.tokenizer and str(fetch_tokenizer(settings.tokenizer))
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, *[HOST_MEMORY_FLAG] * in_host_memory],
        input=replace(
            settings, model=str(folder), revision=None, tokenizer=tokenizer, api_key=None, api_keys=()
        ).to_json(),
        capture_output=True,
        text=True,
    )
    if child.returncode != 0:
        lines = child.stderr.splitlines() or [f"checking the model ended with status {child.returncode}"]
        raise SetupError(lines[-1])


def _check(settings: Settings, in_host_memory: bool) -> None:
    from workers.models.loader import size_worker, spec_for

    spec = spec_for(settings, on_gpu=not in_host_memory)
    settings.context_limit(spec.max_positions)
    workers = [size_worker(spec, tp, settings.dtype) for tp in settings.worker_tps]
    if in_host_memory:
        check_host_memory(workers, settings.kv_tokens)
    try:
        describe_model(settings.model, settings.tokenizer)
    except Exception as error:  # Each of transformers' loaders raises a type of its own.
        reason = " ".join(str(error).split())[:400]
        raise SetupError(f"cannot load the tokenizer ({reason}). Name one with --tokenizer") from None


if __name__ == "__main__":
    try:
        _check(Settings.from_json(sys.stdin.read()), HOST_MEMORY_FLAG in sys.argv)
    except SetupError as error:
        sys.exit(str(error))
