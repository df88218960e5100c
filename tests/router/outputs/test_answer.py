import itertools

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from router.inputs.spellings import Spellings
from router.outputs.answer import Answer, Finish
from router.outputs.detokenizer import Detokenizer
from router.outputs.stops import StopMatcher
from tests.support.tokenizers import (
    EOS,
    KINDS,
    VOCAB_SIZE,
    byte_tokens,
    folder,
    load_tokenizer,
    one_shot,
    reference,
    tokens,
)

examples = settings(deadline=None, derandomize=True, max_examples=150)
group_sizes = st.lists(st.integers(1, 6), min_size=1, max_size=8)
any_token = st.integers(0, VOCAB_SIZE - 1)


def run(kind, token_ids, sizes=(1,), *, stop=(), stop_ids=frozenset(), continues=False):
    """The texts, the tokens kept and the answer, when the tokens come in groups of these sizes."""
    detokenizer = Detokenizer(load_tokenizer(folder(kind)).spellings, continues=continues)
    answer = Answer(detokenizer, stop=stop, stop_ids=stop_ids, max_tokens=len(token_ids))
    texts, kept, sizes = [], [], itertools.cycle(sizes)
    while not answer.finish:
        text, new = answer.extend(token_ids[len(kept) : len(kept) + next(sizes)])
        texts.append(text)
        kept += new
    return texts, kept, answer


@pytest.fixture(autouse=True, scope="module")
def loaded_beforehand():
    """Loads the tokenizers first, or hypothesis would mistake that for slow data generation."""
    for kind in KINDS:
        reference(kind)


@st.composite
def fallback_tokens(draw):
    """Any tokens, but each run of byte tokens is whole characters, or else is wholly invalid."""
    byte_id = reference("byte_fallback").convert_tokens_to_ids("<0x00>")
    word = st.integers(byte_id + 256, len(reference("byte_fallback")) - 1)
    silent = st.sampled_from([EOS, VOCAB_SIZE - 1])
    data = st.text(max_size=3).map(str.encode) | st.sampled_from(
        [b" ", b"\xff\x80", b"\xf0\x9f\x9a", b"\xe6"]
    )
    ids = []
    for _ in range(draw(st.integers(1, 6))):
        ids += draw(st.lists(silent, max_size=1))
        ids += [byte_id + byte for byte in draw(data)] + draw(st.lists(word, min_size=1, max_size=3))
    return ids


@examples
@given(st.lists(any_token, min_size=1), group_sizes)
def test_byte_level_deltas_join_to_the_one_shot_decode(token_ids, sizes):
    assert "".join(run("byte_level", token_ids, sizes)[0]) == one_shot("byte_level", token_ids)


@examples
@given(fallback_tokens(), group_sizes)
def test_byte_fallback_deltas_join_to_the_one_shot_decode(token_ids, sizes):
    assert "".join(run("byte_fallback", token_ids, sizes)[0]) == one_shot("byte_fallback", token_ids)


@examples
@given(fallback_tokens(), group_sizes)
def test_a_continuation_is_what_the_answer_adds_to_the_prompt(token_ids, sizes):
    texts, _, _ = run("byte_fallback", token_ids, sizes, continues=True)
    assert "ok" + "".join(texts) == one_shot("byte_fallback", tokens("byte_fallback", "ok") + token_ids)


def test_an_invalid_byte_does_not_blot_out_the_characters_before_it():
    # The one-shot decode turns the whole run into U+FFFD, which a stream could match only by stalling.
    token_ids = reference("byte_fallback").convert_tokens_to_ids(["<0xC3>", "<0xA9>", "<0xF0>", "<0x9F>"])
    assert "".join(run("byte_fallback", token_ids)[0]) == "é\ufffd\ufffd"


@pytest.mark.parametrize("decoder", [None, tokenizers.decoders.Metaspace(), tokenizers.decoders.WordPiece()])
def test_other_decoders(decoder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "b": 1, "##c": 2}, unk_token="b"))
    if decoder:
        tokenizer.decoder = decoder
    for token_ids in itertools.product(range(3), repeat=3):
        detokenizer = Detokenizer(Spellings(tokenizer, hidden=()), continues=False)
        assert "".join(map(detokenizer.push, token_ids)) == tokenizer.decode(token_ids)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("byte", [0x80, 0xFF, 0xF0])
def test_invalid_bytes_keep_flowing_and_the_end_is_flushed(kind, byte):
    token_ids = byte_tokens(kind, bytes([byte]) * 5000 + "🚀".encode()[:2])
    texts, _, answer = run(kind, token_ids, stop=["never"])
    assert set(texts[1:4999]) == {"\ufffd"}
    assert "".join(texts) == one_shot(kind, token_ids)
    assert answer.finish == Finish.LENGTH


def test_text_held_for_a_stop_string_is_shorter_than_it():
    matcher = StopMatcher(["a" * 9 + "b"])
    assert [matcher.push("a") for _ in range(1000)] == [""] * 9 + ["a"] * 991
    assert matcher.push("c") == "a" * 9 + "c"


def oracle(kind, token_ids, stop):
    """Decodes every prefix afresh."""
    for count in range(1, len(token_ids) + 1):
        text = one_shot(kind, token_ids[:count])
        if starts := [text.index(string) for string in stop if string in text]:
            return text[: min(starts)], count, Finish.STOP
        if token_ids[count - 1] == EOS:
            return text, count, Finish.STOP
    return text, count, Finish.LENGTH


@pytest.mark.parametrize("kind", KINDS)
@examples
@given(
    pieces=st.lists(st.sampled_from(["a", "b", "ab", "aab", " ", " x", "  ", "\n"]), min_size=1, max_size=20),
    ends_with_eos=st.booleans(),
    stop=st.lists(st.text("ab x\n", min_size=1, max_size=4), max_size=3),
    sizes=group_sizes,
)
def test_stop_strings_agree_with_the_oracle_for_any_grouping(kind, pieces, ends_with_eos, stop, sizes):
    token_ids = tokens(kind, *pieces) + [EOS] * ends_with_eos
    texts, kept, answer = run(kind, token_ids, sizes, stop=stop, stop_ids=frozenset({EOS}))
    assert ("".join(texts), answer.token_count, answer.finish) == oracle(kind, token_ids, stop)
    assert kept == token_ids[: answer.token_count]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stop_string_ends_at_the_last_byte_of_its_last_character(kind):
    token_ids = byte_tokens(kind, "a漢🚀b".encode())
    texts, kept, _ = run(kind, token_ids, [20], stop=["漢🚀"])
    assert (texts, kept) == (["a"], token_ids[:-1])
