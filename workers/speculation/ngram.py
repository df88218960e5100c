"""Proposes what followed the longest match in a stream's own text, or what its grammar forces."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import islice
from weakref import WeakKeyDictionary

from workers.speculation.proposer import LEAST_ODDS, Acceptance, Proposal, Stream
from workers.speculation.suffix_automaton import Guess, SuffixAutomaton

MOST_PROPOSALS = 15
# The index takes about 400 bytes and 2 microseconds a token. These bound its memory and a step's delay.
INDEXED_PROMPT_TOKENS, INDEXED_IN_ALL = 32768, 1 << 19
INDEXED_IN_A_STEP = 1024
# Acceptance is measured apart for matches of at least each of these lengths.
MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
REMEMBERED_GUESSES = 256
_NOTHING = Proposal([], [])


class NgramProposer:
    """Every token of an answer shows whether the guess for it was right, so learning needs no proposals."""

    drafts = False

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Stream, SuffixAutomaton] = WeakKeyDictionary()
        self._acceptance = {
            (sampled, unanimous): [Acceptance(n / (n + 3), REMEMBERED_GUESSES) for n in MATCH_LENGTHS]
            for sampled in (False, True)
            for unanimous in (False, True)
        }

    def propose(self, streams: Sequence[Stream]) -> list[Proposal]:
        proposals, allowance = [], INDEXED_IN_A_STEP
        for stream in streams:
            if not (index := self._indexes.get(stream)):
                start = max(
                    0, len(stream.tokens) - min(INDEXED_PROMPT_TOKENS, INDEXED_IN_ALL // len(streams))
                )
                index = self._indexes[stream] = SuffixAutomaton(stream.tokens, start)
            due = min(len(stream.tokens) - index.stop, max(allowance, 0) + MOST_PROPOSALS + 1)
            allowance -= due
            self._catch_up(stream, index, due)
            if stream.processor and (forced := stream.processor.forced_after(stream.tokens)[:MOST_PROPOSALS]):
                proposals.append(Proposal(forced, [1.0] * len(forced)))
            else:
                proposals.append(self._match(stream, index) if index.stop == len(stream.tokens) else _NOTHING)
        return proposals

    def observe(self, stream: Stream, proposed: int, accepted: int) -> None:
        pass

    def _catch_up(self, stream: Stream, index: SuffixAutomaton, tokens: int) -> None:
        for position in range(index.stop, index.stop + tokens):
            if position >= stream.prompt_len and (guess := next(index.guesses(), None)):
                self._acceptance_of(stream, guess).count(guess.token == stream.tokens[position])
            index.advance()

    def _match(self, stream: Stream, index: SuffixAutomaton) -> Proposal:
        """A running step's tokens are guessed too, and the proposals help only if those are right."""
        token_ids, odds, chance, unheard = [], [], 1.0, stream.unheard
        for guess in islice(index.guesses(), unheard + MOST_PROPOSALS):
            if (chance := chance * self._acceptance_of(stream, guess).rate) < LEAST_ODDS:
                break
            token_ids.append(guess.token)
            odds.append(chance)
        return Proposal(token_ids[unheard:], odds[unheard:])

    def _acceptance_of(self, stream: Stream, guess: Guess) -> Acceptance:
        by_length = self._acceptance[stream.sampling.temperature > 0, guess.unanimous]
        return by_length[bisect_right(MATCH_LENGTHS, guess.matched) - 1]
