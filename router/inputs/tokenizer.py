"""A model's tokenizer and chat template, giving AutoTokenizer's ids without importing transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import normalizers

from cluster.errors import InvalidRequest
from router.inputs.chat_format import ChatFormat, RenderedChat
from router.inputs.conversation import Conversation
from router.inputs.spellings import Spellings


class ModelTokenizer:
    """Safe to use from several threads."""

    def __init__(self, exported: Mapping[str, Any], chat_template: str | None = None) -> None:
        """`exported` comes from `export_model`. The source `chat_template` replaces the model's own."""
        self._tokenizer = tokenizers.Tokenizer.from_str(exported["tokenizer"])
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = exported["split_special_tokens"]
        self.longest_token_chars = max(map(len, self._tokenizer.get_vocab()))

        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens = {token.content: id_ for id_, token in added.items()}
        self._special_ids = {id_ for id_, token in added.items() if token.special}
        self._spellings_by_tags: dict[frozenset[str], Spellings] = {}
        self.spellings = self.spellings_with(frozenset())
        self.full_spellings = Spellings(self._tokenizer, hidden=())

        self.chat_format: ChatFormat | None = None
        if source := chat_template or exported["chat_template"]:
            tool_source = chat_template or exported["tool_template"]
            self.chat_format = ChatFormat(source, tool_source, exported["special_tokens"], self.added_tokens)

    def fold_case(self) -> None:
        """Makes every later text lower case, apart from its special tokens. Call it before any thread."""
        steps = filter(None, [normalizers.Lowercase(), self._tokenizer.normalizer])
        self._tokenizer.normalizer = normalizers.Sequence(list(steps))

    def spellings_with(self, tags: frozenset[str]) -> Spellings:
        """Spellings that hide special tokens, except the `tags` that a parser needs to see."""
        if tags not in self._spellings_by_tags:
            hidden = self._special_ids - {self.added_tokens.get(tag) for tag in tags}
            self._spellings_by_tags[tags] = Spellings(self._tokenizer, hidden)
        return self._spellings_by_tags[tags]

    def render(self, chat: Conversation) -> RenderedChat:
        if self.chat_format is None:
            raise InvalidRequest(
                "this model has no chat template: send a prompt, or serve it with --chat-template", "messages"
            )
        return self.chat_format.render(chat)

    def encode(self, text: str, *, add_special_tokens: bool, offsets: bool = False) -> tokenizers.Encoding:
        """Check the result's length before reading its `ids`, since building a huge list holds the GIL."""
        # Unlike `encode`, the batch calls release the GIL.
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        return encode([text], add_special_tokens=add_special_tokens)[0]

    def encode_pair(self, first: str, second: str) -> tokenizers.Encoding:
        return self._tokenizer.encode(first, second)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens are kept in the text."""
        return self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]
