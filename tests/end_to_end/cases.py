"""Prompts, each with the tokens that transformers gives for it."""

import json
import random
from functools import cache
from pathlib import Path

from cluster.config.settings import DEFAULT_MODEL
from cluster.model.hub import fetch_model
from tests.support.checkpoints import is_reference_answer, reference_tokens

STORY = (
    "The night ferry left the harbour at ten, carrying four lorries, a brass band and a crate of bees. "
    "Its captain had crossed this water 3,112 times and still checked every chart. "
    "def knots(metres, seconds): return metres / seconds * 1.944\n"
    "At the café on deck, a child asked why the moon followed the boat, and her father began to explain. "
)
# Checking an answer takes transformers one step, and generating it takes one a token. A wrong guess only
# costs time.
GUESSES = Path(__file__).with_name("story_answers.json")


def story_cases(tokenizer):
    """Twenty prompts for the real model, whose lengths lie around the edges of pages and chunks."""
    folder, story = fetch_model(DEFAULT_MODEL, weights=True), tokenizer.encode(STORY * 9)
    lengths = [1, 2, 5, 9, 15, 16, 17, 24, 31, 32, 33, 47, 64, 70, 90, 128, 150, 256, 257, 530]
    prompts = [story[3 * index :][:length] for index, length in enumerate(lengths)]
    cases = []
    for index, (ids, guess) in enumerate(zip(prompts, json.loads(GUESSES.read_text()), strict=True)):
        count = 1 + 7 * index % 24
        right = len(guess) == count and is_reference_answer(folder, ids, guess)
        cases.append((ids, guess if right else reference_tokens(folder, ids, count)))
    return cases


@cache
def tiny_cases(folder, count=20, longest=300):
    chance = random.Random(0)
    prompts = [[chance.randrange(256) for _ in range(chance.randint(1, longest))] for _ in range(count)]
    return [(ids, reference_tokens(folder, ids, chance.randint(1, 40))) for ids in prompts]
