"""The grammar for a request's `response_format` and tools, in llguidance's Lark syntax."""

from collections.abc import Mapping, Sequence

import orjson

from router.inputs.client_json import read_object
from router.inputs.conversation import Conversation, ToolChoice, ToolDefinition
from router.inputs.request import GenerationRequest, JsonFormat
from router.inputs.template import parameters_of
from router.inputs.tokenizer import ModelTokenizer
from router.inputs.tool_format import CLOSE_TAG, OPEN_TAG, ToolCallFormat

# Allow only one space after a comma or colon, because small models would pad with white space for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ADDS_PROPERTIES = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"})
_THINKING_TAGS = ("<think>", "</think>")
_PYTHON_TAG = "<|python_tag|>"  # Llama may begin a call with it.


def grammar_for(request: GenerationRequest, tokenizer: ModelTokenizer) -> str:
    """Returns "" if the output is unconstrained.

    With `tool_choice: auto`, calls are constrained only by a strict tool, a response format, or
    `parallel_tool_calls: false`.
    """
    chat, json_format = request.chat, request.json_format
    if not chat or not chat.offered_tools:
        return f"start: {_content(json_format)}" if json_format else ""
    constrained = any(tool.strict for tool in chat.tools) or not chat.parallel_tool_calls
    if json_format or constrained or chat.tool_choice is ToolChoice.REQUIRED:
        return _tools_grammar(chat, json_format, tokenizer.tool_format, tokenizer.added_tokens)
    return ""


def _tools_grammar(
    chat: Conversation,
    json_format: JsonFormat | None,
    tool_format: ToolCallFormat,
    added_tokens: Mapping[str, int],
) -> str:
    """llguidance matches an added token such as Qwen's tags by its id only, never by its text."""

    def tag(text: str) -> str:
        return f"<[{added_tokens[text]}]>" if text in added_tokens else _literal(text)

    tools = [tool for tool in chat.tools if chat.tool_name in (None, tool.name)]
    rules = _call_rules(tools, tool_format)
    if tool_format.tagged:
        several = tool_format.several and chat.parallel_tool_calls and chat.tool_name is None
        rules["closed"] = rf'"\n" call "\n" {tag(CLOSE_TAG)}'
        rules["rest"] = rf'closed ("\n" {tag(OPEN_TAG)} closed)*' if several else "closed"
        rules["calls"] = f"{tag(OPEN_TAG)} rest"
    else:
        rules["calls"] = f"{tag(_PYTHON_TAG)}? call" if _PYTHON_TAG in added_tokens else "call"

    if chat.tool_choice is ToolChoice.REQUIRED:
        start = "calls"
    elif json_format:
        start, rules["content"] = "calls | content", _content(json_format)
    elif not tool_format.tagged:
        start, rules["PROSE"] = "calls | PROSE", r"/[^{\s](?s:.*)/"
    elif OPEN_TAG in added_tokens:
        prose = " | ".join(["TEXT", *(tag(text) for text in _THINKING_TAGS if text in added_tokens)])
        start, rules["TEXT"] = f"({prose})* calls?", f"/(?s:.+)/ & ~/(?s:.*){OPEN_TAG}(?s:.*)/"
    else:
        start, rules["TEXT"] = "TEXT | opening rest", "/(?s:.*)/"
        rules["opening[lazy]"] = f"TEXT {tag(OPEN_TAG)}"
    return "\n".join(f"{name}: {body}" for name, body in {"start": start, **rules}.items())


def _call_rules(tools: Sequence[ToolDefinition], tool_format: ToolCallFormat) -> dict[str, str]:
    rules, calls = {}, []
    for index, tool in enumerate(tools):
        head = f'{{"name": "{tool.name}", "{tool_format.arguments_key}": '
        calls.append(f'{_literal(head)} arguments_{index} "}}"')
        rules[f"arguments_{index}"] = _json_rule(_arguments_schema(tool), tool.strict)
    return {"call": " | ".join(calls), **rules}


def _arguments_schema(tool: ToolDefinition) -> dict:
    """Arguments are an object, and a function takes only those that it lists unless it says otherwise."""
    schema = parameters_of(tool) | {"type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list) and _ADDS_PROPERTIES.isdisjoint(schema):
        schema.setdefault("additionalProperties", any(str(name) not in listed for name in required))
    return schema


def _content(json_format: JsonFormat) -> str:
    return _json_rule(read_object(json_format.schema, "response_format"), json_format.strict)


def _json_rule(schema: dict, strict: bool) -> str:
    options = {**_LAYOUT, "lenient": not strict, "coerce_one_of": not strict}
    return "%json " + orjson.dumps(schema | {"x-guidance": options}).decode()


def _literal(text: str) -> str:
    return orjson.dumps(text).decode()
