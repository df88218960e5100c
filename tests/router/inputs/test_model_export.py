"""Tokenizers and templates as older repositories store them."""

import json

import pytest
import sentencepiece

from cluster.config.settings import Settings
from cluster.errors import SetupError
from deploy.model_check import check_model
from router.inputs.model_export import export_model
from router.inputs.tokenizer import ModelTokenizer
from tests.end_to_end.cases import STORY
from tests.support.checkpoints import TINY_CONFIG, config_folder
from workers.sampling.grammar import Vocabulary

CONFIG = TINY_CONFIG | {"model_type": "llama", "vocab_size": 400, "eos_token_id": 2}


def test_a_tokenizer_model_alone_serves_the_router_and_grammars(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(STORY.split(". ")),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        minloglevel=2,
    )
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    (tmp_path / "chat_template.jinja").write_text("plain")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("with tools")
    exported, text = export_model(config_folder(tmp_path, CONFIG)), "The night ferry"

    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text)
    assert ModelTokenizer(exported).encode(text, add_special_tokens=False).ids == expected
    assert (exported["chat_template"], exported["tool_template"]) == ("plain", "with tools")
    grammar = Vocabulary(tmp_path, 400, frozenset({2})).compile(f'start: " {text}"', frozenset())
    for token in expected:
        assert grammar.allowed(may_end=True)[token // 8] >> token % 8 & 1
        grammar.add(token)


@pytest.mark.slow
def test_a_missing_tokenizer_is_noticed_before_the_weights_are_fetched(tmp_path):
    with pytest.raises(SetupError, match=r"cannot load the tokenizer .* --tokenizer"):
        check_model(Settings(model=str(config_folder(tmp_path, CONFIG))), in_host_memory=False)
