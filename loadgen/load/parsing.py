"""Builds a config from flags and a YAML file. pydantic checks both against the config's declarations."""

import difflib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from loadgen.errors import LoadError
from loadgen.load.declaration import Declaration, declarations, flag

Config = TypeVar("Config")

FORMAT_VERSION = "1"
TOO_LARGE = 2**63  # Results record the settings, and orjson writes no larger integer.
WANTED = {"bool": "true or false", "int": "a whole number", "float": "a number"}


def parse_config(config_class: type[Config], flags: Mapping[str, object], path: Path | None = None) -> Config:
    """Flags override the file at `path`. Paths in that file are relative to its folder."""
    from_file = _read(config_class, path) if path else {}
    return config_class(**from_file | _checked(config_class, flags, {}))


def _read(config_class: type, path: Path) -> dict[str, object]:
    values: dict[str, str | None] = {}
    places: dict[str, str] = {}
    for key, node in _yaml_pairs(path):
        name, place = str(key.value).lower().replace("-", "_"), f"{path}: line {key.start_mark.line + 1}: "
        if name in values:
            raise LoadError(f"{place}{name} is set twice")
        if not isinstance(node, yaml.ScalarNode):
            raise LoadError(f"{place}{name} takes a single value")
        values[name], places[name] = None if node.tag.endswith(":null") else node.value.strip(), place
    if "version" not in values:
        raise LoadError(f"{path} needs the line `version: {FORMAT_VERSION}`")
    if ((version := values.pop("version")) or "").removesuffix(".0") != FORMAT_VERSION:
        raise LoadError(
            f"{places['version']}version is {version}, and this Baton reads version {FORMAT_VERSION}"
        )
    known = declarations(config_class)
    given = {name: text for name, text in values.items() if text is not None or name not in known}
    return {
        name: path.parent / value.expanduser() if isinstance(value, Path) else value
        for name, value in _checked(config_class, given, places).items()
    }


def _yaml_pairs(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """Nodes know their line, and keep their text, so a label of `no` or `1.10` stays as it was typed."""
    try:
        root = yaml.compose(path.read_text(encoding="utf-8-sig"), yaml.SafeLoader)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LoadError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except yaml.YAMLError as error:
        raise LoadError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise LoadError(f"{path} must hold `key: value` lines, among them `version: {FORMAT_VERSION}`")
    return root.value


def _checked(config_class: type, given: Mapping[str, object], places: Mapping[str, str]) -> dict[str, object]:
    """`places` says where in a file each value stands, for the error message."""
    try:
        return _model(config_class).model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as failure:
        error = failure.errors()[0]
    name, kind, known = str(error["loc"][0]), error["type"], declarations(config_class)
    if kind == "extra_forbidden":
        close = difflib.get_close_matches(name, known, 1)
        reason = f"unknown setting {name!r}" + (f": did you mean {close[0]}?" if close else "")
    elif kind == "value_error":
        reason = f"{flag(name)}: {error['ctx']['error']}"
    elif wanted := WANTED.get(kind.partition("_")[0]):
        reason = f"{name} is {given[name]!r}: it must be {wanted}"
    elif kind == "less_than" or known[name].sign == "any":
        reason = f"{flag(name)} is too large"
    else:
        finite = " and finite" if kind == "finite_number" else ""
        reason = f"{flag(name)} must be {known[name].sign}{finite}, not {given[name]}"
    raise LoadError(places.get(name, "") + reason)


@cache
def _model(config_class: type) -> type[BaseModel]:
    hints = get_type_hints(config_class)
    fields: dict[str, Any] = {
        name: (_constrained(hints[name], declared), None)
        for name, declared in declarations(config_class).items()
    }
    options = ConfigDict(extra="forbid", allow_inf_nan=False)
    return create_model(config_class.__name__, __config__=options, **fields)


def _constrained(hint: type, declared: Declaration) -> object:
    def parse(text: object) -> object:
        try:
            return declared.parse(str(text)) if declared.parse else text
        except LoadError as error:
            raise ValueError(str(error)) from None  # pydantic then adds the setting's name.

    kind = (get_args(hint) or [hint])[0]
    if kind not in (int, float):
        return Annotated[kind, BeforeValidator(parse)]
    least = {"above 0": Field(gt=0), "0 or more": Field(ge=0), "any": Field(gt=-TOO_LARGE)}[declared.sign]
    return Annotated[kind, least, Field(lt=TOO_LARGE), BeforeValidator(parse)]
