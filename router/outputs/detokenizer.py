"""Incremental detokenising: token ids to text, one token at a time and at constant cost.

Each token stands for some bytes, and an incremental UTF-8 decoder holds back at most an unfinished
character. The usual way, decoding a window of tokens again at every step, stalls on a long run of invalid
bytes.
"""

import codecs
from collections.abc import Sequence
from itertools import accumulate

from router.inputs.prompts import Echo
from router.inputs.spellings import Spellings


class Detokenizer:
    """Decodes one answer. If the answer `continues` other text, its leading space is kept."""

    def __init__(self, spellings: Spellings, *, continues: bool) -> None:
        self._spellings = spellings
        self._started = continues
        self._utf8 = codecs.getincrementaldecoder("utf-8")(spellings.on_invalid_bytes)

    def push(self, token_id: int) -> str:
        """Returns the characters that this token completes."""
        spelling = self._spellings[token_id]
        if not self._started and spelling:
            self._started = True
            spelling = self._spellings.at_start(token_id)
        return self._utf8.decode(spelling)

    def flush(self) -> str:
        """Ends the text: an unfinished character becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)


def echo_of_ids(spellings: Spellings, token_ids: Sequence[int]) -> Echo:
    """Decodes a prompt that the client sent as token ids, so that it can be echoed."""
    detokenizer = Detokenizer(spellings, continues=False)
    pieces = [detokenizer.push(token_id) for token_id in token_ids]
    return Echo("".join(pieces) + detokenizer.flush(), [0, *accumulate(map(len, pieces[:-1]))])
