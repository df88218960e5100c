"""Two small tokenizers, one of each kind that Baton's models use, and services built on them."""

import atexit
import json
import tempfile
from functools import cache
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from cluster.config.settings import Settings
from cluster.model.generation import read_sampling_defaults
from router.inputs import model_export
from router.inputs.template import read_template
from router.inputs.tokenizer import ModelTokenizer
from router.models import ServedModel, ServedModels
from router.outputs.reading import AnswerReading
from router.service import Service

KINDS = ["byte_level", "byte_fallback"]
SPECIALS = ["<unk>", "<s>", "</s>", "<|end|>"]
BOS, EOS, SECOND_EOS = 1, 2, 3
WORDS = ["ok", "ok E", "D x", " x", " hello", " world", "hello", "ab", "aab", "  "]
VOCAB_SIZE = 400  # more than either tokenizer has, as in a model with a padded vocabulary
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'system' and not loop.first %}
        {{ raise_exception('the system message must come first') }}
    {% endif %}
[{{ message.role }}{{ ' ' + message.name if message.name }}] {{ message.content }}{{ eos_token }}
{%- endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""


def _with_words(vocab, words):
    """A BPE vocabulary and merges that build each word from the left."""
    merges = []
    for word in words:
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                vocab.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    return {token: id_ for id_, token in enumerate(vocab)}, merges


def _byte_level():
    # The last two words each hold the end of one character and the start of another.
    words = [word.replace(" ", "Ġ") for word in WORDS] + ["©Ġæ", "¢ð"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE(*_with_words(SPECIALS + alphabet, words)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, "PreTrainedTokenizerFast"


def _byte_fallback():
    """Laid out as Llama 2's file is. AutoTokenizer replaces its normalizer, which changes the ids."""
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", *map(chr, range(33, 127))]
    vocab, merges = _with_words(SPECIALS + alphabet, [word.replace(" ", "▁") for word in WORDS])
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer, "LlamaTokenizer"


def write_tokenizer(path, kind, template=TEMPLATE):
    tokenizer, class_name = {"byte_level": _byte_level, "byte_fallback": _byte_fallback}[kind]()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens(["<think>", "<漢 字>"])
    if kind == "byte_level":  # The other kind spells these tags out.
        tokenizer.add_tokens(["<tool_call>"])
        tokenizer.add_special_tokens(["</tool_call>", "<|python_tag|>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.enable_truncation(8)  # Some published files have this, and transformers ignores it.
    tokenizer.save(str(path / "tokenizer.json"))
    config = {
        "tokenizer_class": class_name,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": template,
    }
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    return path


@cache
def folder(kind):
    directory = tempfile.TemporaryDirectory()
    atexit.register(directory.cleanup)
    return write_tokenizer(Path(directory.name), kind)


@cache
def load_tokenizer(path, chat_template=None):
    return ModelTokenizer(_export(path), chat_template)


@cache
def _export(path):
    """Runs in this process, where the router would start a child that imports transformers again."""
    return json.loads(json.dumps(model_export.describe_tokenizer(str(path))))


def exported(kind):
    return _export(folder(kind))


@cache
def reference(kind):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder(kind))


def one_shot(kind, token_ids):
    return reference(kind).decode(token_ids, skip_special_tokens=True)


@cache
def _ids_by_spelling(kind):
    spellings = load_tokenizer(folder(kind)).spellings
    return {spellings[token_id]: token_id for token_id in range(VOCAB_SIZE)}


def tokens(kind, *pieces):
    """One token for each piece of text."""
    return [_ids_by_spelling(kind)[piece.encode()] for piece in pieces]


def encoded(kind, text):
    """The tokens with which a model would write `text`, tags included."""
    return load_tokenizer(folder(kind)).encode(text, add_special_tokens=False).ids


def byte_tokens(kind, data):
    return [_ids_by_spelling(kind)[bytes([byte])] for byte in data]


def make_service(
    backend,
    kind="byte_level",
    *,
    max_model_len=64,
    api_key=None,
    chat_template=None,
    model_aliases=(),
    inline_reasoning=False,
    **settings,
):
    tokenizer = load_tokenizer(folder(kind), read_template(chat_template) if chat_template else None)
    model = ServedModel(
        name="org/tiny",
        tokenizer=tokenizer,
        reading=AnswerReading(tokenizer, frozenset({EOS, SECOND_EOS}), inline_reasoning=inline_reasoning),
        defaults=read_sampling_defaults(folder(kind)),
        vocab_size=VOCAB_SIZE,
        max_model_len=max_model_len,
        aliases=model_aliases,
    )
    return Service(backend, ServedModels(Settings(), model), api_key=api_key, **settings)
