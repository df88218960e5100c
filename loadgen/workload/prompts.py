"""Reading files of prompts: plain ones, OpenAI's messages, ShareGPT's chats and Spec-Bench's turns."""

import random
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from loadgen.errors import LoadError
from loadgen.records import Message
from loadgen.workload.lengths import CHAT_OUTPUT_TOKENS, distribution
from loadgen.workload.plan import Conversation, Turn
from loadgen.workload.rows import Row, at, count_in, json_rows, open_lines
from loadgen.workload.tokens import TokenCounter

PROMPT_KEYS = ("prompt", "messages", "conversations", "turns")
USER_NAMES = ("human", "user")
MODEL_NAMES = ("gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call")
TOOL_NAMES = ("tool", "function", "observation")


class _Asked(NamedTuple):
    prompt: str | tuple[Message, ...]
    recorded_answer: str = ""


def read_prompts(
    path: Path, counter: TokenCounter, output_tokens: str, seed: int, requests: int | None = None
) -> list[Conversation]:
    """Reads the whole file, or exactly `requests` turns, for which a short file starts again.

    An answer's length is the row's `max_tokens`, else a recorded answer's unless the user chose
    `output_tokens`, else a draw from `output_tokens`.
    """
    draw, output_length = random.Random(f"lengths/{seed}"), distribution(output_tokens)

    def planned(row: Row, asked: _Asked) -> Turn:
        text = asked.prompt if isinstance(asked.prompt, str) else " ".join(m.content for m in asked.prompt)
        text.encode()  # JSON can spell half a surrogate pair, which no server accepts
        if row.get("max_tokens") is not None:
            wanted = count_in(row, "max_tokens", least=1)
        elif asked.recorded_answer and output_tokens == CHAT_OUTPUT_TOKENS:
            wanted = max(1, counter.count(asked.recorded_answer.encode(errors="replace").decode()))
        else:
            wanted = output_length(draw)
        return Turn(counter.count(text) + counter.special_tokens, wanted, verbatim=asked.prompt)

    conversations, turn_count = [], 0
    with open_lines(path) as lines:
        for place, _, row in json_rows(lines):
            with at(place):
                turns = tuple(planned(row, asked) for asked in _requests(row))
            conversations += [Conversation(turns)] if turns else []
            turn_count += len(turns)
            if requests and turn_count >= requests:  # Tokenising all of ShareGPT would take minutes.
                break
        if not conversations:
            raise LoadError("it holds no prompts")
    return list(_cycled(conversations, requests or turn_count))


def _cycled(conversations: list[Conversation], requests: int) -> Iterator[Conversation]:
    for conversation in cycle(conversations):
        yield Conversation(conversation.turns[:requests])
        if (requests := requests - len(conversation.turns)) <= 0:
            return


def _requests(row: Row) -> list[_Asked]:
    given = [key for key in PROMPT_KEYS if row.get(key) is not None]
    # Some data sets repeat a chat beside its prompt under one of the last two keys.
    key = given[0] if given and given[:2] != ["prompt", "messages"] else ""
    match key, row.get(key):
        case "prompt", str(prompt) if prompt:
            return [_Asked(prompt)]
        case "messages", list(messages) if messages:
            return [_Asked(tuple(map(_message, messages)))]
        case "conversations", list(messages):
            return _chat_turns(messages)
        case "turns", list(turns) if turns and all(isinstance(turn, str) and turn for turn in turns):
            return [_Asked((Message("user", turn),)) for turn in turns]
    raise ValueError(
        'give either "prompt" (text), "messages" (a list), "conversations" (as in ShareGPT) '
        'or "turns" (a list of texts), and not empty'
    )


def _message(message: object) -> Message:
    match message:
        case {"role": str(role), "content": str(content)} | {"from": str(role), "value": str(content)}:
            return Message(role, content)
        case {"role": str(role), "content": list(parts)}:
            return Message(role, "".join(map(_part_text, parts)))
    raise ValueError('each message needs "role" and "content", or "from" and "value", as text')


def _part_text(part: object) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
    raise ValueError(f"content has the part {part!r:.60}, and only text parts can be sent")


def _chat_turns(messages: list[object]) -> list[_Asked]:
    """Each message of the user is a turn. The server's own answers replace the recorded ones."""
    turns: list[_Asked] = []
    system: tuple[Message, ...] = ()
    for name, text in map(_message, messages):
        if (role := name.strip().lower()) in USER_NAMES:
            turns += [_Asked((*(() if turns else system), Message("user", text)))] if text.strip() else []
        elif role == "system":
            system = (Message("system", text),) if text.strip() else ()
        elif role not in MODEL_NAMES + TOOL_NAMES:
            raise ValueError(f"a message is from {name!r:.60}, which should be human, gpt or system")
        elif role in MODEL_NAMES and turns and not turns[-1].recorded_answer:
            turns[-1] = turns[-1]._replace(recorded_answer=text)
    return turns
