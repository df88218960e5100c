"""Rewrites a command line that was written for `vllm serve` into one that Typer can parse."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from typer.core import TyperCommand

from cluster.config.settings import flag
from cluster.config.vllm import VLLM_SETTINGS, pass_over
from cluster.errors import SetupError

_SHORT_FLAGS = {
    "-tp": "--tp",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
}


class AcceptsVllmArguments(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:  # noqa: ANN401  # Typer hides click's types.
        takes_value = {
            name: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for name in (*parameter.opts, *parameter.secondary_opts)
        }
        return super().parse_args(ctx, _rewritten(args, takes_value))


def _rewritten(arguments: Sequence[str], takes_value: Mapping[str, bool]) -> list[str]:
    """`takes_value` has the command's own flags. Any flag that nobody knows is left for Typer to refuse."""
    left, flags, models = deque(arguments), list[str](), list[str]()
    while left:
        argument = left.popleft()
        if argument == "--":
            return [*flags, "--", *models, *left]
        if not argument.startswith("-"):
            models.append(argument)
            continue
        name, values = _split(argument)
        if not (name in takes_value or name == "--model"):
            if not _pass_over(name, values, left, has_model=bool(models)):
                flags.append(argument)
            continue
        if takes_value.get(name, True) and not values:
            if not left:
                return [*models, *flags, name]  # Typer then says that the value is missing.
            values = [left.popleft()]
        if name == "--model":
            models += values
            continue
        flags.append("=".join([name, *values]))
        # vLLM takes several values after these two. Before MODEL, the next word is the model.
        if name == "--served-model-name" and models and (aliases := _take_words(left)):
            flags.append(f"--model-aliases={json.dumps(aliases)}")
        if name == "--api-key" and models and _take_words(left):
            raise SetupError("--api-key takes one key: give more to --api-keys, as NAME=KEY")
    return [*flags, "--", *models]


def _split(argument: str) -> tuple[str, list[str]]:
    """The flag in its usual spelling, and the value that is joined to it, if one is."""
    if argument.startswith("-O") and argument[2:].isdigit():
        argument = f"-O={argument[2:]}"
    name, equals, value = argument.partition("=")
    name = name.partition(".")[0]  # `--some-config.key` sets one key of a JSON value.
    return _SHORT_FLAGS.get(name, name.replace("_", "-")), [value] if equals else []


def _pass_over(name: str, values: list[str], left: deque[str], *, has_model: bool) -> bool:
    """Takes one of vLLM's own flags with its values. Returns False if vLLM does not have it either."""
    key = name.removeprefix("--").removeprefix("no-").replace("-", "_")
    if key not in VLLM_SETTINGS:
        return False
    if VLLM_SETTINGS[key].is_switch:
        values = values or [str(not name.startswith("--no-"))]
    elif not values:
        if not left or left[0].startswith("--"):
            raise SetupError(f"{flag(key)} needs a value")
        values = [left.popleft(), *(_take_words(left) if has_model else ())]
    pass_over(key, values)
    return True


def _take_words(left: deque[str]) -> list[str]:
    words = []
    while left and not left[0].startswith("-"):
        words.append(left.popleft())
    return words
