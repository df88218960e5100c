"""Names for pages of KV, on which routers and workers agree."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b


def extend_keys(keys: list[bytes], tokens: Sequence[int], salt: bytes, page_size: int) -> None:
    """Appends a key for each full page of `tokens` that has none yet.

    A key covers the salt and every token up to its page's end, so equal keys mean equal KV. The hash is a
    strong one because a collision would hand one user another's context.
    """
    key = keys[-1] if keys else blake2b(salt, digest_size=32, person=b"salt").digest()
    for start in range(len(keys) * page_size, len(tokens) - page_size + 1, page_size):
        key = blake2b(key + array("I", tokens[start : start + page_size]), digest_size=32).digest()
        keys.append(key)
