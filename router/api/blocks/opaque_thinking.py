"""Thinking as an opaque string, for clients that send back only that part of a block.

The string is encoded and not encrypted, since the client may read the thinking anyway.
"""

from base64 import b64decode, b64encode

PREFIX = "baton:"


def pack_thinking(text: str) -> str:
    return PREFIX + b64encode(text.encode()).decode()


def unpack_thinking(packed: str) -> str:
    """A string that another provider wrote gives no thinking."""
    try:
        return b64decode(packed.removeprefix(PREFIX)).decode() if packed.startswith(PREFIX) else ""
    except ValueError:
        return ""
