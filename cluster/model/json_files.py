"""Reading the JSON files that describe a model."""

import json
from pathlib import Path

from cluster.errors import SetupError

MODELOPT_FILE = "hf_quant_config.json"  # ModelOpt declares its quantisation here, and not in config.json.
AUTOGPTQ_FILE = "quantize_config.json"  # So did early releases of AutoGPTQ.


def read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None


def read_json_object(path: Path) -> dict[str, object]:
    if not isinstance(content := read_json(path), dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content
