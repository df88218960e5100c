"""The ids of an embedding model's and a reranker's inputs, against transformers' tokenizer."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.errors import ContextExceeded, InvalidRequest
from cluster.model.pooling import detect_task, read_pooling
from router.inputs.model_export import describe_model
from router.inputs.pooling import InputEncoder
from router.inputs.request import PoolingRequest
from router.inputs.tokenizer import ModelTokenizer
from router.inputs.validation import LengthLimit
from tests.support.embedders import amend, tiny_embedder, tiny_reranker, tokenizer_of

LIMIT = LengthLimit(24, "--max-model-len")
texts = st.text("ab é", max_size=30)
quick = settings(max_examples=150, derandomize=True, deadline=None)


@cache
def encoder_of(folder):
    exported = json.loads(describe_model(str(folder)))
    return InputEncoder(read_pooling(folder, detect_task(folder)), ModelTokenizer(exported), exported)


def encode(folder, *inputs, **fields):
    return encoder_of(folder).encode_all(PoolingRequest(inputs=inputs, **fields), LIMIT)


@pytest.fixture(scope="module", params=[("bert", "right"), ("roberta", "right"), ("bert", "left")], ids=str)
def reranker(request, tmp_path_factory):
    folder = tiny_reranker(tmp_path_factory.mktemp("reranker"), request.param[0])
    amend(folder / "tokenizer_config.json", truncation_side=request.param[1])
    return folder


@pytest.fixture(scope="module", params=["bert", "qwen3"])
def embedder(request, tmp_path_factory):
    return tiny_embedder(tmp_path_factory.mktemp("embedder"), request.param)


@quick
@given(query=texts.filter(bool), document=texts, kept=st.integers(5, 30))
def test_a_pair_is_cut_as_transformers_cuts_it(reranker, query, document, kept):
    expected = tokenizer_of(reranker)(
        [query], [document], truncation="longest_first", max_length=min(kept, 24)
    )
    [(ids, second)] = encode(reranker, document, query=query, truncate_prompt_tokens=kept)
    assert [ids] == expected["input_ids"]
    assert second == (expected["token_type_ids"][0].index(1) if "token_type_ids" in expected else 0)


@quick
@given(text=texts.filter(bool), kept=st.integers(3, 24))
def test_a_cut_keeps_the_special_tokens_of_a_text_and_of_ids(embedder, text, kept):
    tokenizer = tokenizer_of(embedder)
    expected = tokenizer(text, truncation=True, max_length=kept)["input_ids"]
    found = encode(embedder, text, tokenizer(text)["input_ids"], truncate_prompt_tokens=kept)
    assert [each.ids for each in found] == [expected, expected]


def test_the_limit_counts_special_tokens_and_names_the_input(embedder):
    room = LIMIT.tokens - len(tokenizer_of(embedder)("")["input_ids"])
    assert len(encode(embedder, "a" * room)[0].ids) == LIMIT.tokens
    with pytest.raises(
        ContextExceeded, match=r"is 24 tokens .* input\[1\] has 25 tokens.*truncate_prompt_tokens"
    ):
        encode(embedder, "a", "a" * (room + 1))
    with pytest.raises(InvalidRequest, match="no room beside"):
        encode(embedder, "a", truncate_prompt_tokens=1)
    assert encode(embedder, "ab", add_special_tokens=False)[0].ids == [97, 98]


def test_the_models_prompts_and_its_lower_case_apply(tmp_path):
    folder = tiny_embedder(tmp_path, options={"do_lower_case": True})
    prompts = {"query": "Q:", "passage": "P:", "bare": ""}
    amend(folder / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="passage")
    for name, text in {None: b"p:x", "query": b"q:x", "bare": b"x"}.items():
        assert encode(folder, "X", prompt_name=name)[0].ids == [257, *text, 258]
    assert encode(folder, "ΟΣ", prompt_name="bare")[0].ids[1:-1] == list("οσ".encode())  # Python would say ς.
    with pytest.raises(InvalidRequest, match="whose prompts are query, passage, bare"):
        encode(folder, "X", prompt_name="other")
    with pytest.raises(InvalidRequest, match="token ids are used as they are"):
        encode(folder, [5], prompt_name="query")
