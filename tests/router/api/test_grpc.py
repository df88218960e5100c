import asyncio
import re
import sys
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from protos import admin_pb2, inference_pb2
from protos.admin_pb2 import DrainRequest, ScaleRequest, StatusRequest
from protos.admin_pb2_grpc import AdminStub
from protos.inference_pb2 import GenerateRequest, StageTimings, Usage
from protos.inference_pb2_grpc import InferenceStub
from tests.router.api.harness import PATIENCE_S, serving
from tests.support.fake_backend import HANG, TIMINGS
from tests.support.tokenizers import EOS, tokens

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


async def code_of(call):
    with pytest.raises(grpc.RpcError) as failure:
        await call
    return failure.value.code().name


async def test_the_last_message_has_usage_timings_and_the_id(server):
    server.backend.play([EOS])
    response = await InferenceStub(server.channel).Complete(GenerateRequest(prompt="hello"))
    assert response.usage == Usage(prompt_tokens=2, completion_tokens=1, total_tokens=3)
    assert (response.timings, response.request_id) == (StageTimings(**TIMINGS), "r0")


async def test_no_input_and_fields_from_newer_stubs_are_refused(server):
    newer = GenerateRequest(prompt="hello")
    newer.sampling.MergeFromString(b"\xf8\x06\x01")  # field 111 = 1
    for request, complaint in [(GenerateRequest(), "is required"), (newer, "111 of SamplingParams")]:
        call = InferenceStub(server.channel).Complete(request)
        assert await code_of(call) == "INVALID_ARGUMENT"
        assert complaint in await call.details()


async def test_a_deadline_stops_the_work(server):
    await server.channel.channel_ready()
    server.backend.script = [HANG]
    call = InferenceStub(server.channel).Complete(GenerateRequest(prompt="hello"), timeout=0.5)
    assert await code_of(call) == "DEADLINE_EXCEEDED"
    await asyncio.wait_for(server.backend.streams[0].closed.wait(), PATIENCE_S)


async def test_a_cancel_among_writes_stops_the_work_quietly(caplog):
    async with serving(max_model_len=10**6) as server:
        server.backend.play([50] * 100_000, HANG)
        for _ in range(20):
            call = InferenceStub(server.channel).Generate(GenerateRequest(prompt="hello"))
            await call.read()
            call.cancel()
            await asyncio.wait_for(server.backend.streams[-1].closed.wait(), PATIENCE_S)
    assert not caplog.records


async def test_health_follows_the_backend_and_then_the_shutdown(server):
    health = HealthStub(server.channel)
    watch = health.Watch(HealthCheckRequest())
    for ready, status in [(True, SERVING), (False, NOT_SERVING), (True, SERVING)]:
        server.backend.is_ready = ready
        assert (await watch.read()).status == status
        for name in ("", "baton.v1.Inference"):
            assert (await health.Check(HealthCheckRequest(service=name))).status == status
    assert await code_of(health.Check(HealthCheckRequest(service="other"))) == "NOT_FOUND"
    await asyncio.wait_for(server.listeners.stop(grace_s=10 * PATIENCE_S), PATIENCE_S)
    assert (await watch.read()).status == NOT_SERVING


async def test_every_call_needs_the_key_but_health_and_reflection():
    async with serving(api_key="s3cret") as server:
        admin, key = AdminStub(server.channel), [("authorization", "Bearer s3cret")]
        drain = DrainRequest(worker_id="decode-a1b2")
        for module in (admin_pb2, inference_pb2):
            for method in (m for s in module.DESCRIPTOR.services_by_name.values() for m in s.methods):
                call = server.channel.unary_unary(f"/{method.containing_service.full_name}/{method.name}")
                assert await code_of(call(b"")) == "UNAUTHENTICATED", method.name
        await admin.Scale(ScaleRequest(role="decode", size="1:4"), metadata=key)
        assert server.backend.scaled == [("decode", "1:4")]
        assert await admin.Status(StatusRequest(), metadata=key) == server.backend.cluster
        await admin.Drain(drain, metadata=key)
        assert server.backend.drained == ["decode-a1b2"]
        assert await code_of(admin.Drain(DrainRequest(worker_id="other"), metadata=key)) == "NOT_FOUND"

        assert (await HealthStub(server.channel).Check(HealthCheckRequest())).status == SERVING
        questions = [
            ServerReflectionRequest(list_services=""),
            ServerReflectionRequest(file_containing_symbol="baton.v1.Inference"),
        ]
        answers = ServerReflectionStub(server.channel).ServerReflectionInfo(iter(questions))
        listing, file = [answer async for answer in answers]
        names = {service.name for service in listing.list_services_response.service}
        assert names >= {"baton.v1.Inference", "baton.v1.Admin", "grpc.health.v1.Health"}
        assert b"GenerateRequest" in file.file_descriptor_response.file_descriptor_proto[0]


async def test_the_manuals_example_runs():
    manual = (Path(__file__).parents[3] / "docs" / "api.md").read_text()
    [example] = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "grpc" in code]
    async with serving(max_model_len=1024) as server:
        server.backend.play([*tokens("byte_level", "hello", " world"), EOS])
        program = example.replace(":9000", f":{server.listeners.grpc_port}")
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", program, stdout=asyncio.subprocess.PIPE
        )
        output, _ = await child.communicate()
    assert (child.returncode, output) == (0, b"hello world\n3 tokens\n")


async def test_an_unknown_field_of_a_tool_call_is_refused(server):
    call = inference_pb2.ToolCall.FromString(b"\x78\x01")
    chat = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
    with pytest.raises(grpc.RpcError, match="field number 15 of ToolCall"):
        await server.stub.Tokenize(inference_pb2.TokenizeRequest(chat=chat))
