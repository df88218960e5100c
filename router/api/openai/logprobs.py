"""OpenAI's two shapes for log-probabilities. Each is an object of arrays, so pieces join by concatenation."""

from collections.abc import Mapping, Sequence

from router.outputs.choice import Scored

Columns = dict[str, list]

LOWEST = -9999.0  # JSON has no minus infinity.


def chat_columns(scored: Sequence[Scored], token_bytes: Mapping[int, bytes]) -> Columns:
    def entry(token_id: int, logprob: float) -> dict[str, object]:
        spelling = token_bytes[token_id]
        return {"token": _name(spelling), "logprob": max(LOWEST, logprob), "bytes": list(spelling)}

    return {
        "content": [
            entry(token_id, score.logprob)
            | {"top_logprobs": list(map(entry, score.top_ids, score.top_logprobs))}
            for token_id, _, score in scored
            if score
        ]
    }


def completion_columns(scored: Sequence[Scored], token_bytes: Mapping[int, bytes]) -> Columns:
    def alternatives(token: Scored) -> dict[str, float] | None:
        if token.score is None:
            return None
        top: dict[str, float] = {}
        pairs = zip(token.score.top_ids, token.score.top_logprobs, strict=True)
        for token_id, logprob in [*pairs, (token.token_id, token.score.logprob)]:
            # Two tokens may have one name. The likelier keeps it, so that the maximum is the greedy choice's.
            top.setdefault(_name(token_bytes[token_id]), max(LOWEST, logprob))
        return top

    return {
        "tokens": [_name(token_bytes[token.token_id]) for token in scored],
        "token_logprobs": [token.score and max(LOWEST, token.score.logprob) for token in scored],
        "top_logprobs": [alternatives(token) for token in scored],
        "text_offset": [token.offset for token in scored],
    }


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
