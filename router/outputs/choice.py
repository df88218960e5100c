"""One answer to one prompt: a stream of tokens, read as deltas of text, logprobs and tool calls."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.errors import Unavailable
from protos.worker_pb2 import Logprobs
from router.backend import TokenStream
from router.inputs.prompts import EncodedPrompt
from router.outputs.answer import Answer, Finish, ParsedAnswer
from router.outputs.tool_parser import ToolCallDelta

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
    prompt_logprobs: Sequence[TokenWithLogprobs] = ()  # if asked for, these come before the answer


class Choice:
    def __init__(
        self,
        index: int,
        stream: TokenStream,
        prompt: EncodedPrompt,
        answer: Answer | None,
        *,
        leader: "Choice | None",
        logprobs: int | None,
        prompt_logprobs: int | None,
    ) -> None:
        """With no `answer`, only the prompt is wanted. `leader` is the first choice of the same prompt.

        `logprobs` and `prompt_logprobs` are numbers of alternatives, or None if they are not wanted.
        """
        self.stream = stream
        self.prompt = prompt
        self.leader = leader
        self._index = index
        self._answer = answer
        self._logprobs = logprobs
        self._prompt_logprobs = prompt_logprobs
        self._prompt_logprobs_ready = asyncio.Event() if prompt.echo or prompt_logprobs is not None else None

    @property
    def token_count(self) -> int:
        return self._answer.token_count if self._answer else 0

    @property
    def reasoning_tokens(self) -> int:
        return self._answer.reasoning_tokens if self._answer else 0

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        answer, echoed = self._answer, self._prompt_logprobs_ready is None
        size = LOGPROBS_SLICE_TOKENS if self._logprobs is not None else SLICE_TOKENS
        parsed = answer if isinstance(answer, ParsedAnswer) else None
        async for arrived in self.stream:
            if not echoed:
                echoed = True
                async for delta in self._prompt():
                    yield delta
            if answer is None:
                self.stream.close()
                yield Delta(self._index, "", (), Finish.LENGTH)
                return
            start = 0
            while True:
                if self._logprobs is not None:
                    delta = self._read_with_logprobs(answer, arrived[start : start + size])
                elif not parsed or len(arrived) != 1:
                    delta = Delta(self._index, *answer.extend(arrived[start : start + size]), answer.finish)
                elif (text := parsed.take_plain(arrived[0])) is None:
                    delta = Delta(self._index, "", arrived, answer.finish)
                else:
                    delta = Delta(self._index, text, arrived)
                    if parsed.parser.is_thinking and not parsed.parser.inline:
                        delta.reasoning, delta.text = text, ""
                    yield delta
                    break
                if parsed:
                    *earlier, last = parsed.parser.parts.take()
                    for part in earlier:
                        yield Delta(self._index, part.text, (), calls=part.calls, reasoning=part.reasoning)
                    delta.reasoning, delta.text, delta.calls = last.reasoning, last.text, last.calls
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

    async def _prompt(self) -> AsyncGenerator[Delta, None]:
        """Yields what was asked about the prompt. Its logprobs come to the leader, before its first token."""
        source, echo, ids = self.leader or self, self.prompt.echo, self.prompt.ids
        assert self._prompt_logprobs_ready and source._prompt_logprobs_ready
        self._prompt_logprobs_ready.set()
        if echo and self._logprobs is None:
            yield Delta(self._index, echo.text, (), is_echo=True)
            if self._prompt_logprobs is None:
                return
        await source._prompt_logprobs_ready.wait()

        def entries(positions: range, alternatives: int) -> list[TokenWithLogprobs]:
            known = source.stream.prompt_logprobs
            return [
                TokenWithLogprobs(
                    ids[i],
                    echo.offsets[i] if echo else 0,
                    _at_most(known[i - 1], alternatives) if i else None,
                )
                for i in positions
            ]

        sent = 0
        for start in range(0, len(ids), LOGPROBS_SLICE_TOKENS):
            end = min(start + LOGPROBS_SLICE_TOKENS, len(ids))
            delta = Delta(self._index, "", (), is_echo=True)
            if echo and self._logprobs is not None:
                reached = echo.offsets[end] if end < len(ids) else len(echo.text)
                delta.text, delta.logprobs = (
                    echo.text[sent:reached],
                    entries(range(start, end), self._logprobs),
                )
                sent = reached
            if self._prompt_logprobs is not None:
                delta.prompt_logprobs = entries(range(start, end), self._prompt_logprobs)
            yield delta
            await asyncio.sleep(0)


def _at_most(logprobs: Logprobs, alternatives: int) -> Logprobs:
    """An echo and `prompt_logprobs` may ask for different numbers, and the worker sends the larger."""
    if len(logprobs.top_ids) <= alternatives:
        return logprobs
    top_ids, top_logprobs = logprobs.top_ids[:alternatives], logprobs.top_logprobs[:alternatives]
    return Logprobs(logprob=logprobs.logprob, top_ids=top_ids, top_logprobs=top_logprobs)
