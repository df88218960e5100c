"""What transformers makes of a model's folder: its tokenizer, its chat templates and its limits.

AutoTokenizer amends tokenizer.json by model family, and AutoConfig fills in defaults, so only they know the
right values. But importing them loads torch, which the router does without. So this file also runs as a
script, in a short-lived process, and prints the values as JSON.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from cluster.errors import SetupError
from cluster.model.spec import read_model_spec


def export_model(folder: Path, tokenizer: Path | None = None) -> dict[str, Any]:
    """The folder `tokenizer` replaces the model's own tokenizer and chat templates."""
    # With -P, modules in the current folder cannot shadow libraries.
    command = [sys.executable, "-P", "-m", __name__, str(folder), *([str(tokenizer)] if tokenizer else [])]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if child.returncode != 0:
        lines = child.stderr.decode(errors="replace").splitlines() or [f"exit status {child.returncode}"]
        raise SetupError(f"cannot load the tokenizer or config in {tokenizer or folder}: {lines[-1]}")
    return json.loads(child.stdout.splitlines()[-1])


def describe_model(folder: str, tokenizer: str | None = None) -> str:
    described: dict[str, Any] = describe_tokenizer(tokenizer or folder) | describe_limits(folder)
    if tokenizer and (size := described["tokenizer_size"]) > described["vocab_size"]:
        raise ValueError(f"it has {size} tokens, and the model has only {described['vocab_size']}")
    return json.dumps(described)


def describe_limits(folder: str) -> dict[str, object]:
    spec = read_model_spec(Path(folder))
    return {
        "vocab_size": spec.vocab_size,
        "max_position_embeddings": spec.max_positions,
        "hidden_size": spec.hidden_size,
        "eos_token_id": spec.eos_token_id,
    }


def describe_tokenizer(folder: str) -> dict[str, object]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if not tokenizer.backend_tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        raise ValueError("it has no vocabulary; is tokenizer.json missing?")
    return {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "tokenizer_size": len(tokenizer),
        "tokenizer_eos_id": tokenizer.eos_token_id,
        "split_special_tokens": tokenizer.split_special_tokens,
        "has_token_types": "token_type_ids" in tokenizer.model_input_names,
        "truncation_side": tokenizer.truncation_side,
        "special_tokens": tokenizer.special_tokens_map,
        "chat_template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
        # Some models have a second template, for chats with tools.
        "tool_template": tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else None,
    }


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # Hiding torch saves seconds of imports.
    try:
        print(describe_model(*sys.argv[1:]))
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
