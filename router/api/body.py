"""Reading HTTP bodies, with limits on their size, their upload time and the cost of parsing them."""

import asyncio

from starlette.requests import Request

from cluster.errors import InvalidRequest, TooLarge
from router.inputs.budget import Budget
from router.inputs.validation import MAX_BODY_BYTES, MAX_TOKENS_IN_ALL

UPLOAD_S = 120
UPLOADING_BYTES = 256 * 2**20  # the budget for all uploads in progress
# A body's first bytes do not count against the budget, so large uploads cannot crowd out small ones.
SMALL_BYTES = 64 * 1024
# The JSON parser holds the GIL for a time proportional to the number of values, so that number is limited.
MAX_JSON_NODES = 2**18  # objects, arrays and strings, keys included
MAX_JSON_ITEMS = MAX_TOKENS_IN_ALL + MAX_JSON_NODES
_SCAN_BYTES = 64 * 1024


class BodyReader:
    def __init__(self) -> None:
        self._budget = Budget(UPLOADING_BYTES, "large bodies on their way")

    async def read(self, request: Request) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        chunks, size, taken = [], 0, 0
        try:
            async with asyncio.timeout(UPLOAD_S):
                async for chunk in request.stream():
                    _check_size(size := size + len(chunk))
                    if size > SMALL_BYTES:
                        self._budget.take(len(chunk))
                        taken += len(chunk)
                    chunks.append(chunk)
            body = b"".join(chunks)
            chunks.clear()
            if size > MAX_JSON_NODES:
                await _check_value_count(body)
            return body
        except TimeoutError:
            raise InvalidRequest(f"the body did not arrive within {UPLOAD_S} s") from None
        finally:
            self._budget.give_back(taken)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLarge(f"the body is over the limit of {MAX_BODY_BYTES} bytes")


async def _check_value_count(body: bytes) -> None:
    """Estimates the number of values from the punctuation outside strings, yielding between slices."""
    nodes = items = in_string = escaped = 0
    for start in range(0, len(body), _SCAN_BYTES):
        plain = body[start + escaped : start + _SCAN_BYTES].replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = plain.endswith(b"\\")
        runs = plain.split(b'"')
        outside = b"".join(runs[in_string::2])
        strings_begun = (len(runs) - in_string) // 2
        in_string = (in_string + len(runs) - 1) % 2
        nodes += outside.count(b"{") + outside.count(b"[") + strings_begun
        items += outside.count(b",")
        if nodes > MAX_JSON_NODES:
            raise TooLarge(
                f"the body has more than the limit of {MAX_JSON_NODES} objects, arrays and strings"
            )
        if items > MAX_JSON_ITEMS:
            raise TooLarge(f"the body has more than the limit of {MAX_JSON_ITEMS} values")
        await asyncio.sleep(0)
