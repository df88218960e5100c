"""Prompts with known answers, which show whether a busy server still computes correctly.

Greedy answers repeat exactly only in float32: in 16 bits, another batch can tip a close choice of token. So
half of the canaries ask the model to go on with a line that was repeated, where the choice is never close
and yet depends on the prompt's KV. The others are prose, which is more sensitive but is held to its exact
answer only in float32. In float32 there are also longer ones that are sampled from a seed.
"""

import secrets
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import takewhile

from loadgen.clients import Client
from loadgen.errors import LoadError
from loadgen.records import Record, Request
from loadgen.workload.text import Passage, Writer

OF_EACH_KIND = 4
LINE_REPEATS = 3  # With only two, a small model's choice of token is sometimes close.
LEAD_WORDS = 8
ANSWER_TOKENS = 8
PROSE_TOKENS = 48
SAMPLED_TOKENS = 48
REMEMBERED_REPLAYS = 4


@dataclass
class Canary:
    text: str
    answer: str = ""  # from the idle server
    seed: int | None = None  # None for a greedy one
    certain: bool = False  # the model copies the line, whatever comes before it
    began_wrongly: deque[bool] = field(default_factory=lambda: deque(maxlen=REMEMBERED_REPLAYS))

    def request(self, prompt: str) -> Request:
        if self.seed is None:
            return Request(prompt, ANSWER_TOKENS)
        return Request(prompt, SAMPLED_TOKENS, temperature=0.8, top_p=0.95, seed=self.seed)


class Canaries:
    def __init__(self, writer: Writer, seed: int) -> None:
        self._writer, self._seed = writer, seed
        self.exact = False  # every worker computes in float32
        self.salted = False  # the server knows `cache_salt`
        self._run = secrets.token_hex(4)  # An earlier soak's canaries may still be cached.
        self._all: list[Canary] = []
        self._issued = 0
        self.replays = 0
        self.tolerated = 0  # differences that rounding can explain

    @property
    def certain(self) -> int:
        return sum(canary.certain for canary in self._all)

    async def learn(self, client: Client) -> None:
        """Takes the right answers from the server while it is idle."""

        async def ask(canary: Canary, prompt: str) -> str:
            record = Record(scheduled=0)
            answer = await client.send(canary.request(prompt), record)
            if record.error:
                raise LoadError(f"the idle server failed a canary with {record.error}: {record.detail}")
            return answer

        for index in range(OF_EACH_KIND):
            line = f"{self._sentence(f'line {index}')} {self._sentence(f'line {index} again')}"
            words = line.split()
            copy = Canary(f"{line}\n" * LINE_REPEATS + " ".join(words[:LEAD_WORDS]))
            copy.answer, second = [
                await ask(copy, self._behind(copy, f"trial {index}/{n}")) for n in range(2)
            ]
            copied = copy.answer.strip()
            copy.certain = (
                bool(copied) and second == copy.answer and " ".join(words[LEAD_WORDS:]).startswith(copied)
            )
            if not copy.certain:
                copy.answer = await ask(copy, copy.text)
            self._all.append(copy)
            for seed in (None, index) if self.exact else (None,):
                passage = Passage(f"canary {index}/{seed}", PROSE_TOKENS)
                prose = Canary(self._writer.write([passage], str(self._seed)), seed=seed)
                prose.answer = await ask(prose, prose.text)
                self._all.append(prose)

    def next(self) -> tuple[Canary, Request]:
        lap, index = divmod(self._issued, len(self._all))
        canary = self._all[index]
        self._issued += 1
        # Each edition is used twice: the first time the KV is computed and moved, the second it is cached.
        edition = f"{index}/{lap // 2}"
        request = canary.request(self._behind(canary, edition) if canary.certain else canary.text)
        return canary, replace(request, cache_salt=f"{self._run}/{edition}" if self.salted else None)

    def judge(self, canary: Canary, answer: str) -> str | None:
        """Returns why the answer shows corruption, or None if it does not."""
        self.replays += 1
        canary.began_wrongly.append(answer.split()[:1] != canary.answer.split()[:1])
        if answer == canary.answer:
            return None
        common = sum(1 for _ in takewhile(bool, map(str.__eq__, answer, canary.answer)))
        start = max(0, common - 40)
        difference = f"{answer[start:]!r:.120} instead of {canary.answer[start:]!r:.120}"
        if canary.certain or self.exact:
            return f"a {'greedy' if canary.seed is None else 'sampled'} canary was answered {difference}"
        self.tolerated += 1
        uncertain = [each for each in self._all if not each.certain]
        if sum(sum(each.began_wrongly) == REMEMBERED_REPLAYS for each in uncertain) * 2 > len(uncertain):
            return f"most canaries keep going wrong from their first word, such as {difference}"
        return None

    def _behind(self, canary: Canary, salt: str) -> str:
        return f"{self._sentence(salt)}\n{canary.text}"

    def _sentence(self, salt: str) -> str:
        return self._writer.opening(f"canary/{self._seed}/{salt}")
