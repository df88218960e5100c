"""Writing an answer as a response, or as its events."""

import time
from itertools import count
from typing import cast

from router.api.asgi import Json
from router.api.blocks.opaque_thinking import pack_thinking
from router.api.blocks.writer import Block, BlockWriter, Kind
from router.api.openai.custom_tools import custom_input
from router.api.openai.errors import describe_error
from router.api.openai.logprobs import chat_columns
from router.api.responses.requests import ResponsesBody
from router.api.responses.tools import CustomToolParam, flattened
from router.outputs.answer import Finish
from router.outputs.choice import Delta
from router.outputs.generation import Generation

_ID_PREFIXES = {Kind.THINKING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}


class ResponseWriter(BlockWriter):
    def __init__(self, asked: ResponsesBody, generation: Generation) -> None:
        super().__init__(asked.stream)
        self._generation = generation
        self._token_bytes = generation.token_bytes
        self._tools = {tool.full_name: tool for tool in flattened(asked.tools or [])}
        self._packs_thinking = asked.includes("reasoning.encrypted_content")
        self._sequence = count()
        # A token's logprob goes with the text that it, or a later token, brings out.
        self._new_logprobs: list[Json] = []
        self._logprobs: dict[int, list[Json]] = {}  # by block
        self._head = {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **asked.echo(),
        }

    def push(self, delta: Delta) -> bytes:
        if delta.logprobs:
            has_stop_token = delta.finish is Finish.STOP and not delta.stop_string
            tokens = delta.logprobs[:-1] if has_stop_token else delta.logprobs
            self._new_logprobs += chat_columns(tokens, self._token_bytes)["content"]
        events = super().push(delta)
        if self._new_logprobs and not delta.text and (delta.reasoning or delta.calls):
            self._new_logprobs = []
        return events

    def body(self) -> Json:
        assert self.last_delta
        if self.last_delta.finish is Finish.LENGTH:
            return self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("completed") | {"completed_at": int(time.time())}

    def _extend(self, piece: str) -> None:
        super()._extend(piece)
        if self._new_logprobs and (block := self._blocks[-1]).kind is Kind.TEXT:
            self._logprobs.setdefault(block.index, []).extend(self._new_logprobs)
            self._new_logprobs = []

    def _emit(self, kind: str, **fields: object) -> None:
        super()._emit(f"response.{kind}", sequence_number=next(self._sequence), **fields)

    def _on_start(self) -> None:
        self._emit("created", response=self._head)
        self._emit("in_progress", response=self._head)

    def _on_open(self, block: Block) -> None:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind is Kind.CALL:
            self._emit("output_item.added", output_index=block.index, item=item)
            return
        self._emit("output_item.added", output_index=block.index, item=item | {"content": []})
        self._emit("content_part.added", **self._place(block), part=self._part(block))

    def _on_piece(self, block: Block, piece: str) -> None:
        if block.kind is Kind.TEXT:
            self._emit("output_text.delta", **self._place(block), delta=piece, logprobs=self._new_logprobs)
        elif block.kind is Kind.THINKING:
            self._emit("reasoning_text.delta", **self._place(block), delta=piece)
        elif not self._is_custom(block):
            self._emit("function_call_arguments.delta", **self._place(block), delta=piece)

    def _on_close(self, block: Block) -> None:
        place, item = self._place(block), self._item(block)
        if block.kind is Kind.TEXT:
            self._emit(
                "output_text.done", **place, text=block.text, logprobs=self._logprobs.get(block.index, [])
            )
        elif block.kind is Kind.THINKING:
            self._emit("reasoning_text.done", **place, text=block.text)
        elif self._is_custom(block):  # Its input is known only once the arguments around it are whole.
            self._emit("custom_tool_call_input.delta", **place, delta=item["input"])
            self._emit("custom_tool_call_input.done", **place, input=item["input"])
        else:
            self._emit("function_call_arguments.done", **place, name=item["name"], arguments=block.text)
        if block.kind is not Kind.CALL:
            self._emit("content_part.done", **place, part=self._part(block))
        self._emit("output_item.done", output_index=block.index, item=item)

    def _on_end(self) -> None:
        response = self.body()
        self._emit(str(response["status"]), response=response)

    def _on_failure(self, error: Exception) -> None:
        fields = cast(Json, describe_error(error)[1]["error"])
        if self._blocks:
            self._blocks[-1].is_cut = True
        # The event's type has these fields at its top, but the openai SDK raises only if it finds `error`.
        top = {name: fields[name] for name in ("code", "message", "param")}
        super()._emit("error", sequence_number=next(self._sequence), **top, error=fields)
        failure = {"code": "server_error", "message": fields["message"]}
        self._emit("failed", response=self._response("failed") | {"error": failure})

    def _response(self, status: str) -> Json:
        usage = self._generation.usage()
        return self._head | {
            "status": status,
            "output": [self._item(block) for block in self._blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind is Kind.TEXT:
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        if block.kind is Kind.THINKING:
            packed = {"encrypted_content": pack_thinking(block.text)} if self._packs_thinking else {}
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)], **packed}
        namespace, tool = self._tools[block.name]
        item |= {
            "call_id": block.call_id,
            "name": tool.name,
            **({"namespace": namespace} if namespace else {}),
        }
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _part(self, block: Block) -> Json:
        if block.kind is Kind.THINKING:
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.get(block.index, [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _place(self, block: Block) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind is Kind.CALL else place | {"content_index": 0}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._generation.id}_{block.index}"

    def _is_custom(self, call: Block) -> bool:
        return isinstance(self._tools[call.name].param, CustomToolParam)
