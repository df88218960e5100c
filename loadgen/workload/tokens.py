"""Counting tokens as the server will, or estimating them when its tokenizer cannot be had."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer

from loadgen.errors import LoadError

CHARACTERS_PER_TOKEN = 4


class TokenCounter:
    def __init__(self, tokenizer: Tokenizer | None = None, name: str | None = None) -> None:
        self._tokenizer = tokenizer
        self.name = name
        if tokenizer:
            tokenizer.no_truncation()
            tokenizer.no_padding()
        self.special_tokens = len(tokenizer.encode("")) if tokenizer else 0
        self.count_appended = cache(self._count_appended)

    def count(self, text: str) -> int:
        """The count leaves out the special tokens that a server adds to a prompt."""
        if self._tokenizer:
            return len(self._tokenizer.encode(text, add_special_tokens=False))
        return sum(max(1, round(len(word) / CHARACTERS_PER_TOKEN)) for word in text.split())

    def _count_appended(self, word: str) -> int:
        # The word is counted behind another, because SentencePiece treats the start of a text specially.
        return self.count(f"a {word}") - self.count("a")


def load_tokenizer(name: str) -> TokenCounter:
    """`name` is a tokenizer.json, a folder that holds one, a Hugging Face id, or "none" to estimate."""
    if name == "none":
        return TokenCounter()
    path = Path(name).expanduser()
    try:
        file = path / "tokenizer.json" if path.is_dir() else path if path.is_file() else _fetch(name)
        return TokenCounter(Tokenizer.from_file(str(file)), name)
    except Exception as error:  # tokenizers raises bare Exceptions
        reason = str(error).strip().partition("\n")[0]
        raise LoadError(f"cannot load the tokenizer {name!r}: {reason}") from None


def _fetch(name: str) -> str:
    from huggingface_hub import hf_hub_download

    with suppress(FileNotFoundError):
        return hf_hub_download(name, "tokenizer.json", local_files_only=True)
    return hf_hub_download(name, "tokenizer.json")


def choose_tokenizer(given: str | None, model: str) -> tuple[TokenCounter, list[str]]:
    """Returns the counter, and a note if it only estimates. A tokenizer that the user named must load."""
    estimate = f"Prompt lengths are estimates, at about {CHARACTERS_PER_TOKEN} letters a token"
    try:
        counter = load_tokenizer(given or model)
    except LoadError:
        if given:
            raise
        return TokenCounter(), [
            f"{estimate}: no tokenizer was found for {model!r}. Name one with --tokenizer."
        ]
    return counter, [] if counter.name else [f"{estimate}."]
