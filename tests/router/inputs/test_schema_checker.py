import asyncio
import json

import psutil
import pytest

from cluster.errors import InvalidRequest
from router.inputs.request import GenerationRequest, JsonFormat
from router.inputs.schemas import checker
from tests.support.fake_backend import FakeBackend
from tests.support.tokenizers import make_service


@pytest.fixture(scope="module")
def service():
    return make_service(FakeBackend())


async def start(service, schema, strict=True):
    json_format = JsonFormat(schema if isinstance(schema, str) else json.dumps(schema), strict)
    with await service.start(GenerationRequest(prompts=["a"], json_format=json_format)):
        return service.backend.last_request.logits_processing.grammar


def nested(levels):
    return '{"items":' * (levels - 1) + "{}" + "}" * (levels - 1)


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ("{", "not valid JSON"),
        ("[]", "must be a JSON object"),
        (nested(65), "64 levels"),
        ({"description": "x" * 300_000}, "the limit is 262144"),
        ({"type": "strong"}, "Invalid type: strong"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "cannot be enforced"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_schema_is_refused_with_its_fault_before_any_work(service, schema, complaint):
    opened = len(service.backend.streams)
    with pytest.raises(InvalidRequest, match=complaint) as refusal:
        await start(service, schema)
    assert (refusal.value.field, len(service.backend.streams)) == ("response_format", opened)


async def test_the_deepest_schema_passes_and_one_that_is_not_strict_loses_what_cannot_be_enforced(service):
    assert await start(service, nested(64))
    assert await start(service, {"type": "array", "uniqueItems": True}, strict=False)


CHAIN = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(6000)} | {"6000": {}}


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#/$defs/0", "$defs": CHAIN}, {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}],
    ids=["overflows the stack", "takes too long"],
)
async def test_a_schema_that_ends_the_compiler_harms_no_other_request(service, schema):
    costly = asyncio.create_task(start(service, schema))
    await asyncio.sleep(0)
    with await service.start(GenerationRequest(prompts=["a"])):
        assert not costly.done()
    with pytest.raises(InvalidRequest, match="too complex"):
        await costly
    assert await start(service, {"const": len(str(schema))})


async def test_a_grammar_is_compiled_once_and_the_compiler_ends_with_its_checker():
    before, grammars = set(psutil.Process().children()), checker.GrammarChecker()
    await grammars.fault_of('start: "a"')
    [child] = set(psutil.Process().children()) - before
    child.suspend()
    try:
        await asyncio.wait_for(grammars.fault_of('start: "a"'), 20)
    finally:
        child.resume()
    del grammars
    child.wait(20)
