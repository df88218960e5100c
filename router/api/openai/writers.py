"""Writing answers, as one body or as server-sent events."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import orjson

from protos.inference_pb2 import StageTimings, Usage
from router.api.asgi import Json
from router.api.openai.logprobs import chat_columns, completion_columns, prompt_entries
from router.api.openai.requests import ApiRequest
from router.api.openai.tools import CallWriter
from router.outputs.answer import Finish
from router.outputs.choice import Delta
from router.outputs.generation import FinalStats, Generation
from router.outputs.tool_parser import ToolCallDelta, merge_call_deltas

DONE = b"data: [DONE]\n\n"
_STAGES = tuple(stage.name for stage in StageTimings.DESCRIPTOR.fields)


def event(body: Json) -> bytes:
    """Encodes one server-sent event."""
    return b"data: %b\n\n" % _one_line(body)


def _one_line(value: object) -> bytes:
    data = orjson.dumps(value)
    if not data.isascii():
        # JSON allows these line separators unescaped, but `str.splitlines` would split the event at them.
        data = data.replace(b"\xc2\x85", rb"\u0085")
        data = data.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    return data


class _Writer:
    def __init__(self, asked: ApiRequest, generation: Generation) -> None:
        self._asked = asked
        self._generation = generation
        self._token_bytes = generation.token_bytes
        self._chat = asked.request.chat is not None
        self._columns = chat_columns if self._chat else completion_columns
        if self._chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if asked.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._head: Json = {
            "id": f"{prefix}-{generation.id}",
            "object": kind,
            "created": int(time.time()),
            "model": generation.model_name,
        }
        if asked.request.background:
            self._head["service_tier"] = "flex"
        self._calls = defaultdict[int, CallWriter](partial(CallWriter, asked.call_shape))

    def _finish_reason(self, finish: Finish | None) -> str | None:
        is_function_call = finish is Finish.TOOL_CALLS and self._asked.call_shape.as_function_call
        return "function_call" if is_function_call else finish

    def _reasoning(self, text: str) -> Json:
        """vLLM has used both names."""
        return (
            {"reasoning": text, "reasoning_content": text} if text and self._asked.include_reasoning else {}
        )


class EventWriter(_Writer):
    """Writes a streamed answer, one chunk for each delta."""

    ended = False
    _role_sent = False
    _around_text: list[bytes] | None = None
    _around_reasoning: list[bytes] | None = None

    def opening(self) -> bytes:
        """Announces each choice of a chat, because the openai SDK needs them to first appear in order."""
        if not self._chat or self._generation.choice_count == 1:
            return b""
        self._role_sent = True
        role: Json = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        choices = ([{"index": index, **role}] for index in range(self._generation.choice_count))
        return b"".join(event({**self._head, "choices": choice}) for choice in choices)

    def events(self, delta: Delta) -> bytes:
        """Returns the delta's chunk, followed after the last delta by the events that end the stream."""
        if self._around_text and not (delta.finish or delta.logprobs or delta.calls or delta.is_echo):
            if not delta.reasoning:
                return _one_line(delta.text).join(self._around_text)
            if not delta.text:
                self._around_reasoning = self._around_reasoning or self._around(
                    Delta(0, "", (), reasoning="\0")
                )
                return _one_line(delta.reasoning).join(self._around_reasoning)
        chunk = self._chunk(delta)
        if (stats := self._generation.final_stats(delta)) is None:
            if not self._around_text and self._only_text_varies():
                self._around_text = self._around(Delta(0, "\0", ()))
            return chunk
        self.ended = True
        if not self._asked.include_usage:
            return chunk + DONE
        return chunk + event({**self._head, "choices": [], **_stats(stats)}) + DONE

    def _only_text_varies(self) -> bool:
        asked = self._asked
        return self._generation.choice_count == 1 and not (asked.continuous_usage or asked.return_token_ids)

    def _around(self, sample: Delta) -> list[bytes]:
        """Returns the bytes around each text of a chunk, for reuse. The sample's text is one NUL."""
        return self._chunk(sample).split(rb'"\u0000"')

    def _chunk(self, delta: Delta) -> bytes:
        chunk: Json = {**self._head, "choices": [self._choice(delta)]}
        if self._asked.continuous_usage:
            chunk["usage"] = _usage(self._generation.usage())
        elif self._asked.include_usage:
            chunk["usage"] = None
        return event(chunk)

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.index,
            "logprobs": None,
            "finish_reason": self._finish_reason(delta.finish),
        }
        if self._chat:
            message: Json = {"content": delta.text, **self._reasoning(delta.reasoning)}
            if not self._role_sent:
                message["role"], self._role_sent = "assistant", True
            if delta.calls or delta.finish:
                message |= self._calls[delta.index].fields(delta.calls, last=bool(delta.finish), indexed=True)
            choice["delta"] = message
        else:
            choice["text"] = delta.text
        if delta.logprobs:
            columns = self._columns(delta.logprobs, self._token_bytes)
            choice["logprobs"] = {**columns, "refusal": None} if self._chat else columns
        if delta.prompt_logprobs:
            choice["prompt_logprobs"] = prompt_entries(delta.prompt_logprobs, self._token_bytes)
        if self._asked.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice


