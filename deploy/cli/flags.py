"""Generates a command's flags from the declarations of `Settings`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from cluster.config.declaration import Declaration
from cluster.config.settings import DECLARATIONS, flag

Command = Callable[..., None]
POSITIONAL = "model"


def settings_flags(*names: str, config_file: bool = True) -> Callable[[Command], Command]:
    """Replaces a command's parameter `settings` with a flag for each setting named, or for all if none is.

    The command receives checked `Settings`. Flags win over `--config`, whose file may hold any setting, so
    that one file serves every command. The command's other parameters stay ordinary Typer parameters.
    """
    flags = [parameter for name in names or DECLARATIONS for parameter in _parameters(name)]
    config = typer.Option(
        help="YAML with these flags as keys. Flags win.", metavar="FILE", show_default=False
    )
    extras = [_parameter("config", Path, config)] if config_file else []

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_settings(**arguments: Any) -> None:  # noqa: ANN401
            from cluster.config.file import read_config  # Loads pydantic, which `--help` does not need.
            from cluster.config.parsing import canonical_keys, parse_settings

            path = arguments.pop("config") if config_file else None
            values = {parameter.name: arguments.pop(parameter.name) for parameter in flags}
            given = canonical_keys({name: value for name, value in values.items() if value is not None})
            command(settings=parse_settings((read_config(path) if path else {}) | given), **arguments)

        own = inspect.signature(command).parameters.values()
        kept = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in own
            if parameter.name != "settings"
        ]
        parameters = [*extras, *flags, *kept]
        with_settings.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_settings.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_settings

    return decorate


def _parameters(name: str) -> Iterator[inspect.Parameter]:
    """An alias is a hidden flag of its own, so that giving it beside the new name can be refused."""
    declared = DECLARATIONS[name]
    kind, help = _flag_type(declared), _help(declared)
    if name == POSITIONAL:
        yield _parameter(name, kind, typer.Argument(help=help, show_default=False))
        return
    option = typer.Option(
        help=help,
        metavar=declared.range.metavar or None,
        envvar=declared.envvar,
        rich_help_panel=declared.panel,
        show_default=False,
    )
    yield _parameter(name, kind, option)
    for alias in declared.aliases:
        yield _parameter(alias, kind, typer.Option(hidden=True))


def _parameter(name: str, kind: type, option: object) -> inspect.Parameter:
    """The default is always None, so that a flag that was not given does not override the config file."""
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flag_type(declared: Declaration) -> type:
    """Choices and sizes pass through as text, so that a flag and a file are read in the same way."""
    if declared.range.suffixes:
        return str
    return next((kind for kind in (bool, int, float) if declared.type in (kind, kind | None)), str)


def _help(declared: Declaration) -> str:
    match declared.default:
        case None | ():
            default = declared.chosen
        case bool(on):
            default = "on" if on else "off"
        case float(number):
            default = f"{number:g}"
        case other:
            default = str(other)
    aliases = [f"Also spelt {flag(alias)}." for alias in declared.aliases]
    return " ".join([declared.help, *([f"Default: {default}."] if default else []), *aliases])
