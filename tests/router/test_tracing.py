"""Spans, the request log and the count of invalid requests, from the APIs to a real OTLP receiver."""

import asyncio
import logging
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
import grpc
import pytest

from cluster import rpc
from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.control.server import ControlPlane
from cluster.requests import TokenRequest
from loadgen.bench.scale.fake_workers import HOST, FakeWorker, Fleet
from protos.inference_pb2 import GenerateRequest, SamplingParams
from protos.inference_pb2_grpc import InferenceStub
from router.api.listeners import Listeners
from router.dispatch.cluster_backend import ClusterBackend
from router.inputs.caller import Caller, begin_call
from router.metrics.tracing import OtlpTracer
from tests.router.api.harness import Server
from tests.router.dispatch.simulation import Simulation
from tests.support.otlp import attributes, receiving
from tests.support.tokenizers import make_service

TRACE, PARENT = bytes(range(1, 17)), bytes(range(1, 9))
TRACEPARENT = f"00-{TRACE.hex()}-{PARENT.hex()}-01"
STAGES = ["queue", "prefill", "transfer", "decode"]
KEY = {"authorization": "Bearer s3cret"}


@pytest.fixture
def receiver(caplog):
    caplog.set_level(logging.INFO, "baton.requests")
    with receiving() as running:
        yield running


@asynccontextmanager
async def traced_router(endpoint):
    """A real router and control plane, with workers that have no model. Leaving sends the last spans."""
    rpc.cluster_token()
    plane = ControlPlane()
    await plane.start(HOST)
    control, workers = ControlClient(lambda: asyncio.sleep(0, plane.address)), {}
    for role in ("prefill", "decode"):
        workers[f"{role}-0"] = FakeWorker(role, 0, Fleet(2, 4, 0, 64), [100, 101], workers)
    serving = [asyncio.create_task(worker.serve(control)) for worker in workers.values()]
    settings = Settings(disaggregate="always", otlp_traces_endpoint=endpoint, api_keys=("chat=s3cret",))
    backend = ClusterBackend(control, settings)
    listeners = await Listeners.start(make_service(backend, named_keys=settings.named_keys), HOST, 0, 0)
    try:
        while not backend.ready():
            await asyncio.sleep(0.01)
        async with (
            aiohttp.ClientSession(f"http://{HOST}:{listeners.http_port}", headers=KEY) as http,
            grpc.aio.insecure_channel(f"{HOST}:{listeners.grpc_port}") as channel,
        ):
            yield Server(backend, listeners, http, channel)
    finally:
        await listeners.stop(0)
        await backend.deregister()
        for task in serving:
            task.cancel()
        await plane.stop()


