"""How a setting is declared: once, as a dataclass field, for its flag, its key in a file and its help.

This module does not import pydantic, so `baton --help` stays quick and the CLI starts in a bare GPU image.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

SERVER, WHAT, WHEN, TARGETS, OUTPUT = "Server", "What to send", "When to send it", "Goodput", "Results"

Sign = Literal["above 0", "0 or more", "any"]


@dataclass(frozen=True)
class Declaration:
    default: object  # as a user would write it
    panel: str  # the heading that `--help` lists it under
    help: str
    sign: Sign  # This applies to numbers only.
    parse: Callable[[str], object] | None  # It reads text of a special form, or raises `LoadError`.


def setting(
    default: object,
    panel: str,
    help: str,
    *,
    sign: Sign = "above 0",
    parse: Callable[[str], object] | None = None,
) -> Any:  # noqa: ANN401  # Like `dataclasses.field`, it stands in for a value of any type.
    declaration = Declaration(default, panel, help, sign, parse)
    return field(default=parse(str(default)) if parse else default, metadata={Declaration: declaration})


def declarations(config_class: type) -> dict[str, Declaration]:
    return {each.name: each.metadata[Declaration] for each in fields(config_class)}


def same_as(config_class: type, name: str, **changes: Any) -> Any:  # noqa: ANN401
    """Declares a setting as another class does, apart from `changes`."""
    return setting(**vars(declarations(config_class)[name]) | changes)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
