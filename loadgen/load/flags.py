"""Generates a command's flags from the declarations of its configs."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from loadgen.load.declaration import OUTPUT, SERVER, declarations

Command = Callable[..., None]

ApiKey = Annotated[
    str | None, typer.Option(envvar="BATON_API_KEY", help="Sent as a bearer token.", rich_help_panel=SERVER)
]
Out = Annotated[
    Path | None,
    typer.Option(help="The folder for results. Default: a new one in ./results.", rich_help_panel=OUTPUT),
]


def config_flags(
    *, file: bool = False, file_flag: str = "--config", without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Replaces each parameter that is annotated with a config class by a flag for each of its settings.

    The command receives checked configs. With `file`, it also takes `file_flag`, and must have only one
    config. The settings in `without` get no flag. Its other parameters stay ordinary Typer parameters.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        classes: dict[str, Any] = {
            name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
        }
        parameters = {"context": _parameter("context", typer.Context, inspect.Parameter.empty)}
        for config_class in classes.values():
            hints = get_type_hints(config_class)
            for name, declared in declarations(config_class).items():
                if name in without:
                    continue
                option = typer.Option(help=declared.help, rich_help_panel=declared.panel)
                annotation = Annotated[str if declared.parse else hints[name], option]  # type: ignore[valid-type]
                parameters[name] = _parameter(name, annotation, declared.default)
        if file:
            option = typer.Option(file_flag, help="A YAML file of these settings. Flags override it.")
            parameters["config_file"] = _parameter("config_file", Annotated[Path | None, option], None)
        plain = [name for name in own if name not in classes]
        parameters |= {name: own[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in plain}

        @functools.wraps(command)
        def with_configs(**arguments: Any) -> None:  # noqa: ANN401
            from loadgen.load.parsing import (
                parse_config,  # This loads pydantic, which `--help` does not need.
            )

            def build(config_class: Any) -> object:  # noqa: ANN401
                names = [name for name in declarations(config_class) if name not in without]
                flags = {name: arguments[name] for name in names if was_given(arguments["context"], name)}
                return parse_config(config_class, flags, arguments.get("config_file"))

            configs = {name: build(config_class) for name, config_class in classes.items()}
            command(**configs, **{name: arguments[name] for name in plain})

        with_configs.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        with_configs.__annotations__ = {name: each.annotation for name, each in parameters.items()}
        return with_configs

    return decorate


def was_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _parameter(name: str, annotation: object, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
