"""A model's tokenizer and chat template, giving AutoTokenizer's ids without importing transformers."""

import subprocess
import sys
from pathlib import Path

import orjson
import tokenizers

from cluster.errors import InvalidRequest, SetupError
from router.text import export
from router.text.detokenizer import Spellings
from router.text.template import Chat, ChatTemplate


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        exported = _export(folder)
        self._tokenizer = tokenizers.Tokenizer.from_str(exported["tokenizer"])
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = exported["split_special_tokens"]
        source = exported["chat_template"]
        self._template = ChatTemplate(source, exported["special_tokens"]) if source else None
        self.spellings = Spellings(self._tokenizer)
        self.longest_token_chars = max(map(len, self._tokenizer.get_vocab()))

    def render(self, chat: Chat) -> str:
        if self._template is None:
            raise InvalidRequest("this model has no chat template: send a prompt, not messages", "messages")
        return self._template.render(chat)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def _export(folder: Path) -> dict:
    # -P keeps the script's neighbours from shadowing libraries.
    child = subprocess.run(
        [sys.executable, "-P", export.__file__, str(folder)], stdin=subprocess.DEVNULL, capture_output=True
    )
    if child.returncode != 0:
        lines = child.stderr.decode(errors="replace").splitlines() or [f"exit status {child.returncode}"]
        raise SetupError(f"cannot load the tokenizer in {folder}: {lines[-1]}")
    return orjson.loads(child.stdout.splitlines()[-1])
