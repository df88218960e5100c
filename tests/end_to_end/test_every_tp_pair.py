"""A prefill and a decode worker of each TP, as real processes, and the real dispatcher on each pair in turn.

Ray is left out so that the nine pairs can share their workers.
"""

import asyncio
import itertools
from dataclasses import replace

from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.control.server import ControlPlane
from cluster.requests import TokenRequest
from protos.control_pb2 import Membership
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.session import GrpcSession
from router.metrics.requests import RequestMetrics
from tests.end_to_end.conftest import tiny_cases
from workers.process.ranks import Placement
from workers.process.supervisor import Supervisor

TPS = (1, 2, 4)
HEAD_TOKEN_BYTES = 2 * 2 * 16 * 4


async def test_every_pair_gives_the_reference_tokens(tiny_model):
    settings = Settings(
        model=str(tiny_model),
        dtype="float32",
        max_step_tokens=64,
        kv_tokens=4096,
        disaggregate="always",
        prefix_cache=False,
    )
    plane = ControlPlane()
    await plane.start("127.0.0.1")
    control = ControlClient(lambda: asyncio.sleep(0, plane.address))
    workers = {
        (role, tp): Supervisor(
            role,
            replace(settings, tp=tp),
            Placement("127.0.0.1", ["cpu"] * tp, sharers=2 * sum(TPS)),
            control,
        )
        for role in ("prefill", "decode")
        for tp in TPS
    }
    try:
        cases = await asyncio.to_thread(tiny_cases, tiny_model, count=6, longest=150)
        await asyncio.gather(*(worker.ready() for worker in workers.values()))
        for prefill_tp, decode_tp in itertools.product(TPS, TPS):
            dispatcher = Dispatcher(GrpcSession, RequestMetrics(), settings)
            pair = workers["prefill", prefill_tp], workers["decode", decode_tp]
            dispatcher.update(Membership(members=[worker.member for worker in pair]))
            requests = [dispatcher.open(TokenRequest(ids, len(expected))) for ids, expected in cases]
            for request, (_, expected) in zip(requests, cases, strict=True):
                assert [token async for tokens in request for token in tokens] == expected, (
                    prefill_tp,
                    decode_tp,
                )
                assert request.attempts == 1
            dispatcher.close()

        loads = (await control.status()).loads
        handed_over = len(TPS) * sum(len(ids) for ids, expected in cases if len(expected) > 1)
        for tp, stored_heads in zip(
            TPS, (2, 2, 4), strict=True
        ):  # Four ranks hold each of the 2 heads twice.
            counters = loads[workers["decode", tp].member.id].counters
            assert counters["kv_transfer_bytes"] == handed_over * stored_heads * HEAD_TOKEN_BYTES
            assert counters["prefill_tokens"] == 0
        assert not any(load.kv_pages_held for load in loads.values())
    finally:
        await asyncio.gather(*(worker.stop(grace_s=0) for worker in workers.values()))
        await plane.stop()
