"""Tiny embedding models and rerankers, laid out as sentence-transformers saves them, and their references."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import processors

from tests.support.checkpoints import TINY_CONFIG, byte_tokenizer

PAD, FIRST, SEPARATOR = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
POSITIONS = 202
ENCODER_CONFIG = {
    "vocab_size": 259,
    "hidden_size": 72,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": 1,  # RoBERTa counts its positions from here.
    "bos_token_id": None,
    "eos_token_id": None,
}
TEXTS = ["a", "A relay race", "\x01 is RoBERTa's padding \x01!", "é 漢 🚀 " * 5, "Pass the baton. " * 11]


def tiny_embedder(folder, model_type="bert", modes=("mean",), *, normalize=True, options=None, **config):
    """A decoder is saved as Qwen3-Embedding is: it names the language model's class, but has no head."""
    folder = _save(folder, model_type, transformers.AutoModel, config)
    if model_type not in ("bert", "roberta", "xlm-roberta"):
        name = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]].__name__
        amend(folder / "config.json", architectures=[name])
    names = ["Transformer", "Pooling", *["Normalize"] * normalize]
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{name}" * bool(n),
            "type": f"sentence_transformers.models.{name}",
        }
        for n, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    amend(folder / "1_Pooling/config.json", word_embedding_dimension=width, pooling_mode=list(modes))
    amend(folder / "sentence_bert_config.json", **{"max_seq_length": 192} | (options or {}))
    return folder


def tiny_reranker(folder, model_type="bert", **config):
    return _save(
        folder, model_type, transformers.AutoModelForSequenceClassification, {"num_labels": 1} | config
    )


def amend(path, **settings):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def reference_embedding(folder, given, modes=("mean",), *, normalize=True):
    """Of a text or of token ids, computed alone."""
    ids = tokenizer_of(folder)(given)["input_ids"] if isinstance(given, str) else given
    with torch.no_grad():
        states = _model(Path(folder), "AutoModel")(torch.tensor([ids])).last_hidden_state[0]
    weights = torch.arange(1.0, len(ids) + 1)
    pooled = {
        "cls": states[0],
        "max": states.amax(0),
        "mean": states.mean(0),
        "mean_sqrt_len_tokens": states.sum(0) / len(ids) ** 0.5,
        "weightedmean": weights @ states / weights.sum(),
        "lasttoken": states[-1],
    }
    vector = torch.cat([pooled[mode] for mode in modes])
    return vector / vector.norm() if normalize else vector


def reference_logit(folder, query, document, **truncation):
    pair = tokenizer_of(folder)([query], [document], return_tensors="pt", **truncation)
    with torch.no_grad():
        return _model(Path(folder), "AutoModelForSequenceClassification")(**pair).logits[0, 0]


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(torch.as_tensor(found), torch.as_tensor(expected), atol=tolerance, rtol=0)


@cache
def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@cache
def _model(folder, kind):
    return getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32).eval()


def _save(folder, model_type, kind, overrides):
    is_encoder = model_type in ("bert", "roberta", "xlm-roberta")
    config = transformers.AutoConfig.for_model(
        model_type, **(ENCODER_CONFIG if is_encoder else TINY_CONFIG) | overrides
    )
    model, generator = kind.from_config(config, dtype=torch.float32), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_gain = noise.dim() == 1 and name.endswith("weight")
        parameter.data = 1 + 0.3 * noise if is_gain else noise * (1.5 / noise.shape[-1] ** 0.5)
    model.save_pretrained(folder)

    backend, ids = byte_tokenizer().backend_tokenizer, [(FIRST, 257), (SEPARATOR, 258)]
    if model_type == "bert":
        backend.post_processor = processors.BertProcessing(ids[1], ids[0])
    elif is_encoder:
        backend.post_processor = processors.RobertaProcessing(ids[1], ids[0])
    else:
        backend.post_processor = processors.TemplateProcessing(f"$A {SEPARATOR}", special_tokens=ids[1:])
    inputs = ["input_ids", *["token_type_ids"] * (model_type == "bert"), "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=PAD, model_input_names=inputs
    )
    tokenizer.save_pretrained(folder)
    return Path(folder)
