"""OpenAI's two shapes for logprobs.

Each is an object of arrays, here called columns, so the logprobs of several deltas join by concatenation.
"""

from collections.abc import Mapping, Sequence

from protos.worker_pb2 import Logprobs
from router.outputs.choice import TokenWithLogprobs

Columns = dict[str, list]

LOWEST = -9999.0  # JSON has no minus infinity.


def chat_columns(tokens: Sequence[TokenWithLogprobs], token_bytes: Mapping[int, bytes]) -> Columns:
    def entry(token_id: int, logprob: float) -> dict[str, object]:
        spelling = token_bytes[token_id]
        return {"token": _name(spelling), "logprob": max(LOWEST, logprob), "bytes": list(spelling)}

    return {
        "content": [
            entry(token_id, logprobs.logprob)
            | {"top_logprobs": list(map(entry, logprobs.top_ids, logprobs.top_logprobs))}
            for token_id, _, logprobs in tokens
            if logprobs
        ]
    }


def completion_columns(tokens: Sequence[TokenWithLogprobs], token_bytes: Mapping[int, bytes]) -> Columns:
    def alternatives(token: TokenWithLogprobs) -> dict[str, float] | None:
        if token.logprobs is None:
            return None
        top: dict[str, float] = {}
        pairs = zip(token.logprobs.top_ids, token.logprobs.top_logprobs, strict=True)
        for token_id, logprob in [*pairs, (token.token_id, token.logprobs.logprob)]:
            # If two tokens have the same text, keep the likelier, so the maximum is still the greedy token's.
            top.setdefault(_name(token_bytes[token_id]), max(LOWEST, logprob))
        return top

    return {
        "tokens": [_name(token_bytes[token.token_id]) for token in tokens],
        "token_logprobs": [token.logprobs and max(LOWEST, token.logprobs.logprob) for token in tokens],
        "top_logprobs": [alternatives(token) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }


def prompt_entries(tokens: Sequence[TokenWithLogprobs], token_bytes: Mapping[int, bytes]) -> list:
    """vLLM's `prompt_logprobs`. A token's rank is known only if it is among the alternatives."""

    def entry(token_id: int, logprob: float, rank: int | None) -> dict[str, object]:
        return {"logprob": max(LOWEST, logprob), "rank": rank, "decoded_token": _name(token_bytes[token_id])}

    def by_id(token_id: int, logprobs: Logprobs) -> dict[str, object]:
        ranked = enumerate(zip(logprobs.top_ids, logprobs.top_logprobs, strict=True), 1)
        own = {str(token_id): entry(token_id, logprobs.logprob, None)}
        return own | {str(other): entry(other, logprob, rank) for rank, (other, logprob) in ranked}

    return [logprobs and by_id(token_id, logprobs) for token_id, _, logprobs in tokens]


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
