"""From a request's constraints to a grammar that is known to compile.

If the first grammar fails, the compiler finds the keywords at fault. A strict schema is then refused, with
its keyword named. Any other loses those keywords, and a tool may in the end lose its whole schema.
"""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from cluster.errors import InvalidRequest
from router.inputs.request import GenerationRequest
from router.inputs.schemas.calls import Schema
from router.inputs.schemas.checker import GrammarChecker
from router.inputs.schemas.grammar import Constraints
from router.inputs.schemas.rules import MAX_GRAMMAR_CHARS, GrammarTooLarge, json_options

MAX_REASON_CHARS = 300
_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# These faults mean that a schema is wrong, not that it is beyond the compiler.
_MALFORMED = re.compile(
    r"Invalid type|Expected |must be|does not exist|Unsatisfiable|no text|: un(closed|opened)"
)

Write = Callable[[Constraints], Awaitable[str]]


class GrammarEnforcer:
    def __init__(self) -> None:
        self._checker = GrammarChecker()

    async def grammar(self, request: GenerationRequest, constraints: Constraints, write: Write) -> str:
        """`write` turns constraints into a grammar, off the event loop if they are large."""
        answer_format = request.json_format or request.text_format
        field = answer_format.field if answer_format else "tools"
        if (text := constraints.text_format) and text.grammar and _GBNF_RULE.search(text.grammar):
            if "lark" not in (converted := await self._checker.lark_of(text.grammar)):
                raise _refusal(field, converted["fault"])
            constraints = replace(constraints, text_format=replace(text, grammar=converted["lark"]))

        grammar, fault = await self._try(constraints, write)
        if not fault:
            return grammar
        has_tools = any(schema.tool for schema in constraints.schemas)
        if has_tools or "too complex" not in fault:
            schemas = await self._pruned(constraints.schemas, field)
            bare = [replace(s, value=_ANY_ARGUMENTS) if s.tool and not s.strict else s for s in schemas]
            for relaxed in (schemas, bare):
                grammar, fault = await self._try(replace(constraints, schemas=relaxed), write)
                if not fault:
                    return grammar
        raise _refusal("tools" if any(s.tool and s.strict for s in constraints.schemas) else field, fault)

    async def _try(self, constraints: Constraints, write: Write) -> tuple[str, str]:
        """Returns a grammar and its fault, which is "" if it compiles."""
        try:
            grammar = await write(constraints)
        except GrammarTooLarge:
            return "", f"it is too complex: its grammar has over {MAX_GRAMMAR_CHARS} characters"
        return grammar, await self._checker.fault_of(grammar)

    async def _pruned(self, schemas: Sequence[Schema], field: str) -> Sequence[Schema]:
        results = await self._checker.prune(
            [(schema.value, json_options(schema.strict)) for schema in schemas]
        )
        if results is None:
            return schemas
        for schema, result in zip(schemas, results, strict=True):
            for fault in result["faults"]:
                if schema.strict or (not schema.tool and _MALFORMED.search(fault["reason"])):
                    raise _keyword_refusal(schema, fault, field)
        return [replace(s, value=result["schema"]) for s, result in zip(schemas, results, strict=True)]


def _keyword_refusal(schema: Schema, fault: dict[str, Any], field: str) -> InvalidRequest:
    *path, keyword = fault["place"]
    where = f"the tool {schema.tool}" if schema.tool else "the schema"
    if path:
        where = f"{'.'.join(map(str, path))[:100]} of {where}"
    advice = "correct it" if _MALFORMED.search(fault["reason"]) else "remove it, or leave strict out"
    reason = f"the keyword {keyword[:100]} in {where} fails ({fault['reason'][:MAX_REASON_CHARS]}); {advice}"
    field = "tools" if schema.tool else field
    return InvalidRequest(f"{field} cannot be enforced: {reason}", field)


def _refusal(field: str, fault: str) -> InvalidRequest:
    return InvalidRequest(f"{field} cannot be enforced: {fault[:MAX_REASON_CHARS]}", field)
