"""--tokenizer reaches the router's text and the workers' grammars."""

import json

import pytest

from cluster.errors import SetupError
from cluster.model.hub import fetch_tokenizer
from router.inputs.model_export import describe_model
from tests.support import tokenizers
from tests.support.bare import Bare
from tests.support.checkpoints import config_folder, tiny_checkpoint

KIND = "byte_level"


def test_prompts_grammars_and_the_end_of_an_answer_follow_the_other_tokenizer(tmp_path):
    model = tiny_checkpoint(tmp_path, vocab_size=tokenizers.VOCAB_SIZE, eos_token_id=tokenizers.SECOND_EOS)
    messages = [{"role": "user", "content": "hello world"}]
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "hello world"}}}
    with Bare(model, colocated=1, tokenizer=str(tokenizers.folder(KIND))) as cluster:
        reply = cluster.openai.chat.completions.create(
            model=cluster.model,
            messages=messages,
            response_format=schema,
            logit_bias={tokenizers.EOS: 100},
            extra_body={"return_token_ids": True},
        )
    [choice] = reply.choices
    assert (json.loads(choice.message.content), choice.token_ids[-1]) == ("hello world", tokenizers.EOS)
    expected = tokenizers.reference(KIND).apply_chat_template(messages, add_generation_prompt=True)
    assert reply.usage.prompt_tokens == len(expected["input_ids"])


def test_a_folder_with_no_tokenizer_or_with_too_large_a_one_is_refused(tmp_path):
    model = config_folder(tmp_path, {"model_type": "llama", "vocab_size": 100})
    with pytest.raises(SetupError, match=r"--tokenizer .* has no tokenizer\.json"):
        fetch_tokenizer(str(model))
    with pytest.raises(ValueError, match="the model has only 100"):
        describe_model(str(model), str(tokenizers.folder(KIND)))
