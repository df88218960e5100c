"""One measured run, in which no request may fail."""

import asyncio
import urllib.request
from collections import defaultdict
from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families

from loadgen.clients import connect
from loadgen.errors import LoadError
from loadgen.load.driver import Run, run_workload
from loadgen.load.experiment import WARMUP_EDITION
from loadgen.workload.plan import Workload, chat_workload
from loadgen.workload.tokens import TokenCounter

WARMUP_PROMPT_TOKENS, WARMUP_OUTPUT_TOKENS = "uniform:8,160", "uniform:2,8"


def measure(url: str, workload: Workload, streams: int | None, *, watch: bool = False) -> Run:
    run = asyncio.run(_run(url, workload, streams, watch))
    if failed := next((record for record in run.records if record.error), None):
        raise LoadError(f"a request failed, so the run is no measurement: {failed.error}: {failed.detail}")
    return run


def measure_with_metrics(url: str, workload: Workload, streams: int | None) -> tuple[Run, dict[str, float]]:
    """Returns the run, and how much each of Baton's metrics grew during it, summed over labels."""
    before = metric_totals(url)
    run = measure(url, workload, streams)
    return run, {name: value - before[name] for name, value in metric_totals(url).items()}


def warm_up(url: str, counter: TokenCounter, streams: int = 8) -> None:
    """Opens the KV transfer channels and runs steps of several sizes, on prompts that no run measures."""
    workload = chat_workload(
        counter, requests=streams, prompt_tokens=WARMUP_PROMPT_TOKENS, output_tokens=WARMUP_OUTPUT_TOKENS
    )
    measure(url, replace(workload, edition=WARMUP_EDITION), streams)


async def _run(url: str, workload: Workload, streams: int | None, watch: bool) -> Run:
    def stop_if_failed(run: Run) -> None:
        if run.failed:
            stop.set()

    stop = asyncio.Event()
    async with connect(url) as client:
        return await run_workload(
            client, workload, concurrency=streams, watch=watch, stop=stop, progress=stop_if_failed
        )


def metric_totals(url: str) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/metrics") as response:
        for family in text_string_to_metric_families(response.read().decode()):
            for sample in family.samples:
                totals[sample.name] += sample.value
    return totals
