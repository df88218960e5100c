"""JSON that a client embeds in a request: schemas, a call's arguments, a template's variables."""

import orjson

from cluster.errors import InvalidRequest

MAX_EMBEDDED_CHARS = 256 * 1024
MAX_EMBEDDED_DEPTH = 64
TOO_DEEP = f"is nested deeper than the limit of {MAX_EMBEDDED_DEPTH} levels"


def read_object(text: str, field: str) -> dict:
    """Parses a JSON object, bounding its size and depth because templates and compilers recurse over it."""
    if len(text) > MAX_EMBEDDED_CHARS:
        raise InvalidRequest(
            f"{field} has {len(text)} characters, and the limit is {MAX_EMBEDDED_CHARS}", field
        )
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"{field} is not valid JSON: {error}", field) from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{field} must be a JSON object", field)
    level: list[dict | list] = [value]
    for _ in range(MAX_EMBEDDED_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return value
    raise InvalidRequest(f"{field} {TOO_DEEP}", field)
