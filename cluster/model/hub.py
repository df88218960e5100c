"""Finding a model's files: in a folder, or on the Hugging Face hub."""

import hashlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, model_info, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import filter_repo_objects, tqdm

from cluster.errors import SetupError
from cluster.model.json_files import MODELOPT_FILE

DESCRIPTION_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
MORE_TEMPLATES = "additional_chat_templates/*.jinja"  # No other subfolder is fetched.
# Some repositories hold the weights twice, the second time as consolidated.safetensors.
WEIGHT_FILES = ["model*.safetensors"]
DOWNLOAD_THREADS = 8
QUIET_DOWNLOAD_S = 1.0
FINGERPRINT_SAMPLES = 256
FINGERPRINT_SAMPLE_BYTES = 4096


def fetch_model(model: str, *, weights: bool) -> Path:
    """The folder that holds `model`, downloading whatever is not cached. No code or pickle is fetched."""
    folder = Path(model).expanduser()
    if folder.suffix.lower() == ".gguf":
        raise _gguf_refusal(model)
    if not folder.is_dir():
        folder = _download(model, DESCRIPTION_FILES + (WEIGHT_FILES if weights else []))
    has_config, has_weights = (folder / "config.json").is_file(), any(folder.glob("*.safetensors"))
    # A repository's GGUF files are never downloaded, but by custom its name says that it has them.
    if not has_weights and (model.lower().endswith("-gguf") or any(folder.glob("*.gguf"))):
        raise _gguf_refusal(model)
    if not has_config:
        raise SetupError(f"{model} has no config.json, so it is not a model in the Hugging Face format")
    if weights and not has_weights:
        raise SetupError(f"{model} has no .safetensors weights; Baton does not load pickled weights")
    return folder


def fetch_tokenizer(name: str) -> Path:
    """The folder that holds the tokenizer `name`, which need not be a model."""
    folder = Path(name).expanduser()
    try:
        folder = folder if folder.is_dir() else _download(name, DESCRIPTION_FILES)
    except SetupError as error:
        raise SetupError(str(error).replace("the model", "--tokenizer", 1)) from None
    if not any((folder / file).is_file() for file in ("tokenizer.json", "tokenizer.model")):
        raise SetupError(f"--tokenizer {name} has no tokenizer.json")
    return folder


def _gguf_refusal(model: str) -> SetupError:
    return SetupError(
        f"{model} is in llama.cpp's GGUF format, which Baton cannot serve: "
        "give the model that it was made from, with --quantization int8 or int4"
    )


def _download(model: str, patterns: list[str]) -> Path:
    try:
        model_info(model)  # Without a network this fails at once, whereas the listing would retry for 20 s.
        stored = list_repo_files(model)
        names = [
            *filter_repo_objects(stored, allow_patterns=patterns, ignore_patterns="*/*"),
            *filter_repo_objects(stored, allow_patterns=MORE_TEMPLATES),
        ]
        folders = _download_files(model, names)
    except GatedRepoError:
        problem = "is gated: accept its licence on huggingface.co, then run `hf auth login` or set HF_TOKEN"
    except (HFValidationError, RepositoryNotFoundError):
        problem = "is neither a folder nor a Hugging Face repository that you can read"
    except Exception as error:  # The hub passes on whatever its HTTP client or a proxy's reply raises.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        problem = f"is no folder and could not be downloaded; check the name and the network ({reason})"
    else:
        if len(folders) > 1:
            raise SetupError(f"the model {model!r} changed during the download; try again")
        return folders.pop() if folders else Path(model)  # That is no folder, so the caller finds no config.
    with suppress(OSError, HFValidationError):
        folder = Path(
            snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=True)
        )
        if all(any(folder.glob(pattern)) for pattern in patterns if pattern in WEIGHT_FILES):
            return folder
    raise SetupError(f"the model {model!r} {problem}")


def _download_files(model: str, names: list[str]) -> set[Path]:
    """Returns their folders. Asks by branch: `snapshot_download` asks by commit, which a mirror may lack."""
    with _progress_bars() as bar, ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
        paths = pool.map(partial(hf_hub_download, model, tqdm_class=bar), names)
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


def weights_fingerprint(folder: Path) -> str:
    """Hashes samples spread over each file, because hashing all of a 140 GB model would take minutes."""
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob(MODELOPT_FILE)]):
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(FINGERPRINT_SAMPLE_BYTES, size // FINGERPRINT_SAMPLES)):
                digest.update(os.pread(file.fileno(), FINGERPRINT_SAMPLE_BYTES, offset))
    return digest.hexdigest()[:16]
