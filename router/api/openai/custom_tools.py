"""OpenAI's custom tools, for chats and for Responses.

The router knows only functions. A custom tool takes free text, so it becomes a function of one text argument.
"""

import re
from contextlib import suppress
from typing import Annotated, Literal

import orjson
import pydantic_core

from router.api.json_model import JsonModel, must_be
from router.inputs.conversation import ToolDefinition

_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")


class GrammarParam(JsonModel):
    syntax: Annotated[Literal["lark", "regex"], must_be("lark or regex")]
    definition: str


def custom_definition(name: str, description: str, grammar: GrammarParam | None) -> ToolDefinition:
    """A regex becomes the argument's pattern. A Lark grammar is shown, but not enforced."""
    argument = {"type": "string"}
    if grammar and grammar.syntax == "regex":
        argument["pattern"] = f"^(?:{_ANCHORS.sub('', grammar.definition)})$"
    elif grammar:
        argument["description"] = f"Text in this Lark grammar:\n{grammar.definition}"
    schema = {"type": "object", "properties": {"input": argument}, "required": ["input"]}
    return ToolDefinition(name, description, orjson.dumps(schema).decode(), strict="pattern" in argument)


def custom_arguments(text: str) -> str:
    return orjson.dumps({"input": text}).decode()


def custom_input(arguments: str) -> str:
    """A model may give its one argument another name. Arguments without a text are returned as they are."""
    with suppress(ValueError):
        value = pydantic_core.from_json(arguments)
        text = next(iter(value.values())) if len(value) == 1 else value.get("input")
        if isinstance(text, str):
            return text
    return arguments
