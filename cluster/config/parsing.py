"""Builds `Settings` from user input: flags, a config file, or the arguments of `deploy.app:build`."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, ConfigDict, Field, ValidationError, ValidationInfo, create_model

from cluster.config.declaration import POOL_SIZE, Declaration
from cluster.config.settings import DECLARATIONS, Settings, flag, parse_bounds
from cluster.config.spellings import usual_spelling
from cluster.config.vllm import VLLM_SETTINGS, names_checkpoint_format, pass_over
from cluster.errors import SetupError

_FIELD_NAMES = {key: name for name, declared in DECLARATIONS.items() for key in (name, *declared.aliases)}


def parse_settings(values: Mapping[str, object]) -> Settings:
    """Keys are flag names, with hyphens or underscores. A value of None leaves the default."""
    given = canonical_keys(values)
    usual = {name: usual_spelling(name, DECLARATIONS[name], value) for name, value in given.items()}
    if names_checkpoint_format(usual.get("quantization")):
        del usual["quantization"]
    try:
        checked = _CheckedSettings.model_validate(usual)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
    else:
        return Settings(**dict(checked))
    # Raised outside the `except`, so that it does not carry pydantic's error, which may quote the API key.
    declared = DECLARATIONS[name]
    shown = "" if declared.secret else f", not {given[name]!r}"
    raise SetupError(f"{flag(name)} must be {_wanted(declared)}{shown}")


def canonical_keys(values: Mapping[str, object]) -> dict[str, object]:
    """Renames each key to its field of `Settings`, and drops the values that are None.

    vLLM's settings that Baton lacks are dropped with a warning, or refused.
    """
    result: dict[str, object] = {}
    keys_used: dict[str, str] = {}
    for key, value in values.items():
        spelling = key_spelling(key)
        if spelling.startswith("no_") and value is True:  # vLLM's files turn a switch off in this way.
            spelling, value = spelling.removeprefix("no_"), False
        name = _FIELD_NAMES.get(spelling)
        if name is None and spelling in VLLM_SETTINGS:
            if value is not None:
                pass_over(spelling, value)
            continue
        if name is None:
            close = difflib.get_close_matches(spelling, _FIELD_NAMES, n=1)
            advice = f"; did you mean {_FIELD_NAMES[close[0]]!r}?" if close else ""
            raise SetupError(f"unknown setting {key!r}{advice}")
        if name in result:
            raise SetupError(f"the setting {name!r} is given twice, as {keys_used[name]!r} and as {key!r}")
        if value is not None:
            result[name], keys_used[name] = value, key
    if isinstance(names := result.get("served_model_name"), list) and names and "model_aliases" not in result:
        result |= {"served_model_name": names[0], "model_aliases": names[1:]}
    return result


def key_spelling(key: object) -> str:
    return str(key).lower().replace("-", "_")


def _wanted(declared: Declaration) -> str:
    is_choice = get_origin(declared.type) is Literal
    return " or ".join(get_args(declared.type)) if is_choice else declared.range.wanted


def _check_pool_size(size: int | str, info: ValidationInfo) -> int | str:
    parse_bounds(str(info.field_name), size)
    return size


def _pydantic_field(declared: Declaration) -> Any:  # noqa: ANN401
    limits = declared.range
    if limits is POOL_SIZE:
        return Annotated[declared.type, AfterValidator(_check_pool_size)], declared.default
    if get_origin(declared.type) is tuple:
        return tuple[Annotated[str, Field(pattern=limits.pattern)], ...], declared.default
    return declared.type, Field(declared.default, ge=limits.least, le=limits.most, pattern=limits.pattern)


_CheckedSettings = create_model(
    "CheckedSettings",
    __config__=ConfigDict(strict=True, allow_inf_nan=False),  # Strict, so that `tp: true` is not read as 1.
    **{name: _pydantic_field(declared) for name, declared in DECLARATIONS.items()},
)
