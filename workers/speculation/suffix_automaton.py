"""An index that finds the longest end of a growing text that occurred earlier in it.

It is a suffix automaton. A state stands for the substrings that end at the same places, and its link leads to
the state of their longest suffix that ends elsewhere too. Adding a token takes amortised constant time.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple


class Guess(NamedTuple):
    token: int
    matched: int  # The tokens before it that are the same as before the earlier occurrence.
    unanimous: bool  # Whether every earlier occurrence of those went on with this token.


class SuffixAutomaton:
    def __init__(self, tokens: Sequence[int], start: int = 0) -> None:
        """Indexes `tokens` from `start` on, one for each call of `advance`. They may only grow."""
        self.stop, self._tokens = start, tokens
        self._next: list[dict[int, int]] = [{}]
        self._link, self._length = [-1], [0]
        self._end = [start]  # where one occurrence ends
        self._whole = 0  # the state of the whole text

    def advance(self) -> None:
        nexts, links, lengths, ends = self._next, self._link, self._length, self._end
        token, state, new = self._tokens[self.stop], self._whole, len(nexts)
        if state:  # A recent occurrence is the better guide.
            ends[links[state]] = self.stop
        self.stop += 1
        self._whole = self._add_state({}, 0, lengths[state] + 1, self.stop)
        while state >= 0 and token not in nexts[state]:
            nexts[state][token], state = new, links[state]
        if state < 0:
            return
        links[new] = old = nexts[state][token]
        if lengths[old] > lengths[state] + 1:  # Only its shorter substrings end here too, so it splits.
            links[new] = links[old] = self._add_state(
                nexts[old].copy(), links[old], lengths[state] + 1, ends[old]
            )
            while state >= 0 and nexts[state].get(token) == old:
                nexts[state][token], state = links[new], links[state]

    def guesses(self) -> Iterator[Guess]:
        """What followed the longest match. Once that reaches the end of the text, it repeats for ever."""
        if (state := self._link[self._whole]) <= 0:
            return
        source, matched = self._end[state], self._length[state]
        for ahead in count():
            token, onward = self._tokens[source + ahead % (self.stop - source)], self._next[state]
            yield Guess(token, matched + ahead, len(onward) <= 1)
            state = onward.get(token, state)

    def _add_state(self, nexts: dict[int, int], link: int, length: int, end: int) -> int:
        self._next.append(nexts)
        self._link.append(link)
        self._length.append(length)
        self._end.append(end)
        return len(self._next) - 1
