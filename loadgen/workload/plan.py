"""A workload: conversations of known lengths, whose text is written only when it is needed."""

import random
from dataclasses import dataclass, replace

from loadgen.errors import LoadError
from loadgen.records import Message, Request
from loadgen.workload.lengths import CHAT_OUTPUT_TOKENS, CHAT_PROMPT_TOKENS, CHAT_REQUESTS, distribution
from loadgen.workload.text import Passage, Writer
from loadgen.workload.tokens import TokenCounter

# Room left in the context for what cannot be counted from here.
CHAT_TEMPLATE_TOKENS = 64
TURN_TEMPLATE_TOKENS = 24
OPENING_TOKENS = 32

QUERY = "Who repaired the old clock?"  # A reranker scores every prompt against it.


@dataclass(frozen=True, slots=True)
class Turn:
    """One request. Its prompt is either `passages` or the user's own `verbatim`."""

    prompt_tokens: int
    output_tokens: int
    passages: tuple[Passage, ...] = ()
    verbatim: str | tuple[Message, ...] | None = None

    @classmethod
    def of(cls, passages: list[Passage], output_tokens: int) -> "Turn":
        kept = tuple(passage for passage in passages if passage.tokens)
        return cls(sum(passage.tokens for passage in kept), output_tokens, kept)

    def clipped(self, room: int) -> "Turn":
        """Keeps the prompt's start, so shared prefixes stay shared. The answer may take half the room."""
        output_tokens = min(self.output_tokens, max(room // 2, room - self.prompt_tokens))
        left, passages = room - output_tokens, []
        for passage in self.passages:
            passages.append(Passage(passage.key, min(left, passage.tokens)))
            left -= passages[-1].tokens
        return Turn.of(passages, output_tokens)


@dataclass(frozen=True, slots=True)
class Conversation:
    """Each turn is sent once the one before is answered, with the history so far."""

    turns: tuple[Turn, ...]
    arrival_s: float = 0.0  # used by an open loop only


@dataclass(frozen=True)
class Workload:
    conversations: list[Conversation]
    writer: Writer
    seed: int = 0
    chat: bool = False  # send messages rather than plain prompts
    task: str = "generate"
    ignore_eos: bool = True
    edition: int = 0  # another edition has the same lengths and other words
    clipped: int = 0  # requests shortened to fit the context
    skipped: int = 0  # requests left out because they could not be shortened

    @property
    def turns(self) -> list[Turn]:
        return [turn for conversation in self.conversations for turn in conversation.turns]

    def prompts(self) -> list[str]:
        """Each request's new text, in the order of `turns`."""
        prompts = (self.request(turn).prompt for turn in self.turns)
        return [prompt if isinstance(prompt, str) else prompt[-1].content for prompt in prompts]

    def request(self, turn: Turn, history: tuple[Message, ...] = ()) -> Request:
        salt = f"{self.seed}/{self.edition}"
        prompt = turn.verbatim
        if prompt is None:
            reserve = 0 if self.chat else self.writer.counter.special_tokens
            prompt = self.writer.write(turn.passages, salt, reserve=reserve)
        elif self.edition:  # A user's prompt cannot be reworded, so a new sentence goes before it.
            opening = self.writer.opening(salt)
            if isinstance(prompt, str):
                prompt = f"{opening}\n{prompt}"
            else:
                prompt = (Message(prompt[0].role, f"{opening}\n{prompt[0].content}"), *prompt[1:])
        if self.chat and isinstance(prompt, str):
            prompt = (Message("user", prompt),)
        if not isinstance(prompt, str):
            prompt = (*history, *prompt)
        query = QUERY if self.task == "rerank" else ""
        return Request(prompt, turn.output_tokens, self.ignore_eos, task=self.task, query=query)

    def pooled(self, task: str) -> "Workload":
        """The same prompts, to embed or rerank."""
        if any(isinstance(turn.verbatim, tuple) for turn in self.turns):
            raise LoadError(f'a chat is no text to {task}: give each row of the file a "prompt"')
        conversations = [
            replace(each, turns=tuple(replace(turn, output_tokens=0) for turn in each.turns))
            for each in self.conversations
        ]
        return replace(self, conversations=conversations, task=task)

    def arriving_at(self, times: list[float]) -> "Workload":
        timed = [replace(each, arrival_s=at) for each, at in zip(self.conversations, times, strict=True)]
        return replace(self, conversations=timed)

    def fitted(self, context: int) -> "Workload":
        """Shortens generated first turns that overflow the context, and drops other turns that overflow."""
        kept, clipped = [], 0
        counter, reserved = self.writer.counter, CHAT_TEMPLATE_TOKENS if self.chat else 0
        if self.task == "rerank":
            reserved = counter.count(QUERY) + counter.special_tokens
        for conversation in self.conversations:
            room, turns = context - reserved, list[Turn]()
            for turn in conversation.turns:
                if turn.verbatim is not None and self.edition:
                    room -= OPENING_TOKENS
                if isinstance(turn.verbatim, tuple):
                    room -= TURN_TEMPLATE_TOKENS * (len(turn.verbatim) // 2)
                    room -= 0 if self.chat or turns else CHAT_TEMPLATE_TOKENS
                if turn.prompt_tokens + turn.output_tokens > room:
                    if turns or turn.verbatim is not None or room < 4:
                        break
                    turn = turn.clipped(room)
                    clipped += 1
                turns.append(turn)
                room -= turn.prompt_tokens + turn.output_tokens + TURN_TEMPLATE_TOKENS
            if turns:
                kept.append(replace(conversation, turns=tuple(turns)))
        if not kept:
            raise LoadError(f"no request fits the context of {context:,} tokens")
        skipped = len(self.turns) - sum(len(conversation.turns) for conversation in kept)
        return replace(self, conversations=kept, clipped=clipped, skipped=skipped)

    def repeated_prefix_tokens(self) -> int:
        """Counts the generated prompt tokens that an earlier conversation also began with."""
        seen: dict[str, int] = {}
        repeated = 0
        for conversation in self.conversations:
            for passage in conversation.turns[0].passages:
                repeated += min(passage.tokens, seen.get(passage.key, 0))
                seen[passage.key] = max(passage.tokens, seen.get(passage.key, 0))
        return repeated


def scaled(tokens: int, scale: float) -> int:
    return max(1, round(tokens * scale))


def chat_workload(
    counter: TokenCounter,
    seed: int = 0,
    requests: int = CHAT_REQUESTS,
    *,
    prompt_tokens: str = CHAT_PROMPT_TOKENS,
    output_tokens: str = CHAT_OUTPUT_TOKENS,
    length_scale: float = 1.0,
    prefix_tokens: int = 0,
    prefixes: int = 1,
    turns: int = 1,
) -> Workload:
    """By default, the standard workload: 48 completions of log-normal lengths that share no prefix."""
    draw = random.Random(f"lengths/{seed}")
    prompt_length, output_length = distribution(prompt_tokens), distribution(output_tokens)
    planned = []
    for index in range(requests):
        passages = [Passage(f"request {index}", scaled(prompt_length(draw), length_scale))]
        if prefix_tokens and index % turns == 0:
            prefix = Passage(f"prefix {index // turns % prefixes}", scaled(prefix_tokens, length_scale))
            passages.insert(0, prefix)
        planned.append(Turn.of(passages, scaled(output_length(draw), length_scale)))
    conversations = [Conversation(tuple(planned[at : at + turns])) for at in range(0, requests, turns)]
    return Workload(conversations, Writer(counter), seed, chat=turns > 1)
