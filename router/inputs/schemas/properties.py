"""Reading a tool's schema, for the formats that write arguments in a syntax other than JSON's.

There a text value is bare, so only the schema tells the text `1` from the number. The grammar and the parser
both ask `bare_text`, so they agree.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from router.inputs.client_json import read_object
from router.inputs.conversation import ToolDefinition
from router.inputs.template import parameters_of

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable"}
    | {"discriminator", "$comment", "$schema", "$id", "$defs", "definitions"}
)
_ADDS_PROPERTIES = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"})
_TEXT_KEYWORDS = frozenset({"type", "enum", "const", "minLength", "maxLength"})
_MAX_REFERENCES = 8


def arguments_schema(tool: ToolDefinition) -> dict:
    """Arguments are an object, and a function takes only those that it lists unless it says otherwise."""
    schema = _with_tags_required(parameters_of(tool), tool.parameters) | {"type": "object"}
    listed, required = schema.get("properties") or {}, schema.get("required") or []
    if isinstance(listed, dict) and isinstance(required, list) and _ADDS_PROPERTIES.isdisjoint(schema):
        schema.setdefault("additionalProperties", any(str(name) not in listed for name in required))
    return schema


def answer_schema(text: str, field: str) -> dict:
    return _with_tags_required(read_object(text, field), text)


def keywords(schema: Mapping[str, object]) -> set[str]:
    """The keywords that constrain a value."""
    return {key for key in schema if key not in ANNOTATIONS and not key.startswith("x-")}


def resolved(schema: object, root: dict) -> dict:
    """Follows a `$ref` that stands alone. What is not an object, such as `true`, allows anything."""
    for _ in range(_MAX_REFERENCES):
        if not (isinstance(schema, dict) and keywords(schema) == {"$ref"}):
            break
        if (target := _target(schema["$ref"], root)) is None:
            break
        schema = target
    return schema if isinstance(schema, dict) else {}


def property_schema(root: dict, name: str) -> dict:
    whole = resolved_object(root)
    listed = whole.get("properties")
    is_listed = isinstance(listed, dict) and name in listed
    return resolved(whole["properties"][name] if is_listed else whole.get("additionalProperties"), root)


def resolved_object(root: dict) -> dict:
    """pydantic writes a recursive model as a `$ref` at the top."""
    return resolved({key: value for key, value in root.items() if key != "type"}, root)


def branches(schema: dict, root: dict) -> list[dict]:
    """Splits a union into schemas of one type each."""
    for union in ("anyOf", "oneOf"):
        if keywords(schema) == {union} and isinstance(schema[union], list):
            return [resolved(branch, root) for branch in schema[union]]
    if isinstance(types := schema.get("type"), list) and not {"enum", "const"} & schema.keys():
        return [{"type": "null"} if name == "null" else schema | {"type": name} for name in types]
    return [schema]


def bare_text(schema: dict, root: dict) -> tuple[list[dict], bool] | None:
    """If a value is plain text or null, returns its kinds of text, and whether it may be null.

    Any other value is written as JSON, and so is text that has a pattern or a format.
    """
    every = branches(schema, root)
    texts = [branch for branch in every if branch.get("type") != "null"]
    return (texts, len(texts) < len(every)) if texts and all(map(is_plain_text, texts)) else None


def is_plain_text(schema: dict) -> bool:
    if not keywords(schema) <= _TEXT_KEYWORDS or schema.get("type", "string") != "string":
        return False
    if (values := listed_values(schema)) is not None:
        has_bounds = "minLength" in schema or "maxLength" in schema
        return bool(values) and not has_bounds and all(isinstance(value, str) for value in values)
    return "type" in schema and all(type(schema.get(key, 0)) is int for key in ("minLength", "maxLength"))


def listed_values(schema: dict) -> list | None:
    if "const" in schema:
        return [schema["const"]]
    return values if isinstance(values := schema.get("enum"), list) else None


def standing_alone(schema: dict, root: dict) -> dict:
    """Copies a part of `root`, with definitions of its own for all that its references reach."""
    names: dict[str, str] = {}
    pending: list[tuple[str, object]] = []

    def copy(value: Any) -> Any:  # noqa: ANN401
        if not isinstance(value, dict):
            return list(map(copy, value)) if isinstance(value, list) else value
        copied = {key: copy(item) for key, item in value.items()}
        if (target := _target(reference := value.get("$ref"), root)) is not None:
            if (reference := str(reference)) not in names:
                names[reference] = str(len(names))
                pending.append((names[reference], target))
            copied["$ref"] = f"#/$defs/{names[reference]}"
        return copied

    alone, definitions = copy(schema), {}
    for name, target in pending:  # It grows as it is read.
        definitions[name] = copy(target)
    return alone | {"$defs": definitions} if definitions else alone


def _target(reference: object, root: dict) -> object:
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _with_tags_required(schema: dict, text: str) -> dict:
    """pydantic leaves a union's tag optional if it has a default, but cannot read a value without it."""
    pending: list[object] = [schema] if '"discriminator"' in text else []
    while pending:
        match node := pending.pop():
            case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(options)}:
                for option in (resolved(option, schema) for option in options):
                    if (
                        isinstance(required := option.setdefault("required", []), list)
                        and tag not in required
                    ):
                        required.append(tag)
        pending += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return schema
