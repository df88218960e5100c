"""JSON Schemas that between them use most of what applications ask for."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "person": record(
        name=WORD, age={"type": "integer", "minimum": 18, "maximum": 120}, retired={"type": "boolean"}
    ),
    "verdict": record(
        mood={"enum": ["glad", "déçu", "悲しい", None]}, votes=array(DIGIT, 1, 4), kind={"const": "verdict"}
    ),
    "booking": record(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        day={"type": "string", "format": "date"},
        seat={"anyOf": [DIGIT, {"type": "null"}, record(row=DIGIT)]},
    ),
    "tree": {
        "$ref": "#/$defs/node",
        "$defs": {"node": record(label=WORD, children=array({"$ref": "#/$defs/node"}, 0, 1))},
    },
    "review": record(summary={"type": "string"}, stars={"type": "number", "minimum": 0.5, "maximum": 5}),
}
