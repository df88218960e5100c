"""Finding a model's files: in a folder, or on the Hugging Face hub."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, model_info, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import filter_repo_objects, tqdm

from cluster.errors import SetupError
from cluster.model.checkpoint import weight_files

DESCRIPTION_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt", "vocab.txt", "*.bpe.model"]
MODULE_FILES = ["*_Pooling/config.json", "*_Normalize/config.json"]  # of sentence-transformers
SUBFOLDER_FILES = ["additional_chat_templates/*.jinja", *MODULE_FILES]  # No other subfolder is fetched.
# Some repositories hold the weights twice, the second time as consolidated.safetensors.
WEIGHT_FILES = ["model*.safetensors"]
DOWNLOAD_THREADS = 8
QUIET_DOWNLOAD_S = 1.0
HUB_TIMEOUT_S = 10.0


class _MixedCommits(SetupError):
    """The cache now holds parts of two commits, so it cannot stand in for the hub."""


def fetch_model(model: str, *, weights: bool, revision: str | None = None, commit: str = "") -> Path:
    """The folder that holds `model`, downloading whatever is not cached. No code or pickle is fetched.

    `commit` is what `revision` once resolved to. Only that commit is returned, whatever was pushed since.
    """
    folder = Path(model).expanduser()
    if folder.suffix.lower() == ".gguf":
        raise _gguf_refusal(model)
    if not folder.is_dir():
        folder = _download(model, DESCRIPTION_FILES + (WEIGHT_FILES if weights else []), revision, commit)
    elif revision not in (None, "main"):
        raise SetupError(f"--revision is for a Hugging Face model, but {model} is a folder; leave it out")
    has_config, has_weights = (folder / "config.json").is_file(), any(folder.glob("*.safetensors"))
    # A repository's GGUF files are never downloaded, but by custom its name says that it has them.
    if not has_weights and (model.lower().endswith("-gguf") or any(folder.glob("*.gguf"))):
        raise _gguf_refusal(model)
    if not has_config:
        raise SetupError(f"{model} has no config.json, so it is not a model in the Hugging Face format")
    if weights and not has_weights:
        raise SetupError(f"{model} has no .safetensors weights; Baton does not load pickled weights")
    return folder


def fetch_tokenizer(name: str, commit: str = "") -> Path:
    """The folder that holds the tokenizer `name`, which need not be a model."""
    folder = Path(name).expanduser()
    try:
        folder = folder if folder.is_dir() else _download(name, DESCRIPTION_FILES, None, commit)
    except SetupError as error:
        raise SetupError(str(error).replace("the model", "--tokenizer", 1)) from None
    if not any((folder / file).is_file() for file in ("tokenizer.json", "tokenizer.model")):
        raise SetupError(f"--tokenizer {name} has no tokenizer.json")
    return folder


def fetch_draft(name: str, *, weights: bool, commit: str = "") -> Path:
    try:
        return fetch_model(name, weights=weights, commit=commit)
    except SetupError as error:
        raise SetupError(f"--speculate must be off, ngram or a model, but {error}") from None


def commit_of(name: str, fetched: Path) -> str:
    """The commit in the folder that was fetched for `name`, or "" if `name` is itself a folder."""
    return "" if Path(name).expanduser().is_dir() else fetched.name


def _gguf_refusal(model: str) -> SetupError:
    return SetupError(
        f"{model} is in llama.cpp's GGUF format, which Baton cannot serve: "
        "give the model that it was made from, with --quantization int8 or int4"
    )


def _download(model: str, patterns: list[str], revision: str | None, commit: str) -> Path:
    if commit and (folder := _cached(model, patterns, commit)) and _receipt(folder, patterns).exists():
        return folder  # The hub is not asked, so it cannot hold up a replacement.
    try:
        folder = _from_hub(model, patterns, commit or revision)
    except _MixedCommits:
        raise
    except SetupError:
        if cached := _cached(model, patterns, commit or revision):
            return cached
        if not commit:
            raise
        folder = _from_hub(model, patterns, revision)  # A mirror may know a branch, but not its commit.
        if folder.name != commit:
            raise SetupError(
                f"the hub no longer gives commit {commit} of the model {model!r}, but {folder.name}; "
                f"run `baton rollout {model}` to serve that one"
            ) from None
    if folder.is_dir():
        with suppress(OSError):  # The cache may be read-only.
            _receipt(folder, patterns).parent.mkdir(exist_ok=True)
            _receipt(folder, patterns).touch()
    return folder


def _receipt(folder: Path, patterns: list[str]) -> Path:
    """Marks a commit's download as whole. The cache itself cannot tell which files a commit has."""
    part = "weights" if WEIGHT_FILES[0] in patterns else "description"
    return folder.parents[1] / ".baton" / f"{folder.name}-{part}"


def _cached(model: str, patterns: list[str], revision: str | None) -> Path | None:
    with suppress(OSError, HFValidationError, SetupError):
        folder = Path(
            snapshot_download(
                model,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns="*/*",
                local_files_only=True,
            )
        )
        if WEIGHT_FILES[0] not in patterns:
            return folder
        if (files := weight_files(folder)) and all(path.exists() for path in files):
            return folder
    return None


def _from_hub(model: str, patterns: list[str], revision: str | None) -> Path:
    try:
        # Without a network this fails at once, whereas the listing would retry for 20 s.
        model_info(model, revision=revision, timeout=HUB_TIMEOUT_S)
        stored = list_repo_files(model, revision=revision)
        names = [
            *filter_repo_objects(stored, allow_patterns=patterns, ignore_patterns="*/*"),
            *filter_repo_objects(stored, allow_patterns=SUBFOLDER_FILES),
        ]
        folders = _download_files(model, names, revision)
    except GatedRepoError:
        problem = "is gated: accept its licence on huggingface.co, then run `hf auth login` or set HF_TOKEN"
    except RevisionNotFoundError:
        problem = f"has no branch, tag or commit {revision!r}; check --revision"
    except (HFValidationError, RepositoryNotFoundError):
        problem = "is neither a folder nor a Hugging Face repository that you can read"
    except Exception as error:  # The hub passes on whatever its HTTP client or a proxy's reply raises.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        suspects = "the name, --revision" if revision else "the name"
        problem = f"is no folder and could not be downloaded; check {suspects} and the network ({reason})"
    else:
        if len(folders) <= 1:
            return folders.pop() if folders else Path(model)  # That is no folder, so it has no config.
        raise _MixedCommits(f"the model {model!r} changed during the download; try again")
    raise SetupError(f"the model {model!r} {problem}")


def _download_files(model: str, names: list[str], revision: str | None) -> set[Path]:
    """Returns their folders. `snapshot_download` would always ask by commit, which a mirror may lack."""
    with _progress_bars() as bar, ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
        paths = pool.map(partial(hf_hub_download, model, revision=revision, tqdm_class=bar), names)
        return {Path(str(path)).parents[name.count("/")] for name, path in zip(names, paths, strict=True)}


@contextmanager
def _progress_bars() -> Iterator[type[tqdm]]:
    """Replaces the hub's bars, which show even when everything is cached and then garble later output."""
    shown_from, bars = time.monotonic() + QUIET_DOWNLOAD_S, []

    class Bar(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **options | {"leave": False})
            bars.append(self)

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            return time.monotonic() > shown_from and super().display(msg, pos)

    try:
        yield Bar
    finally:
        for bar in reversed(bars):
            bar.close()
