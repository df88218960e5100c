"""From the inputs of an embedding model or a reranker to token ids. All of this may run on a thread.

The ids are those that sentence-transformers gives. Texts are tokenised bare and then framed by the special
tokens, so that a query is tokenised once for all its documents, and a cut never takes a special token.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Encoding

from cluster.errors import InvalidRequest
from cluster.model.pooling import PoolingSpec
from router.inputs import validation
from router.inputs.request import PoolingRequest
from router.inputs.token_count import check_token_count
from router.inputs.tokenizer import ModelTokenizer
from router.inputs.validation import LengthLimit


class EncodedInput(NamedTuple):
    ids: list[int]
    second_text_start: int = 0  # See `TokenRequest`.


class _Frame(NamedTuple):
    """The special tokens around one text, or around and between two."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type_offset: int | None = None  # from the end of the first text to the first token of type 1

    @classmethod
    def of(cls, sample: Encoding, has_token_types: bool) -> "_Frame":
        ids, texts = sample.ids, sample.sequence_ids
        first, second = ([at for at, text in enumerate(texts) if text == which] for which in (0, 1))
        between = ids[first[-1] + 1 : second[0]] if second else []
        offset = (
            sample.type_ids.index(1) - first[-1] - 1 if has_token_types and 1 in sample.type_ids else None
        )
        return cls(ids[: first[0]], between, ids[(second or first)[-1] + 1 :], offset)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


_NO_FRAME = _Frame([], [], [])


class InputEncoder:
    def __init__(self, spec: PoolingSpec, tokenizer: ModelTokenizer, exported: Mapping[str, Any]) -> None:
        """`exported` comes from `export_model`."""
        self.spec, self._tokenizer, self._vocab_size = spec, tokenizer, exported["vocab_size"]
        pooled = len(spec.modes) * exported["hidden_size"]
        self.vector_size: int = min(pooled, spec.dimensions or pooled)
        self._cuts_left = exported["truncation_side"] == "left"
        if spec.lower_case:
            tokenizer.fold_case()
        if spec.task == "rerank":
            self._frame = _Frame.of(tokenizer.encode_pair("a", "b"), exported["has_token_types"])
        else:
            self._frame = _Frame.of(tokenizer.encode("a", add_special_tokens=True, offsets=True), False)

    def encode_all(self, request: PoolingRequest, limit: LengthLimit) -> list[EncodedInput]:
        prompt, encoded, tokens = self._prompt(request), [], 0
        query = None if request.query is None else self._bare_ids("query", prompt + request.query)
        frame = self._frame if request.add_special_tokens else _NO_FRAME
        kept = _tokens_kept(request, limit, frame)
        for index, given in enumerate(request.inputs):
            field = f"{request.field}[{index}]"
            if not isinstance(given, str):
                _check_length(request, field, min(len(given), kept or len(given)), limit)  # before a copy
                encoded.append(EncodedInput(self._from_ids(given, kept)))
            elif query is None:
                ids = self._cut(self._bare_ids(field, prompt + given), kept and kept - frame.size)
                encoded.append(EncodedInput(frame.before + ids + frame.after))
            else:
                document = self._cut(self._bare_ids(field, given), request.max_tokens_per_doc)
                encoded.append(self._pair(query, document, kept))
            ids = encoded[-1].ids
            _check_length(request, field, len(ids), limit)
            validation.check_ids(field, ids, self._vocab_size)
            validation.check_tokens_in_all(request.field, tokens := tokens + len(ids))
        return encoded

    def _prompt(self, request: PoolingRequest) -> str:
        if request.prompt_name is None:
            return self.spec.default_prompt
        if request.prompt_name not in (prompts := dict(self.spec.prompts)):
            known = f"whose prompts are {', '.join(prompts)}" if prompts else "which has none: leave it out"
            complaint = f"{validation.quoted(request.prompt_name)} is no prompt of this model, {known}"
            raise InvalidRequest(f"prompt_name {complaint}", "prompt_name")
        if not all(isinstance(each, str) for each in request.inputs):
            raise InvalidRequest(
                "prompt_name is for texts, and token ids are used as they are", "prompt_name"
            )
        return prompts[request.prompt_name]

    def _bare_ids(self, field: str, text: str) -> list[int]:
        check_token_count(self._tokenizer, field, text)
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _from_ids(self, ids: Sequence[int], kept: int | None) -> list[int]:
        """A cut spares the special tokens that the ids begin and end with."""
        if kept is None or len(ids) <= kept:
            return list(ids)
        before, after = self._frame.before, self._frame.after
        start = len(before) if list(ids[: len(before)]) == before else 0
        stop = len(ids) - len(after) if list(ids[len(ids) - len(after) :]) == after else len(ids)
        room = max(0, kept - start - (len(ids) - stop))
        middle = ids[stop - room : stop] if self._cuts_left else ids[start : start + room]
        return [*ids[:start], *middle, *ids[stop:]]

    def _pair(self, query: list[int], document: list[int], kept: int | None) -> EncodedInput:
        frame = self._frame
        if kept is not None:  # The longer gives way, until each has half of the room.
            room, (shorter, _) = kept - frame.size, sorted((len(query), len(document)))
            shorter = min(shorter, room // 2)
            sizes = (room - shorter, shorter) if len(query) > len(document) else (shorter, room - shorter)
            query, document = self._cut(query, sizes[0]), self._cut(document, sizes[1])
        offset = frame.second_type_offset
        start = 0 if offset is None else len(frame.before) + len(query) + offset
        return EncodedInput(frame.before + query + frame.between + document + frame.after, start)

    def _cut(self, ids: list[int], most: int | None) -> list[int]:
        if most is None or len(ids) <= most:
            return ids
        return ids[len(ids) - most :] if self._cuts_left else ids[:most]


def _tokens_kept(request: PoolingRequest, limit: LengthLimit, frame: _Frame) -> int | None:
    if (asked := request.truncate_prompt_tokens) is None:
        return None
    kept = limit.tokens if asked == -1 else min(asked, limit.tokens)
    if kept <= frame.size:
        complaint = f"leaves no room beside the model's {frame.size} special tokens: raise it"
        raise InvalidRequest(f"truncate_prompt_tokens {complaint}", "truncate_prompt_tokens")
    return kept


def _check_length(request: PoolingRequest, field: str, tokens: int, limit: LengthLimit) -> None:
    if not tokens:
        raise InvalidRequest(f"{field} must have at least one token", field)
    if tokens > limit.tokens:
        counted = f"has {tokens} tokens" + ("" if request.query is None else " with the query")
        raise limit.exceeded(field, f"{counted}: shorten it, or set truncate_prompt_tokens to -1", tokens)
