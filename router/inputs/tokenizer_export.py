"""A script that prints, as JSON, the tokenizer that transformers builds from a model's folder.

AutoTokenizer amends tokenizer.json by model family, so only it knows the right ids. But importing it loads
torch, and hiding torch from it lasts for the life of the process. So it gets a short process of its own.
"""

import json
import sys


def describe(folder: str) -> dict[str, object]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if not tokenizer.backend_tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        raise ValueError("it has no vocabulary; is tokenizer.json missing?")
    return {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "split_special_tokens": tokenizer.split_special_tokens,
        "special_tokens": tokenizer.special_tokens_map,
        "chat_template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
        # Some models have a second template, for chats with tools.
        "tool_template": tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else None,
    }


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # Hiding torch saves seconds of imports.
    try:
        print(json.dumps(describe(sys.argv[1])))
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
