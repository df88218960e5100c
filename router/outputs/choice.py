"""One answer to one prompt: a stream of tokens, read as deltas of text, logprobs and tool calls."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.errors import Unavailable
from protos.worker_pb2 import Logprobs
from router.backend import TokenStream
from router.inputs.prompts import EncodedPrompt
from router.outputs.answer import Answer, Finish
from router.outputs.tool_parser import ToolCallDelta, ToolCallParser

# The most tokens in one delta. Other streams run between deltas, however large this stream's backlog.
SLICE_TOKENS = 512
LOGPROBS_SLICE_TOKENS = 32


class TokenWithLogprobs(NamedTuple):
    token_id: int
    offset: int  # of its first character in the choice's text
    logprobs: Logprobs | None  # None for a prompt's first token


@dataclass(slots=True)
class Delta:
    """The output that a choice has gained, in the order `reasoning`, `text`, `calls`.

    Only a choice's last delta has `finish` set. With `Finish.LENGTH`, its last call may be incomplete.
    """

    index: int
    text: str
    token_ids: Sequence[int]
    finish: Finish | None = None
    # If asked for, there is one for each of `token_ids`, or in an echo for each prompt token.
    logprobs: Sequence[TokenWithLogprobs] = ()
    calls: Sequence[ToolCallDelta] = ()
    is_echo: bool = False
    reasoning: str = ""
    stop_string: str | None = None  # with `Finish.STOP`: the stop string that ended the answer, if one did


class Choice:
    def __init__(
        self,
        index: int,
        stream: TokenStream,
        prompt: EncodedPrompt,
        answer: Answer | None,
        *,
        leader: "Choice | None",
        with_logprobs: bool,
        parser: ToolCallParser | None,
    ) -> None:
        """With no `answer`, only the prompt is wanted. `leader` is the first choice of the same prompt."""
        self.stream = stream
        self.prompt = prompt
        self.leader = leader
        self._index = index
        self._answer = answer
        self._with_logprobs = with_logprobs
        self._parser = parser
        self._prompt_logprobs_ready = asyncio.Event() if prompt.echo else None

    @property
    def token_count(self) -> int:
        return self._answer.token_count if self._answer else 0

    @property
    def reasoning_tokens(self) -> int:
        return 0

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        answer, echoed = self._answer, self.prompt.echo is None
        size = LOGPROBS_SLICE_TOKENS if self._with_logprobs else SLICE_TOKENS
        async for arrived in self.stream:
            if not echoed:
                echoed = True
                async for delta in self._echo():
                    yield delta
            if answer is None:
                self.stream.close()
                yield Delta(self._index, "", (), Finish.LENGTH)
                return
            start = 0
            while True:
                delta = self._read(answer, arrived[start : start + size])
                if delta.finish:
                    delta.stop_string = answer.stop_string
                    self.stream.close()  # Close before yielding, so a slow client cannot keep a worker busy.
                    yield delta
                    return
                yield delta
                if (start := start + size) >= len(arrived):
                    break
                await asyncio.sleep(0)
        raise Unavailable("the request was ended before its answer was complete")

    def _read(self, answer: Answer, token_ids: list[int]) -> Delta:
        if self._with_logprobs:
            delta = self._read_with_logprobs(answer, token_ids)
        else:
            delta = Delta(self._index, *answer.extend(token_ids), answer.finish)
        if self._parser:
            delta.text, delta.calls = self._parser.push(delta.text, last=delta.finish is not None)
            if delta.finish is Finish.STOP and self._parser.call_count:
                delta.finish = Finish.TOOL_CALLS
        return delta

    def _read_with_logprobs(self, answer: Answer, token_ids: list[int]) -> Delta:
        start = len(self.prompt.echo.text) if self.prompt.echo else 0
        text, entries = "", []
        for token_id in token_ids:
            logprobs = self.stream.logprobs[answer.token_count]
            entries.append(TokenWithLogprobs(token_id, start + answer.char_count, logprobs))
            text += answer.extend([token_id])[0]
            if answer.finish:
                break
        return Delta(self._index, text, token_ids[: len(entries)], answer.finish, entries)

    async def _echo(self) -> AsyncGenerator[Delta, None]:
        """Yields the prompt. Only the leader gets prompt logprobs, which arrive before its first token."""
        source, echo, ids = self.leader or self, self.prompt.echo, self.prompt.ids
        assert echo and self._prompt_logprobs_ready and source._prompt_logprobs_ready
        self._prompt_logprobs_ready.set()
        if not self._with_logprobs:
            yield Delta(self._index, echo.text, (), is_echo=True)
            return
        await source._prompt_logprobs_ready.wait()
        prompt_logprobs, sent = source.stream.prompt_logprobs, 0
        for start in range(0, len(ids), LOGPROBS_SLICE_TOKENS):
            end = min(start + LOGPROBS_SLICE_TOKENS, len(ids))
            entries = [
                TokenWithLogprobs(ids[i], echo.offsets[i], prompt_logprobs[i - 1] if i else None)
                for i in range(start, end)
            ]
            reached = echo.offsets[end] if end < len(ids) else len(echo.text)
            yield Delta(self._index, echo.text[sent:reached], (), logprobs=entries, is_echo=True)
            sent = reached
            await asyncio.sleep(0)
