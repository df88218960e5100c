"""Counting a protobuf message's fields before it is parsed.

Parsing holds the GIL for a time proportional to the number of fields, and 8 MiB can hold four million.
"""

import asyncio
from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor

from cluster.errors import TooLarge

MAX_FIELDS = 2**16  # A packed list of token ids counts as one field.
_FIELDS_A_TURN = 1024
_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


async def check_field_count(data: bytes, kind: Descriptor) -> None:
    if len(data) <= MAX_FIELDS:
        return
    for count, _ in enumerate(_fields(data, 0, len(data), kind), 1):
        if count > MAX_FIELDS:
            raise TooLarge(f"the message has more than the limit of {MAX_FIELDS} fields")
        if count % _FIELDS_A_TURN == 0:
            await asyncio.sleep(0)


def _fields(data: bytes, at: int, end: int, kind: Descriptor) -> Iterator[None]:
    """Yields once for each field, at any depth. Malformed bytes are left for the parser to refuse."""
    while at < end:
        yield
        tag, at = _varint(data, at)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _WITH_LENGTH:
            length, at = _varint(data, at)
            field = kind.fields_by_number.get(number) if number < 2**29 else None
            if field and field.message_type:
                yield from _fields(data, at, min(at + length, end), field.message_type)
            at += length
        else:
            at += _FIXED_BYTES.get(wire_type, 0)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns the varint's value and the offset after it."""
    value = count = 0
    for count, byte in enumerate(data[at : at + 10], 1):
        value |= (byte & 0x7F) << 7 * (count - 1)
        if byte < 0x80:
            break
    return value, at + count
