"""Pins a model's settings to the files that they name now, so that every replica loads the same ones.

A pinned model is one generation of a cluster. It is not related to `generation.py`, which is about sampling.
"""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.checkpoint import weight_files, weights_fingerprint
from cluster.model.hub import (
    DESCRIPTION_FILES,
    MODULE_FILES,
    commit_of,
    fetch_draft,
    fetch_model,
    fetch_tokenizer,
)
from protos.control_pb2 import ModelGeneration

# A rollout can change these. Any other setting belongs to the processes, which must restart to change it.
MODEL_SETTINGS = (
    *("model", "revision", "tokenizer", "chat_template", "served_model_name", "model_aliases"),
    *("inline_reasoning", "dtype", "quantization", "kv_cache_dtype", "model_impl", "max_model_len"),
    *("kv_tokens", "gpu_memory_utilization", "speculate"),
)


def model_settings(settings: Settings) -> str:
    """The settings that a rollout can change, as JSON."""
    return json.dumps({name: getattr(settings, name) for name in MODEL_SETTINGS})


def with_model_settings(settings: Settings, text: str) -> Settings:
    return Settings.from_json(json.dumps(asdict(settings) | json.loads(text or "{}")))


def pin(settings: Settings) -> ModelGeneration:
    """Blocks while the model's small files are fetched. The same settings and files give the same id."""
    folder = fetch_model(settings.model, weights=False, revision=settings.revision)
    generation = ModelGeneration(
        settings_json=model_settings(settings),
        name=settings.model_name,
        commit=commit_of(settings.model, folder),
    )
    digest = hashlib.sha256()
    if not generation.commit:
        generation.weights = weights_fingerprint(fetch_model(settings.model, weights=True))
        # The fingerprint only samples the weights, so a small edit shows only in the time of the file.
        digest.update(_times_of_weights(folder))
    folders = [folder]
    if settings.tokenizer:
        folders.append(fetch_tokenizer(settings.tokenizer))
        generation.tokenizer_commit = commit_of(settings.tokenizer, folders[-1])
    if settings.draft:
        folders.append(fetch_draft(settings.draft, weights=Path(settings.draft).is_dir()))
        generation.draft_commit = commit_of(settings.draft, folders[-1])
        if not generation.draft_commit:
            digest.update(_times_of_weights(folders[-1]))
    files = [path for each in folders for pattern in DESCRIPTION_FILES for path in sorted(each.glob(pattern))]
    files += [path for pattern in MODULE_FILES for path in sorted(folder.glob(pattern))]
    for path in [*files, *([Path(settings.chat_template)] if settings.chat_template else [])]:
        try:
            digest.update(path.read_bytes())
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
    digest.update(generation.SerializeToString(deterministic=True))
    generation.id = digest.hexdigest()[:8]
    return generation


def _times_of_weights(folder: Path) -> bytes:
    return repr([path.stat().st_mtime_ns for path in weight_files(folder)]).encode()


def fetch_generation(settings: Settings, generation: ModelGeneration, *, weights: bool) -> Settings:
    """Returns the generation's settings, with its model and tokenizer as folders on this machine."""
    settings = with_model_settings(settings, generation.settings_json)
    folder = fetch_model(
        settings.model, weights=weights, revision=settings.revision, commit=generation.commit
    )
    if weights and generation.weights and weights_fingerprint(folder) != generation.weights:
        raise SetupError(
            f"the weights in {folder} have changed since the cluster began to serve them; "
            f"put them back, or run `baton rollout {folder}` to serve the new ones"
        )
    tokenizer = settings.tokenizer and str(fetch_tokenizer(settings.tokenizer, generation.tokenizer_commit))
    if settings.draft:
        draft = fetch_draft(settings.draft, weights=weights, commit=generation.draft_commit)
        settings = replace(settings, speculate=str(draft))
    name = generation.name or settings.model_name
    return replace(settings, model=str(folder), revision=None, tokenizer=tokenizer, served_model_name=name)
