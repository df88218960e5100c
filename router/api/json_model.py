"""Parsing a JSON request body with pydantic: the base model, field types, and errors that name the field.

Parsing runs on the event loop, so a bad body must be as cheap as a good one. pydantic builds one error for
each bad item and each unknown field, so every array here stops at its first bad item (`Array`), and an
object reports at most `MAX_FAULTS` unknown fields.
"""

from functools import cache
from itertools import islice
from typing import Annotated, Self, TypeVar

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, core_schema

from cluster.errors import InvalidRequest
from router.inputs.client_json import TOO_DEEP
from router.inputs.validation import quoted

T = TypeVar("T")

MAX_FAULTS = 32  # named in one error

# What follows the field's name in an error message, by pydantic's error type.
_COMPLAINTS = {
    "missing": "is required",
    "extra_forbidden": "is not supported: leave it out",
    "string_type": "must be a string",
    "int_type": "must be an integer",
    "float_type": "must be a number",
    "bool_type": "must be true or false",
    "list_type": "must be an array",
    "dict_type": "must be an object",
    "model_type": "must be a JSON object",
}


class JsonModel(BaseModel):
    """A JSON object from a client. Types are strict, unknown fields are refused, and null means unset.

    A validator refuses a value with a `ValueError` whose text follows the field's name: "must be even".
    """

    model_config = ConfigDict(strict=True, extra="forbid")

    @classmethod
    def parse(cls, value: object) -> Self:
        """Raises `InvalidRequest` that names every fault, in the order in which the fields are declared."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _all_faults(error) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        given, known = {key: item for key, item in value.items() if item is not None}, _json_keys(cls)
        if given.keys() <= known:
            return given
        unknown = islice((key for key in given if key not in known), MAX_FAULTS)
        return {key: given[key] for key in (*known, *unknown) if key in given}


def load_json(body: bytes) -> object:
    try:
        # orjson also refuses NaN, lone surrogates and nesting past 1,024 levels.
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def must_be(description: str) -> GetPydanticSchema:
    """Reports any fault inside a union or an array as one error, of the field as a whole."""
    return GetPydanticSchema(
        lambda source, handler: core_schema.custom_error_schema(
            handler(source), "must_be", custom_error_message=f"must be {description}"
        )
    )


def at_most(limit: int) -> BeforeValidator:
    """Refuses an array or an object with too many items, before any of them is converted."""

    def check(value: object) -> object:
        if isinstance(value, list | dict) and len(value) > limit:
            raise ValueError(f"has {len(value)} items, and the limit is {limit}")
        return value

    return BeforeValidator(check)


def only(supported: str) -> AfterValidator:
    """For a `type` field, of whose values Baton supports one."""

    def check(value: str) -> str:
        if value != supported:
            raise ValueError(f"is {quoted(value)}, and only {supported} is supported")
        return value

    return AfterValidator(check)


def unsupported(*neutral: object) -> PlainValidator:
    """For a feature that Baton lacks. It accepts only the `neutral` values, which ask for nothing."""

    def check(value: object) -> object:
        # In Python 0 equals False, but not in JSON.
        if any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in neutral):
            return value
        raise ValueError(f"is not supported: leave it out or set it to {orjson.dumps(neutral[0]).decode()}")

    return PlainValidator(check)


def _object_as_text(value: object) -> str:
    if not isinstance(value, dict):
        raise ValueError(_COMPLAINTS["dict_type"])
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        raise ValueError(TOO_DEEP) from None


def _object_or_text(value: object) -> str:
    if not isinstance(value, str | dict):
        raise ValueError("must be an object, or a string of its JSON")
    return value if isinstance(value, str) else _object_as_text(value)


Array = Annotated[list[T], Field(fail_fast=True)]  # Use this for every array, never a bare `list[T]`.
TokenIdArray = Annotated[Array[int], must_be("an array of token ids")]
ObjectText = Annotated[str, PlainValidator(_object_as_text)]  # a free-form object, kept as JSON text
ObjectOrText = Annotated[str, PlainValidator(_object_or_text)]
Ignored = object  # a field that cannot change the answer, so any value is accepted


@cache
def _json_keys(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def _all_faults(error: ValidationError) -> InvalidRequest:
    faults = [_fault(fault) for fault in error.errors(include_url=False, include_input=False)[:MAX_FAULTS]]
    return InvalidRequest("; ".join(map(str, faults)), faults[0].field)


def _fault(fault: ErrorDetails) -> InvalidRequest:
    # An unknown field's name is the client's own text, so it is shortened and made printable.
    steps = (f"[{step}]" if isinstance(step, int) else f".{quoted(step)[1:-1]}" for step in fault["loc"])
    path = "".join(steps).removeprefix(".")
    complaint = _COMPLAINTS.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
    if not fault["loc"]:
        return InvalidRequest(f"the body {complaint}")
    return InvalidRequest(f"{path} {complaint}", path)
