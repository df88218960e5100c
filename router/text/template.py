"""Chat templates, in the Jinja dialect that transformers defines for them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from cluster.errors import InvalidRequest, SetupError

MAX_REASON_CHARS = 300


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_format_now)
        # A template comes with the model, so it is given functions and never the classes themselves.
        environment.globals["dict"] = lambda *items, **named: dict(*items, **named)
        environment.globals["namespace"] = lambda *items, **named: _DataNamespace(*items, **named)
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise SetupError(f"the model's chat template does not compile: {error}") from None

    def render(self, chat: Chat) -> str:
        """The prompt that asks for the assistant's next turn."""
        messages = [_as_mapping(message) for message in chat.messages]
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except TemplateError as error:
            reason = str(error)[:MAX_REASON_CHARS]
            raise InvalidRequest(
                f"the model's chat template refuses messages: {reason}", "messages"
            ) from None


def _as_mapping(message: Message) -> dict[str, str]:
    # Few templates know OpenAI's newer word for the system role.
    mapping = {"role": "system" if message.role == "developer" else message.role, "content": message.content}
    if message.name is not None:
        mapping["name"] = message.name
    return mapping


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _DataNamespace(Namespace):
    """Hides special attributes: library code would call a template's `__html__` outside the sandbox."""

    def __getattribute__(self, name: str) -> object:
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:  # noqa: ANN401
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
