import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.errors import InvalidRequest, SetupError
from cluster.model.hub import fetch_model
from router.inputs.conversation import Conversation, ConversationMessage
from router.inputs.model_export import export_model
from router.inputs.template import ChatTemplate
from router.inputs.tokenizer import ModelTokenizer
from router.outputs.detokenizer import Detokenizer
from tests.support.tokenizers import BOS, KINDS, folder, load_tokenizer, reference, write_tokenizer

CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " hello é 漢 🚀 <b>\n"},
    {"role": "assistant", "content": "world"},
    {"role": "user", "content": "{{ 1 + 1 }}", "name": "ann"},
]
CHAT = Conversation([ConversationMessage(**message) for message in CONVERSATION])


@pytest.mark.parametrize("kind", KINDS)
@settings(deadline=None, derandomize=True, max_examples=60)
@given(pieces=st.lists(st.text(max_size=5) | st.sampled_from([" ", "hello", " world", "</s>", "<think>"])))
def test_ids_equal_auto_tokenizer(kind, pieces):
    text = "".join(pieces)
    assert load_tokenizer(folder(kind)).encode(text, add_special_tokens=True).ids == reference(kind).encode(
        text
    )


@pytest.mark.parametrize("kind", KINDS)
def test_chat_ids_equal_auto_tokenizer(kind):
    tokenizer = load_tokenizer(folder(kind))
    ids = tokenizer.encode(tokenizer.render(CHAT).text, add_special_tokens=False).ids
    assert ids == reference(kind).apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    assert ids.count(BOS) == 1


@pytest.mark.slow
def test_a_real_model_agrees_on_its_template_and_on_every_token():
    from transformers import AutoTokenizer

    path = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    ours, theirs = ModelTokenizer(export_model(path)), AutoTokenizer.from_pretrained(path)
    expected = theirs.apply_chat_template(CONVERSATION[1:], add_generation_prompt=True)["input_ids"]
    assert (
        ours.encode(ours.render(Conversation(CHAT.messages[1:])).text, add_special_tokens=False).ids
        == expected
    )

    every_token = list(range(len(theirs)))
    detokenizer = Detokenizer(ours.spellings, continues=False)
    text = "".join(map(detokenizer.push, every_token)) + detokenizer.flush()
    assert text == theirs.decode(every_token, skip_special_tokens=True)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson }} {{ messages[1] | tojson(indent=2) }}",
        "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\na\n{% endfor %}\n",
        "{% for m in messages %}{% generation %}{{ m.content | trim }}{% endgeneration %}|{% endfor %}",
        "{% set n = namespace(i=0) %}{% for m in messages %}{% set n.i = n.i + 1 %}{% endfor %}{{ n.i }}",
        "{{ tools is none }} {{ documents is none }} {{ strftime_now('%Y') | length }} {{ dict(a=1) }}",
    ],
)
def test_templates_render_as_in_transformers(source):
    expected = reference("byte_level").apply_chat_template(CONVERSATION, chat_template=source, tokenize=False)
    assert ChatTemplate(source, {}).render(CHAT) == expected


def test_a_template_stays_in_its_sandbox():
    with pytest.raises(InvalidRequest, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render(CHAT)
    assert "called" not in ChatTemplate(
        "{% macro m() %}{{ 'call' ~ 'ed' }}{% endmacro %}{{ namespace(__html__=m) | safe }}", {}
    ).render(CHAT)


def test_a_broken_template_is_a_setup_error():
    with pytest.raises(SetupError, match="chat template"):
        ChatTemplate("{% for %}", {})


@pytest.mark.slow
def test_a_folder_without_a_tokenizer_is_a_setup_error(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(SetupError, match="cannot load the tokenizer"):
        export_model(tmp_path)


@pytest.mark.slow
def test_the_router_loads_neither_torch_nor_a_models_code_and_prints_nothing(tmp_path):
    write_tokenizer(tmp_path, "byte_level", template=None)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": [None, "custom.Custom"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "auto_map": {"AutoConfig": "custom.Custom"}}'
    )
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    program = """
import asyncio, sys
import router.api.listeners
from cluster.errors import InvalidRequest
from cluster.config.settings import Settings
from router.service import build_service
from router.inputs.conversation import Conversation, ConversationMessage
from router.inputs.request import GenerationRequest
class Backend:
    def kv_token_limit(self): return None
    def check_room(self, background): pass
service = build_service(Backend(), Settings(model=sys.argv[1]))
assert service.length_limit().tokens == 2048  # the default of transformers' LlamaConfig
chat = Conversation([ConversationMessage("user", "hello")])
try:
    asyncio.run(service.start(GenerationRequest(prompts=[chat])))
except InvalidRequest as error:
    print(error)
assert not {"torch", "transformers"} & set(sys.modules)
"""
    child = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
    assert "has no chat template" in child.stdout
    assert not (tmp_path / "ran").exists()
