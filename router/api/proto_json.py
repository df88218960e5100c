"""Protobuf messages as plain JSON values."""

from collections.abc import Mapping, Sequence

from google.protobuf.message import Message


def as_json(message: Message) -> dict[str, object]:
    """Unlike protobuf's own mapping, this keeps every key and writes 64-bit integers as numbers."""
    return {field.name: _value(getattr(message, field.name)) for field in message.DESCRIPTOR.fields}


def _value(value: object) -> object:
    if isinstance(value, Message):
        return as_json(value)
    if isinstance(value, Mapping):
        return {key: _value(value[key]) for key in sorted(value)}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_value(item) for item in value]
    return value