@pytest.mark.parametrize("transport", ["grpc", "http"])
async def test_both_apis_put_every_stage_under_the_callers_trace(receiver, caplog, transport):
    async with traced_router(receiver.urls[transport]) as server:
        body = {"prompt": "private words", "max_tokens": 4}
        for request_id, traceparent in (
            ('my "id" key=x', TRACEPARENT),
            ("unsampled", TRACEPARENT[:-1] + "0"),
            ("junk", "00-junk"),
        ):
            headers = {"x-request-id": request_id, "traceparent": traceparent}
            async with server.http.post("/v1/completions", json=body, headers=headers) as response:
                assert (response.status, response.headers["x-request-id"]) == (200, request_id)
        request = GenerateRequest(prompt=body["prompt"], sampling=SamplingParams(max_tokens=4))
        metadata = [*KEY.items(), ("x-request-id", "over-grpc"), ("traceparent", TRACEPARENT)]
        await InferenceStub(server.channel).Complete(request, metadata=metadata)

        for invalid in ({"temperature": -1}, {"made up\n": 1}, {"model": "other"}):
            async with server.http.post("/v1/completions", json=body | invalid) as response:
                assert response.status in (400, 404)
        request.sampling.temperature = -1
        with suppress(grpc.RpcError):
            await InferenceStub(server.channel).Complete(request, metadata=list(KEY.items()))
        metrics = (await server.backend.metrics()).decode().splitlines()
        assert "s3cret" not in str(status := await server.backend.status())
        assert status.settings["disaggregate"] == "always"

    roots = receiver.children(PARENT)
    assert [attributes(root)["baton.request_id"] for root in roots] == ['my "id" key=x', "over-grpc"]
    for root in roots:
        stages = receiver.children(root.span_id)
        assert [(span.name, span.trace_id) for span in stages] == [(name, TRACE) for name in STAGES]
        workers = [attributes(span).get("baton.worker") for span in stages]
        assert workers == [None, "prefill-0", "decode-0", "decode-0"]
        times = [at for span in stages for at in (span.start_time_unix_nano, span.end_time_unix_nano)]
        times = [root.start_time_unix_nano, *times, root.end_time_unix_nano]
        assert times == sorted(times)
        assert attributes(root).items() >= {"baton.key": "chat", "gen_ai.usage.output_tokens": 4}.items()
    new_traces = [attributes(span) for span in receiver.children(b"")]
    assert [each["baton.outcome"] for each in new_traces] == ["finished"] + ["invalid"] * 4
    assert receiver.services == {"baton"}

    assert (
        r'prefill_worker=prefill-0 decode_worker=decode-0 key=chat x_request_id="my \"id\" key=x"'
        in caplog.text
    )
    assert not any(secret in f"{caplog.text}{receiver.spans}" for secret in ("s3cret", "private", "made up"))
    assert {
        'baton_requests_total{outcome="invalid"} 4.0',
        'baton_key_requests_total{key="chat",outcome="finished"} 4.0',
        'baton_invalid_requests_total{field="temperature"} 2.0',
        'baton_invalid_requests_total{field="other"} 1.0',
        'baton_invalid_requests_total{field="model"} 1.0',
    } <= set(metrics)


def test_a_retry_is_a_span_that_names_its_cause_and_its_workers(receiver, caplog):
    simulation = Simulation(["prefill", "decode"])
    simulation.metrics.tracer = tracer = OtlpTracer(receiver.urls["grpc"])
    request = simulation.dispatcher.open(TokenRequest([1] * 9, 30), caller=Caller("id", TRACEPARENT))
    while len(request.tokens) < 3:
        simulation.move()
    simulation.add_worker("decode")
    simulation.kill("decode-2")
    simulation.settle([request])
    tracer.close()

    (root,) = receiver.children(PARENT)
    *first, retry = receiver.children(root.span_id)
    assert [span.name for span in (*first, retry)] == [*STAGES, "retry"]
    assert [span.status.message for span in first] == ["", "", "", "decode-2 was lost"]
    assert attributes(retry) == {
        "baton.attempt": 2,
        "baton.retry.cause": "decode-2 was lost",
        "baton.prefill_worker": "prefill-1",
        "baton.decode_worker": "decode-3",
    }
    assert [span.name for span in receiver.children(retry.span_id)] == STAGES
    assert "prefill_worker=prefill-1,prefill-1 decode_worker=decode-2,decode-3" in caplog.text


async def test_a_tracestate_is_passed_on_unless_it_is_malformed_or_too_long(receiver, caplog):
    tracer = OtlpTracer(receiver.urls["grpc"])
    for tracestate in ("mine=1", "outcome=finished, private words", f"a={'1' * 255},b={'2' * 255}"):
        tracer.record_invalid(begin_call(None, TRACEPARENT, tracestate), "body")
    tracer.close()
    assert [bool(span.trace_state) for span in receiver.children(PARENT)] == [True, False, False]
    assert "private" not in caplog.text


def test_a_router_without_the_flag_does_not_even_import_opentelemetry():
    code = (
        "import sys, router.api.listeners, router.dispatch.cluster_backend as backend;"
        "assert backend.RequestMetrics.from_settings(backend.Settings()).tracer is None;"
        "assert 'opentelemetry' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