@dataclass(slots=True)
class _CollectedChoice:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    calls: list[ToolCallDelta] = field(default_factory=list)
    columns: dict[str, list[bytes]] = field(default_factory=dict)  # runs of encoded items
    prompt_logprobs: list[bytes] = field(default_factory=list)  # likewise
    finish: Finish | None = None


class BodyWriter(_Writer):
    """Writes an answer that is not streamed.

    Logprobs are encoded as they arrive and never joined, because a long prompt's run to many megabytes.
    """

    async def pieces(self) -> list[bytes]:
        """Reads the whole generation, and returns the body."""
        choices = [_CollectedChoice() for _ in range(self._generation.choice_count)]
        async for delta in self._generation:
            choice = choices[delta.index]
            choice.texts.append(delta.text)
            choice.thoughts.append(delta.reasoning)
            choice.token_ids += delta.token_ids
            choice.calls += delta.calls
            choice.finish = delta.finish
            if delta.logprobs:
                for name, items in self._columns(delta.logprobs, self._token_bytes).items():
                    _add_run(choice.columns.setdefault(name, []), items)
            if delta.prompt_logprobs and not (self._chat and delta.index):
                _add_run(choice.prompt_logprobs, prompt_entries(delta.prompt_logprobs, self._token_bytes))
        stats = self._generation.final_stats(delta)
        assert stats
        # As in vLLM, a chat's prompt logprobs stand beside its choices, and a completion's inside each.
        shared = _prompt_logprobs(choices[0]) if self._chat else []
        pieces = [_left_open(self._head | _stats(stats)), *shared, b'"choices":[']
        for index, choice in enumerate(choices):
            pieces += [b"," if index else b"", _left_open(self._choice(index, choice))]
            pieces += [] if self._chat else _prompt_logprobs(choice)
            pieces += [b'"logprobs":', *_joined_columns(choice.columns, self._chat), b"}"]
        return [*pieces, b"]}"]

    def _choice(self, index: int, collected: _CollectedChoice) -> Json:
        choice: Json = {"index": index, "finish_reason": self._finish_reason(collected.finish)}
        text = "".join(collected.texts)
        if not self._chat:
            choice["text"] = text
        else:
            calls = self._calls[index].fields(merge_call_deltas(collected.calls), last=True, indexed=False)
            content = (text or None) if calls else text
            reasoning = self._reasoning("".join(collected.thoughts))
            choice["message"] = {
                "role": "assistant",
                "content": content,
                "refusal": None,
                **reasoning,
                **calls,
            }
        if self._asked.return_token_ids:
            choice["token_ids"] = collected.token_ids
        return choice


def _left_open(value: Json) -> bytes:
    """Encodes an object without its closing brace, so that more fields can follow."""
    return orjson.dumps(value)[:-1] + b","


def _add_run(runs: list[bytes], items: list) -> None:
    runs.append((b"," if runs else b"") + orjson.dumps(items)[1:-1])


def _prompt_logprobs(choice: _CollectedChoice) -> list[bytes]:
    return [b'"prompt_logprobs":[', *choice.prompt_logprobs, b"],"] if choice.prompt_logprobs else []


def _joined_columns(columns: Mapping[str, Sequence[bytes]], is_chat: bool) -> Iterator[bytes]:
    for position, (name, runs) in enumerate(columns.items()):
        yield b'%b"%b":[' % (b"]," if position else b"{", name.encode())
        yield from runs
    yield b"null" if not columns else b'],"refusal":null}' if is_chat else b"]}"


def _usage(usage: Usage) -> Json:
    thought = usage.reasoning_tokens
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        **({"completion_tokens_details": {"reasoning_tokens": thought}} if thought else {}),
    }


def _stats(stats: FinalStats) -> Json:
    return {"usage": _usage(stats.usage), "timings": timings_of(stats.timings)}


def timings_of(timings: StageTimings) -> Json:
    return {stage: getattr(timings, stage) for stage in _STAGES}
