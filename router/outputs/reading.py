"""Choosing how a request's tokens are read: which of them have text, what is parsed, and what ends them."""

from typing import Any

from router.inputs.prompts import EncodedPrompt
from router.inputs.request import GenerationRequest
from router.inputs.tokenizer import ModelTokenizer
from router.outputs.answer import Answer, ParsedAnswer
from router.outputs.detokenizer import Detokenizer
from router.outputs.message_parser import MessageParser
from router.outputs.parts import Parts
from router.outputs.stops import StopMatcher
from router.outputs.tool_parser import ToolCalls


class AnswerReading:
    """One model's way of reading answers."""

    def __init__(self, tokenizer: ModelTokenizer, eos_ids: frozenset[int], *, inline_reasoning: bool) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._inline_reasoning = inline_reasoning

    def stop_ids(self, request: GenerationRequest) -> frozenset[int]:
        stop_ids, chat_format = frozenset(request.stop_token_ids), self._tokenizer.chat_format
        if request.ignore_eos:
            return stop_ids
        if (chat := request.chat) and chat.offered_tools and chat_format:
            end_id = self._tokenizer.added_tokens.get(chat_format.calls.end_token)
            stop_ids |= frozenset() if end_id is None else {end_id}
        return stop_ids | self._eos_ids

    def answer(
        self, request: GenerationRequest, prompt: EncodedPrompt, length: int, stop_ids: frozenset[int]
    ) -> Answer:
        keeps_stop, chat_format = request.include_stop_str_in_output, self._tokenizer.chat_format
        ends: dict[str, Any] = {"stop_ids": stop_ids, "max_tokens": length, "keeps_stop": keeps_stop}
        tools = chat.offered_tools if (chat := request.chat) else ()
        if not (chat and chat_format and (tools or chat_format.has_thinking)):
            return Answer(self._detokenizer(request, prompt, frozenset()), stop=request.stop, **ends)

        tags = chat_format.thinking.tags | (chat_format.calls.tags if tools else frozenset())
        # A stop string applies to the answer's text, not to its thinking or its calls, unless it has a tag.
        with_tags = [stop for stop in request.stop if any(tag in stop for tag in tags)]
        # An answer that must meet a format cannot have its thinking in front of it.
        inline = self._inline_reasoning and not (request.json_format or request.text_format)
        parser = MessageParser(
            Parts(
                StopMatcher([stop for stop in request.stop if stop not in with_tags], keeps_stop=keeps_stop)
            ),
            chat_format.thinking,
            prompt.start,
            ToolCalls(chat_format.calls, tools) if tools else None,
            inline=inline or not chat_format.has_thinking,
        )
        return ParsedAnswer(parser, self._detokenizer(request, prompt, tags), stop=with_tags, **ends)

    def _detokenizer(
        self, request: GenerationRequest, prompt: EncodedPrompt, tags: frozenset[str]
    ) -> Detokenizer:
        tokenizer = self._tokenizer
        spellings = (
            tokenizer.spellings_with(tags) if request.skip_special_tokens else tokenizer.full_spellings
        )
        return Detokenizer(spellings, continues=prompt.continues)
