"""Refusing a model or a tokenizer that could not be loaded, before any weights are downloaded.

The check builds the model on the meta device, which needs torch and transformers. It runs in a short-lived
process, so that `baton serve` does not keep a few hundred megabytes of them for as long as it runs.
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.hub import fetch_draft, fetch_model, fetch_tokenizer
from cluster.model.memory import check_host_memory, limits_of
from cluster.model.pooling import detect_task
from router.inputs.model_export import describe_model

HOST_MEMORY_FLAG = "--host-memory"


def with_task(settings: Settings, *, must_read: bool = True) -> Settings:
    """Replaces the task `auto` if the model embeds or reranks, since that decides which pools there are.

    Unless it `must_read` the model, one that cannot be fetched here keeps `auto`.
    """
    if settings.task != "auto":
        return settings
    try:
        task = detect_task(fetch_model(settings.model, weights=False, revision=settings.revision))
    except SetupError:
        if must_read:
            raise
        return settings
    return settings if task == "generate" else replace(settings, task=task)


def check_model(settings: Settings, *, in_host_memory: bool) -> None:
    """With `in_host_memory`, all of the workers must also fit this machine's memory."""
    folder = fetch_model(settings.model, weights=False, revision=settings.revision)
    tokenizer = settings.tokenizer and str(fetch_tokenizer(settings.tokenizer))
    if settings.draft:
        settings = replace(settings, speculate=str(fetch_draft(settings.draft, weights=False)))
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
    limits_of(settings, next(iter(settings.bounds)), spec, gpu=not in_host_memory)
    if settings.draft:
        _check_same_tokens(Path(settings.tokenizer or settings.model), Path(settings.draft))
    workers = [size_worker(spec, tp, settings.dtype) for tp in settings.worker_tps]
    if in_host_memory:
        check_host_memory(workers, settings.kv_tokens, settings.host_tier_bytes)
    try:
        describe_model(settings.model, settings.tokenizer)
    except Exception as error:  # Each of transformers' loaders raises a type of its own.
        reason = " ".join(str(error).split())[:400]
        raise SetupError(f"cannot load the tokenizer ({reason}). Name one with --tokenizer") from None


def _check_same_tokens(*folders: Path) -> None:
    """A draft with another tokenizer would only waste time. A head has no tokenizer of its own."""
    files = [folder / "tokenizer.json" for folder in folders]
    if all(file.is_file() for file in files):
        ours, theirs = (Tokenizer.from_file(str(file)).get_vocab(with_added_tokens=False) for file in files)
        if len(ours.items() - theirs.items()) > len(ours) // 100:
            raise SetupError(
                "--speculate names a model with another tokenizer; choose one of the same family"
            )


if __name__ == "__main__":
    try:
        _check(Settings.from_json(sys.stdin.read()), HOST_MEMORY_FLAG in sys.argv)
    except SetupError as error:
        sys.exit(str(error))
