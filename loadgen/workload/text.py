"""English of an exact length in tokens, made from a seed quickly enough to be written as it is sent."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loadgen.workload.tokens import TokenCounter

_PHRASES = {
    "name": """Anna, Ben, Carlos, Diana, Edward, Fatima, George, Hannah, Ivan, Julia, Ken, Laura, Martin,
        Nina, Oscar, Paula, Robert, Sara, Thomas, Victor, Wendy, Omar, Alice, Daniel, Maria, Peter""",
    "person": """engineer, teacher, farmer, doctor, captain, student, mayor, baker, driver, painter, nurse,
        judge, editor, pilot, builder, clerk, scientist, guide, writer, merchant""",
    "did": """found, repaired, described, measured, painted, borrowed, examined, moved, sold, cleaned,
        ordered, remembered, carried, opened, studied, replaced, noticed, delivered, checked, bought""",
    "quality": """old, heavy, narrow, wooden, broken, bright, small, expensive, familiar, strange, simple,
        green, missing, ancient, useful, famous, dusty, modern, plain, delicate""",
    "thing": """map, engine, letter, clock, table, boat, window, camera, basket, ladder, piano, lamp, wheel,
        mirror, blanket, radio, bottle, hammer, carpet, bicycle, door, chair, bell, book, coat, drum""",
    "where": """near the harbor, behind the station, in the market, beside the river, at the library,
        under the bridge, outside the school, on the hill, in the workshop, across the square,
        at the edge of town, along the coast road, inside the museum, by the garden wall""",
    "when": """before sunrise, last winter, after the storm, on Monday morning, during the festival,
        two years ago, late in the evening, at the end of the harvest, earlier that week, around noon""",
    "why": """the roads were closed, nobody else had the time, the price had fallen, the council had asked,
        the weather was about to change, it had been promised long ago, the guests were on their way,
        there was little else to do, the first attempt had failed, the work could not wait""",
}
PHRASES = {slot: [phrase.strip() for phrase in text.split(",")] for slot, text in _PHRASES.items()}
# Its first dozen tokens take millions of values, so that no two passages share a page of KV by chance.
OPENING = "{name} {did} the {quality} {thing} {where} {when}."
SENTENCES = [
    "The {person} {did} the {thing} {when}, because {why}.",
    "Although {why}, {name} {did} the {quality} {thing} {where}.",
    "Everyone {where} knew that the {person} had a rather {quality} {thing}.",
    "Why had {name} left the {thing} {where}?",
    "According to the {person}, {why}, and so the {thing} stayed {where}.",
    "It was {when} that {name} first spoke to the {person} about the {quality} {thing}.",
    "When {name} arrived, the {person} explained that {why}.",
]
STOCK_SENTENCES = 1024
FILLER = "a"  # one token in any vocabulary, though the space before it may be another


@dataclass(frozen=True, slots=True)
class Passage:
    """Text that is yet to be written. The same key always gives the same words."""

    key: str
    tokens: int


class Writer:
    """Relies on token counts adding up across spaces, as they do for BPE, SentencePiece and WordPiece."""

    def __init__(self, counter: TokenCounter) -> None:
        self.counter = counter
        draw = random.Random(0)
        self._stock = [self._sentence(draw.choice(SENTENCES), draw) for _ in range(STOCK_SENTENCES)]
        for phrases in PHRASES.values():  # fills the counter's cache before anything is timed
            self._cost(" ".join(phrases))

    def write(self, passages: Sequence[Passage], salt: str, *, reserve: int = 0) -> str:
        """Returns text of the passages' total length, less `reserve` tokens that the server will add."""
        pieces: list[str] = []
        for passage in passages:
            left = passage.tokens if pieces else max(1, passage.tokens - reserve)
            for sentence, cost in self._sentences(random.Random(f"{salt}/{passage.key}")):
                if pieces and cost <= left:
                    pieces.append(sentence)
                    left -= cost
                    continue
                for word in sentence.split():
                    cost = self.counter.count_appended(word) if pieces else self.counter.count(word)
                    if cost > left:
                        self._fill(pieces, left)
                        left = 0
                        break
                    pieces.append(word)
                    left -= cost
                if not left:
                    break
        return " ".join(pieces)

    def _fill(self, pieces: list[str], tokens: int) -> None:
        if not pieces:
            pieces.append(FILLER)
            tokens -= 1
        words, letters = divmod(tokens, max(1, self.counter.count_appended(FILLER)))
        pieces += [FILLER] * words
        pieces[-1] += FILLER * letters

    def opening(self, salt: str) -> str:
        """One sentence that differs from salt to salt."""
        return self._sentence(OPENING, random.Random(salt))[0]

    def _sentences(self, draw: random.Random) -> Iterator[tuple[str, int]]:
        yield self._sentence(OPENING, draw)
        while True:
            yield draw.choice(self._stock)

    def _sentence(self, template: str, draw: random.Random) -> tuple[str, int]:
        text = template.format_map({slot: draw.choice(phrases) for slot, phrases in PHRASES.items()})
        return text, self._cost(text)

    def _cost(self, text: str) -> int:
        return sum(map(self.counter.count_appended, text.split()))
