import random
from itertools import islice

import pytest

from workers.scheduling.sequence import Sequence
from workers.speculation import ngram
from workers.speculation.ngram import NgramProposer
from workers.speculation.suffix_automaton import SuffixAutomaton


@pytest.mark.parametrize("seed", range(30))
def test_the_index_finds_the_longest_match_and_what_followed_it(seed):
    chance, text = random.Random(seed), ""
    tokens = []
    index = SuffixAutomaton(tokens)
    for _ in range(80):
        text += chance.choice("abcd"[: 1 + seed % 4])
        tokens.append(ord(text[-1]))
        index.advance()
        longest = max(n for n in range(len(text)) if text[len(text) - n :] in text[:-1])
        if not longest:
            assert not list(index.guesses())
            continue
        followers = {
            text[at] for at in range(longest, len(text)) if text[at - longest : at] == text[-longest:]
        }
        first, *_ = guesses = list(islice(index.guesses(), 5))
        assert (first.matched, first.unanimous) == (longest, len(followers) == 1)
        onward = text[-longest:] + "".join(chr(guess.token) for guess in guesses)
        assert chr(first.token) in followers and onward in (text + onward[longest:])[:-1]


def quoting(quoted):
    """Its answer has repeated that many tokens of its prompt."""
    stream = Sequence(1, list(range(100, 200)), 500)
    stream.tokens += range(100, 100 + quoted)
    return stream


def test_a_longer_match_gets_more_proposals_at_better_odds():
    none, short, long = NgramProposer().propose([quoting(0), quoting(1), quoting(40)])
    assert none.token_ids == [] and short.token_ids == [101, 102, 103]
    assert long.token_ids == list(range(140, 155))
    assert long.odds[0] > 0.9 > 0.3 > short.odds[0] and long.odds == sorted(long.odds, reverse=True)


def test_the_tokens_of_a_running_step_are_guessed_and_passed_over():
    stream = quoting(40)
    [whole] = NgramProposer().propose([stream])
    stream.drawn_to, stream.unverified = len(stream.tokens) + 1, 3
    [later] = NgramProposer().propose([stream])
    assert later.token_ids[0] == 144 and later.odds[0] == whole.odds[4]


def test_odds_fall_where_matches_mislead_though_nothing_was_verified():
    proposer, stream, chance = NgramProposer(), quoting(0), random.Random(0)
    for _ in range(300):
        stream.tokens += [chance.randrange(100, 200)]
        proposer.propose([stream])
    stream.tokens += [0, 150]
    assert sum(proposer.propose([stream])[0].odds) < 0.1


def test_a_long_prompt_is_indexed_over_several_steps_and_forgotten_with_its_stream(monkeypatch):
    monkeypatch.setattr(ngram, "INDEXED_IN_A_STEP", 40)
    proposer, stream = NgramProposer(), quoting(40)
    assert [bool(proposer.propose([stream])[0].token_ids) for _ in range(3)] == [False, False, True]
    del stream
    assert not proposer._indexes
