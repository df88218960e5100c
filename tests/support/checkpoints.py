"""Tiny random checkpoints that can be served end to end, and transformers' answers for any checkpoint."""

import json
from functools import lru_cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 256, 257 and 258, after the bytes
EOS_ID = 258
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY_CONFIG = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": EOS_ID,
}
LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
QWEN_72B = {
    "model_type": "qwen2",
    "vocab_size": 152_064,
    "hidden_size": 8192,
    "intermediate_size": 29_568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32_768,
    "rope_theta": 1_000_000.0,
}

transformers.logging.disable_progress_bar()


def tiny_checkpoint(
    folder, architecture="llama", *, seed=0, max_shard_size="1GB", **config_overrides
) -> Path:
    folder = Path(folder)
    config = transformers.AutoConfig.for_model(architecture, **TINY_CONFIG | config_overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data = _lively(name, torch.randn(parameter.shape, generator=generator))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save_pretrained(folder)
    forget_references()
    return folder


def forget_references() -> None:
    """A folder may have been written anew."""
    _reference_model.cache_clear()


def config_folder(folder, config) -> Path:
    """A model that is only its config.json."""
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return Path(folder)


def reference_tokens(folder, prompt_ids, count) -> list[int]:
    """Greedy, in float32, with no stop at EOS and nothing taken from generation_config.json."""
    prompt = torch.tensor([list(prompt_ids)])
    output = _reference_model(Path(folder)).generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False
    )
    return output[0, prompt.shape[1] :].tolist()


def is_reference_answer(folder, prompt_ids, answer) -> bool:
    """Whether `reference_tokens` would give `answer`."""
    given = torch.tensor([[*prompt_ids, *answer[:-1]]])
    with torch.no_grad():
        logits = _reference_model(Path(folder))(given, use_cache=False, logits_to_keep=len(answer)).logits[0]
    return logits.argmax(1).tolist() == list(answer)


def assert_equals_reference(folder, prompt_ids, answer, logprobs, tolerance=5e-4) -> None:
    """The answer is transformers' greedy one, with its logprobs."""
    expected = reference_logits(folder, [*prompt_ids, *answer[:-1]])[-len(answer) :].log_softmax(1)
    assert answer == expected.argmax(1).tolist()
    torch.testing.assert_close(logprobs, expected.amax(1), atol=tolerance, rtol=0)


def reference_logits(folder, token_ids) -> torch.Tensor:
    """`[len(token_ids), vocabulary]`, in float32."""
    with torch.no_grad():
        return _reference_model(Path(folder))(torch.tensor([list(token_ids)]), use_cache=False).logits[0]


@lru_cache(maxsize=4)
def _reference_model(folder):
    config = json.loads((folder / "config.json").read_text())
    kind = getattr(transformers, config.get("architectures", ["AutoModelForCausalLM"])[0])
    # Not every attention implementation has soft caps and sinks.
    attention = None if config["model_type"] in ARCHITECTURES else "eager"
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)
    model.generation_config = transformers.GenerationConfig()
    return model.eval()


def _lively(name, noise):
    """With transformers' own initial values, attention is flat and a model repeats one token for ever."""
    if name.endswith("bias"):
        return 0.2 * noise
    if name == "model.norm.weight":
        return noise  # Mixed signs keep a tied head from echoing its input.
    if "norm" in name:
        return 1 + 0.3 * noise
    gain = 1.5 if "q_proj" in name or "k_proj" in name else 2.0 if "embed" in name or "head" in name else 1.0
    return gain * noise / noise.shape[1] ** 0.5


def byte_tokenizer():
    """One token a byte, whose id is the byte's value."""
    # Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 up.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (symbol for symbol in alphabet if ord(symbol) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[-1], chat_template=CHAT_TEMPLATE
    )
