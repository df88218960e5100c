"""A model's tokenizer and chat template, giving AutoTokenizer's ids without importing transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from cluster.errors import InvalidRequest
from router.inputs.conversation import Conversation
from router.inputs.spellings import Spellings
from router.inputs.template import ChatTemplate
from router.inputs.tool_format import CLOSE_TAG, OPEN_TAG, PROMPTED, ToolTemplate


class ModelTokenizer:
    """Safe to use from several threads."""

    def __init__(self, exported: Mapping[str, Any], chat_template: str | None = None) -> None:
        """`exported` comes from `export_model`. The source `chat_template` replaces the model's own."""
        self._tokenizer = tokenizers.Tokenizer.from_str(exported["tokenizer"])
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = exported["split_special_tokens"]
        self.longest_token_chars = max(map(len, self._tokenizer.get_vocab()))

        self._template: ChatTemplate | None = None
        self._tool_template: ToolTemplate | None = None
        if source := chat_template or exported["chat_template"]:
            names = exported["special_tokens"]
            self._template = ChatTemplate(source, names)
            self._tool_template = ToolTemplate(
                ChatTemplate(chat_template or exported["tool_template"], names)
            )
        self.tool_format = self._tool_template.tool_format if self._tool_template else PROMPTED

        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens = {token.content: id_ for id_, token in added.items()}
        special = {id_ for id_, token in added.items() if token.special}
        tags = {self.added_tokens.get(tag) for tag in (OPEN_TAG, CLOSE_TAG)}
        self.spellings = Spellings(self._tokenizer, hidden=special)
        self.spellings_with_tool_tags = Spellings(self._tokenizer, hidden=special - tags)
        self.full_spellings = Spellings(self._tokenizer, hidden=())

    def render(self, chat: Conversation) -> str:
        if self._template is None or self._tool_template is None:
            raise InvalidRequest(
                "this model has no chat template: send a prompt, or serve it with --chat-template", "messages"
            )
        return (self._tool_template if chat.involves_tools else self._template).render(chat)

    def encode(self, text: str, *, add_special_tokens: bool, offsets: bool = False) -> tokenizers.Encoding:
        """Check the result's length before reading its `ids`, since building a huge list holds the GIL."""
        # Unlike `encode`, the batch calls release the GIL.
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        return encode([text], add_special_tokens=add_special_tokens)[0]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens are kept in the text."""
        return self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]
