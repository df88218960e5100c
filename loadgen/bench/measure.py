"""One measured run against a cluster that has just started."""

import asyncio
import urllib.request
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from loadgen.clients import connect
from loadgen.driver import Run, run_workload
from loadgen.errors import LoadError
from loadgen.records import Record, Request
from loadgen.workload.plan import Workload


def measure(url: str, workload: Workload, streams: int | None) -> tuple[Run, dict[str, float]]:
    """The run, and how much each of the server's metrics grew during it, summed over labels."""
    asyncio.run(_warm_up(url))
    before = _metrics(url)
    run = asyncio.run(_run(url, workload, streams))
    if failed := next((record for record in run.records if record.error), None):
        raise LoadError(f"{run.failed} requests failed, so the run is no measurement: {failed.detail}")
    return run, {name: value - before[name] for name, value in _metrics(url).items()}


async def _warm_up(url: str) -> None:
    """The first hand-off opens the KV link."""
    async with connect(url) as client:
        await client.send(Request("Warm up.", max_tokens=4), Record(scheduled=0))


async def _run(url: str, workload: Workload, streams: int | None) -> Run:
    async with connect(url) as client:
        return await run_workload(client, workload, concurrency=streams, watch=False)


def _metrics(url: str) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/metrics") as response:
        for family in text_string_to_metric_families(response.read().decode()):
            for sample in family.samples:
                totals[sample.name] += sample.value
    return totals
