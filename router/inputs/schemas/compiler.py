"""A script that does the work on grammars which a client could make endless. It imports nothing of Baton.

Each line of its input is the JSON of `[job, argument, CPU seconds]`, and it prints the job's result as JSON.
A job that takes too long, or overflows the compiler's stack, ends this process and nothing else.
"""

import json
import re
import resource
import signal
import sys
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

STACK_BYTES = 2 * 2**20  # A worker has four times this stack, so what compiles here compiles there.

Place = tuple[str | int | None, ...]  # the path of a keyword in a schema

_MAPS = ("properties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SINGLES = ("items", "additionalProperties")
_ANNOTATIONS = ("title", "description", "default", "examples")
# A reference goes first, so that a fault in its target is not put down to it. These others compile only
# beside their neighbours, so they go last.
_TURNS = {"$ref": -1, "minProperties": 1, "maxProperties": 1, "oneOf": 2}


@cache
def _byte_vocabulary() -> LLTokenizer:
    return LLTokenizer("byte")


def fault_of(grammar: str) -> str:
    # The byte vocabulary lacks the model's token ids, so replace each with an id that it has.
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", grammar)
    matcher = LLMatcher(_byte_vocabulary(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    # Keep the first line without its position. The rest refers to the grammar, which the client never saw.
    first, _, rest = matcher.get_error().partition("\n")
    first = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", first)
    cause = re.search(r"^error: (.*)", rest, re.MULTILINE)  # A regex's error gives its cause on a later line.
    return f"{first} {cause[1]}" if cause else first.replace("NoExtensionBias", "no text can meet it")


def lark_of(gbnf: str) -> dict[str, str]:
    try:
        return {"lark": gbnf_to_lark(gbnf)}
    except Exception as error:  # The converter raises plain exceptions and assertions.
        return {"fault": str(error).partition("\n")[0] or "it is not valid GBNF"}


def prune(schemas: list[tuple[dict, dict]]) -> list[dict[str, Any]]:
    """Takes schemas with their options. Returns each without the keywords that do not compile, and those."""
    return [_pruned(schema, options) for schema, options in schemas]


def _pruned(schema: dict, options: dict) -> dict[str, Any]:
    def fault_without(places: list[Place]) -> str:
        kept = _without(schema, (), {*places, *(tuple(fault["place"]) for fault in faults)})
        return fault_of(f"start: %json {json.dumps(kept | {'x-guidance': options})}")

    faults: list[dict[str, Any]] = []
    places = sorted(_places(schema, ()), key=lambda place: _TURNS.get(str(place[-1]), 0))
    while places and (options["lenient"] or not faults) and fault_without([]):
        # Bisect for the first keyword with which the schema no longer compiles.
        first = bisect_left(range(len(places) - 1), True, key=lambda i: bool(fault_without(places[i + 1 :])))
        faults.append({"place": places[first], "reason": fault_without(places[first + 1 :])})
        del places[: first + 1]
    return {"schema": _without(schema, (), {fault["place"] for fault in faults}), "faults": faults}


def _children(keyword: str, value: object) -> dict[str | int | None, Any] | None:
    """The schemas in a keyword's value, by their step in a path. None if it does not hold schemas."""
    children: dict[str | int | None, Any]
    if keyword in _MAPS and isinstance(value, dict):
        children = {**value}
    elif keyword in _LISTS and isinstance(value, list) and value:
        children = dict(enumerate(value))
    elif keyword in _SINGLES and isinstance(value, dict):
        children = {None: value}
    else:
        return None
    return children if all(isinstance(child, dict | bool) for child in children.values()) else None


def _places(schema: dict | bool, path: Place) -> Iterator[Place]:
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        children = _children(keyword, value)
        if keyword not in _ANNOTATIONS and (children is None or keyword == "oneOf"):
            yield (*path, keyword)
        for step, child in (children or {}).items():
            yield from _places(child, (*path, keyword) if step is None else (*path, keyword, step))


def _without(schema: Any, path: Place, places: set[Place]) -> Any:  # noqa: ANN401
    """Copies a schema without the keywords at `places`. A `oneOf` there becomes an `anyOf`."""
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        here, children = (*path, keyword), _children(keyword, value)
        if children is None:
            if here not in places:
                kept[keyword] = value
        elif None in children:
            kept[keyword] = _without(value, here, places)
        else:
            copies = {step: _without(child, (*here, step), places) for step, child in children.items()}
            name = "anyOf" if here in places else keyword
            kept[name] = [*copies.values()] if isinstance(value, list) else copies
    return kept


_JOBS: dict[str, Callable[[Any], object]] = {"fault_of": fault_of, "lark_of": lark_of, "prune": prune}


def main() -> None:
    _byte_vocabulary()
    for line in sys.stdin:
        job, argument, cpu_seconds = json.loads(line)
        # This timer counts CPU time, so a busy machine does not fail a grammar.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        result = _JOBS[job](argument)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the router, which finishes its requests.
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(main).result()
