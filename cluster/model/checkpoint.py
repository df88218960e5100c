"""Which files of a model's folder hold its weights, and a fingerprint of them."""

import hashlib
import os
import re
from pathlib import Path

from cluster.errors import SetupError
from cluster.model.json_files import MODELOPT_FILE, read_json_object

FINGERPRINT_SAMPLES = 256
FINGERPRINT_SAMPLE_BYTES = 4096


def weight_files(folder: Path) -> list[Path]:
    """The files that a worker loads. A folder may hold others, such as an adapter or a second copy."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        return sorted(folder.glob("*.safetensors"))
    files = read_json_object(index).get("weight_map")
    if not isinstance(files, dict):
        raise SetupError(f"{index} has no weight_map")
    return sorted({folder / str(name) for name in files.values()})


def weights_fingerprint(folder: Path) -> str:
    """Hashes samples spread over each file, because hashing all of a 140 GB model would take minutes."""
    digest = hashlib.sha256()
    for path in sorted([*weight_files(folder), *folder.glob(MODELOPT_FILE)]):
        try:
            size = path.stat().st_size
            digest.update(str(size).encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(FINGERPRINT_SAMPLE_BYTES, size // FINGERPRINT_SAMPLES)):
                    digest.update(os.pread(file.fileno(), FINGERPRINT_SAMPLE_BYTES, offset))
        except OSError as error:
            raise SetupError(f"{path} is missing or corrupt: {error.strerror}") from None
    return digest.hexdigest()[:16]


def weights_identity(folder: Path) -> str:
    """Changes with any weight, which samples may miss. A hub's file is named by its hash, and any other file
    counts as changed whenever its time has."""
    files = [path.resolve() for path in weight_files(folder)]
    marks = [
        each.name if re.fullmatch("[0-9a-f]{64}", each.name) else each.stat().st_mtime_ns for each in files
    ]
    return f"{weights_fingerprint(folder)} {marks}"
