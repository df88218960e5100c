"""Taking a JSON object apart, so that no field is dropped in silence."""

from collections.abc import Mapping
from typing import TypeVar, overload

import orjson

from cluster.errors import InvalidRequest
from router.inputs.client_json import too_deep
from router.inputs.validation import check_count, quoted

T = TypeVar("T")

_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}


class Fields:
    """An object whose fields are taken one by one, so that what is left can be refused. Null is unset."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise InvalidRequest(f"{path or 'the body'} must be a JSON object", path or None)
        self._left = value
        self._prefix = f"{path}." if path else ""

    @classmethod
    def parse(cls, body: bytes) -> "Fields":
        try:
            # This also refuses NaN, lone surrogates and nesting past 1,024 levels.
            return cls(orjson.loads(body))
        except orjson.JSONDecodeError as error:
            raise InvalidRequest(f"the body is not valid JSON: {error}") from None

    def take_any(self, name: str) -> object:
        return self._left.pop(name, None)

    @overload
    def take(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def take(self, name: str, kind: type[T], default: T) -> T: ...
    def take(self, name: str, kind: type, default: object = None) -> object:
        value = self._left.pop(name, None)
        if value is None:
            return default
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind:  # isinstance would take a boolean for an integer
            raise self.error(name, f"must be {_TYPE_NAMES[kind]}")
        return value

    def require(self, name: str, kind: type[T]) -> T:
        value = self.take(name, kind)
        if value is None:
            raise self.error(name, "is required")
        return value

    def require_object(self, name: str) -> "Fields":
        return Fields(self.require(name, dict), self._prefix + name)

    def take_objects(self, name: str, limit: int) -> list["Fields"]:
        items, path = self.take(name, list, []), self._prefix + name
        check_count(path, len(items), limit)  # before converting a million
        return [Fields(item, f"{path}[{index}]") for index, item in enumerate(items)]

    def take_ids(self, name: str) -> list[int] | None:
        ids = self.take(name, list)
        if ids is not None and not all_are(int, ids):
            raise self.error(name, "must be an array of token ids")
        return ids

    def take_json_text(self, name: str) -> str:
        """An object of the client's own design, as text. Empty if unset."""
        value = self.take(name, dict)
        try:
            return "" if value is None else orjson.dumps(value).decode()
        except orjson.JSONEncodeError:
            raise too_deep(self._prefix + name) from None

    def refuse_rest(
        self, harmless: frozenset[str] = frozenset(), neutral: Mapping[str, tuple[object, ...]] | None = None
    ) -> None:
        for name, value in self._left.items():
            allowed = neutral.get(name, ()) if neutral else ()
            if value is None or name in harmless or any(_same(value, other) for other in allowed):
                continue
            advice = "".join(f" or set it to {orjson.dumps(other).decode()}" for other in allowed[:1])
            raise self.error(quoted(name)[1:-1], f"is not supported: leave it out{advice}")

    def error(self, name: str, complaint: str) -> InvalidRequest:
        return InvalidRequest(f"{self._prefix}{name} {complaint}", self._prefix + name)


def all_are(kind: type, values: list) -> bool:
    return set(map(type, values)) <= {kind}


def _same(value: object, other: object) -> bool:
    """In Python 0 equals False, but not in JSON."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)
