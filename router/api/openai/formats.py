"""The fields that constrain an answer: `response_format`, and vLLM's `structured_outputs` and `guided_*`."""

from typing import Annotated

from pydantic import Field

from cluster.errors import InvalidRequest
from router.api.json_model import Array, Ignored, JsonModel, ObjectOrText, ObjectText, at_most, unsupported
from router.inputs.request import JsonFormat, TextFormat
from router.inputs.validation import MAX_TEXT_CHOICES, quoted

Choices = Annotated[Array[str], at_most(MAX_TEXT_CHOICES)]
AnswerFormat = JsonFormat | TextFormat


class JsonSchemaParam(JsonModel):
    # `schema` is a method of pydantic's models.
    schema_text: ObjectText = Field(JsonFormat().schema, alias="schema")
    strict: bool = False
    name: Ignored = None
    description: Ignored = None


class ResponseFormatParam(JsonModel):
    type: str
    json_schema: JsonSchemaParam | None = None

    def to_json_format(self) -> JsonFormat | None:
        match self.type, self.json_schema:
            case "text", None:
                return None
            case "json_object", None:
                return JsonFormat()
            case "json_schema", JsonSchemaParam() as given:
                return JsonFormat(given.schema_text, given.strict)
            case "json_schema", None:
                raise _refusal("response_format.json_schema", "is required")
            case "text" | "json_object", _:
                raise _refusal("response_format.json_schema", "is not supported: leave it out")
        complaint = f"must be text, json_object or json_schema, not {quoted(self.type)}"
        raise _refusal("response_format.type", complaint)


class StructuredOutputsParam(JsonModel):
    json_text: ObjectOrText | None = Field(None, alias="json")  # `json` is a method of pydantic's models.
    json_object: bool = False
    choice: Choices | None = None
    regex: str | None = None
    grammar: str | None = None
    disable_fallback: Ignored = None
    disable_any_whitespace: Ignored = None  # Baton never allows more than one space.
    disable_additional_properties: Annotated[object, unsupported(False)] = None


class AnswerFormatFields(JsonModel):
    response_format: ResponseFormatParam | None = None
    structured_outputs: StructuredOutputsParam | None = None
    guided_json: ObjectOrText | None = None
    guided_choice: Choices | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: Ignored = None

    def answer_format(self) -> AnswerFormat | None:
        given = _formats(
            "guided_", self.guided_json, self.guided_choice, self.guided_regex, self.guided_grammar
        )
        if (asked := self.structured_outputs) is not None:
            given += _formats(
                "structured_outputs.", asked.json_text, asked.choice, asked.regex, asked.grammar
            )
            given += [JsonFormat(field="structured_outputs.json_object")] if asked.json_object else []
        if json_format := self.response_format and self.response_format.to_json_format():
            # Scripts often ask for JSON in general, and give its schema in one of vLLM's fields.
            is_implied = json_format == JsonFormat() and given and isinstance(given[0], JsonFormat)
            given += [] if is_implied else [json_format]
        if len(given) > 1:
            raise _refusal(given[0].field, f"and {given[1].field} are both given: an answer has one format")
        return given[0] if given else None


def _formats(
    prefix: str, schema: str | None, choices: list[str] | None, regex: str | None, grammar: str | None
) -> list[AnswerFormat]:
    given: list[AnswerFormat] = []
    if schema is not None:
        given.append(JsonFormat(schema, strict=False, field=f"{prefix}json"))
    if choices is not None:
        given.append(TextFormat(f"{prefix}choice", choices=choices))
    if regex is not None:
        given.append(TextFormat(f"{prefix}regex", regex=regex))
    if grammar is not None:
        given.append(TextFormat(f"{prefix}grammar", grammar=grammar))
    return given


def _refusal(field: str, complaint: str) -> InvalidRequest:
    return InvalidRequest(f"{field} {complaint}", field)
