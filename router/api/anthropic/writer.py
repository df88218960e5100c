"""Writing an answer as Anthropic's message, or as its events."""

from contextlib import suppress

import orjson
import pydantic_core

from router.api.anthropic.errors import error_object
from router.api.anthropic.requests import MessagesBody
from router.api.asgi import Json
from router.api.blocks.opaque_thinking import pack_thinking
from router.api.blocks.writer import Block, BlockWriter, Kind
from router.outputs.answer import Finish
from router.outputs.generation import Generation
from router.service import Service

_DELTAS = {
    Kind.THINKING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    def __init__(self, service: Service, asked: MessagesBody, generation: Generation) -> None:
        super().__init__(asked.stream)
        self._service = service
        self._generation = generation
        self._max_tokens = asked.max_tokens
        self._hides_thinking = asked.thinking.display == "omitted"

    def body(self) -> Json:
        return self._message([self._whole(block) for block in self._blocks]) | self._stop()

    def _on_start(self) -> None:
        self._emit("message_start", message=self._message([]))

    def _on_open(self, block: Block) -> None:
        unsigned = {"signature": ""} if block.kind is Kind.THINKING else {}
        self._emit("content_block_start", index=block.index, content_block=self._whole(block) | unsigned)

    def _on_piece(self, block: Block, piece: str) -> None:
        if not (self._hides_thinking and block.kind is Kind.THINKING):
            kind, key = _DELTAS[block.kind]
            self._emit("content_block_delta", index=block.index, delta={"type": kind, key: piece})

    def _on_close(self, block: Block) -> None:
        if block.kind is Kind.THINKING:
            delta = {"type": "signature_delta", "signature": self._signature(block)}
            self._emit("content_block_delta", index=block.index, delta=delta)
        self._emit("content_block_stop", index=block.index)

    def _on_end(self) -> None:
        self._emit("message_delta", delta=self._stop(), usage=self._usage())
        self._emit("message_stop")

    def _on_failure(self, error: Exception) -> None:
        self._emit("error", error=error_object(error))

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self._generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self._generation.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _whole(self, block: Block) -> Json:
        if block.kind is Kind.CALL:
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}
        if block.kind is Kind.TEXT:
            return {"type": "text", "text": block.text}
        thinking = "" if self._hides_thinking else block.text
        return {"type": "thinking", "thinking": thinking, "signature": self._signature(block)}

    def _signature(self, block: Block) -> str:
        """Hidden thinking returns in the signature. It is never empty, or some clients drop the block."""
        return pack_thinking(block.text if self._hides_thinking else "")

    def _stop(self) -> Json:
        delta, usage = self.last_delta, self._generation.usage()
        assert delta
        if delta.finish is Finish.LENGTH:
            is_full = usage.total_tokens >= self._service.length_limit().tokens
            is_early = usage.completion_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_full and is_early else "max_tokens"
        elif delta.finish is Finish.TOOL_CALLS:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if delta.stop_string else "end_turn"
        return {
            "stop_reason": reason,
            "stop_sequence": delta.stop_string if reason == "stop_sequence" else None,
        }

    def _usage(self) -> Json:
        """Clients add the three input counts to find the prompt's length."""
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _input(call: Block) -> object:
    """A call's input must be an object, even if the model's JSON was cut short or is malformed."""
    text = call.text or "{}"
    with suppress(ValueError):
        value = pydantic_core.from_json(text, allow_inf_nan=False, allow_partial=call.is_cut)
        if isinstance(value, dict):
            return orjson.Fragment(pydantic_core.to_json(value))  # orjson writes no integer above 64 bits.
    return {"INVALID_JSON": text}
