"""Reads the YAML file that `--config` names."""

import re
from pathlib import Path

import yaml

from cluster.config.parsing import canonical_keys, key_spelling
from cluster.config.settings import DECLARATIONS
from cluster.errors import SetupError

FORMAT_VERSION = 1
_SECRETS = {name for name, declared in DECLARATIONS.items() if declared.secret}


def read_config(path: Path) -> dict[str, object]:
    """The file's values by field name, for `parse_settings` to check once the flags are laid over them."""
    try:
        values = yaml.load(path.read_bytes(), _ConfigLoader) or {}
    except yaml.MarkedYAMLError as error:  # PyYAML's message quotes the line, which may hold the API key.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise SetupError(f"cannot read {path}: line {line}: {error.problem}") from None
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise SetupError(f"{path} must hold lines such as `decode: 2`")
    for key in [key for key in values if key_spelling(key) == "format_version"]:
        if str(version := values.pop(key)).removesuffix(".0") != str(FORMAT_VERSION):
            raise SetupError(f"{path} has format_version {version!r}; this release reads {FORMAT_VERSION}")
    return canonical_keys(values)


class _ConfigLoader(yaml.SafeLoader):
    """Prevents YAML's silent misreadings: a repeated key, `1:4` as 64, `010` as 8, and a name as a date."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, value in node.value:
            name, line, kind = str(key.value), key.start_mark.line + 1, value.tag.rpartition(":")[2]
            if name in seen:
                raise yaml.YAMLError(f"line {line} repeats the key {name!r}")
            # YAML reads an API key that starts with "#" as a comment, which would leave the cluster open.
            if kind == "null" and key_spelling(name) in _SECRETS:
                raise yaml.YAMLError(f"line {line} has an empty {name}: quote the key, or remove the line")
            seen.add(name)
            if kind == "timestamp" or (kind == "int" and not re.fullmatch(r"0|-?[1-9][\d_]*", value.value)):
                value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)
