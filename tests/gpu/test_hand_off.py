"""A real prefill worker and a real decode worker, with the test in the router's place."""

import asyncio
import queue
from collections import Counter
from contextlib import ExitStack, closing

import pytest
import torch

from cluster import rpc
from cluster.config.settings import Settings
from protos.worker_pb2 import Commands, Destination, InspectRequest, SamplingSpec, Submit
from protos.worker_pb2_grpc import WorkerStub
from tests.gpu.checkpoint import SHAPE, reference_logits, save_checkpoint
from tests.gpu.devices import devices_for, nccl_environment
from workers.models.loader import size_worker
from workers.process.ranks import Placement, RankProcesses

pytestmark = pytest.mark.gpu

PROMPT_LENGTHS = [2, 15, 16, 17, 100, 300]
NEW_TOKENS = 12
STEP_TOKENS = 128  # With chunked prefill, the longest prompt's KV travels in several chunks.
NEAR_TIE = 1e-3  # Rounding may put two logits that are this close in either order.


class RanksSharingGpus(RankProcesses):
    """`nccl_devices` lists the devices of all the ranks that may meet over NCCL."""

    def __init__(self, role, settings, placement, nccl_devices):
        self._nccl_devices = nccl_devices
        super().__init__(role, settings, placement)

    def _spawn(self, launch, environment):
        super()._spawn(launch, environment | nccl_environment(self._nccl_devices))


class WorkerSession:
    def __init__(self, ranks):
        started = asyncio.run(ranks.started())
        self.kernels = started[0].profile.kernels
        self.destination = Destination(worker_id=ranks.worker_id, rank_addresses=[r.address for r in started])
        self._channel = rpc.channel(started[0].address)
        self._stub = WorkerStub(self._channel)
        self._commands = queue.SimpleQueue()
        self._reports = self._stub.Session(iter(self._commands.get, None))

    def submit(self, prompts, **hand_off):
        common = {"max_tokens": NEW_TOKENS, "sampling": SamplingSpec(top_p=1), **hand_off}
        submits = [Submit(attempt_id=n, token_ids=prompt, **common) for n, prompt in enumerate(prompts, 1)]
        self._commands.put(Commands(submits=submits))

    def report(self):
        report = next(self._reports)
        assert not report.failures, f"{self.destination.worker_id}: {report.failures[0].reason}"
        return report

    def counters(self):
        return self._stub.Inspect(InspectRequest()).counters

    def close(self):
        self._commands.put(None)
        self._channel.close()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, save_checkpoint(folder)


@pytest.fixture(scope="module", params=[1, 2], ids=["tp1", "tp2"])
def tp(request):
    return request.param


@pytest.fixture(scope="module")
def workers(checkpoint, tp):
    """At TP 1, workers that share a GPU stage their KV through the host, as they do under `baton serve`."""
    devices = devices_for(2 * tp)
    settings = Settings(
        model=str(checkpoint[0]),
        tp=tp,
        dtype="float32",
        max_model_len=512,
        max_batch_size=8,
        max_step_tokens=STEP_TOKENS,
        kv_tokens=2048,
    )
    with ExitStack() as running:
        started = []
        for role, own in (("prefill", devices[:tp]), ("decode", devices[tp:])):
            placement = Placement("127.0.0.1", own, max(Counter(devices).values()))
            started.append(RanksSharingGpus(role, settings, placement, devices if tp > 1 else []))
            running.callback(started[-1].kill)
        yield [running.enter_context(closing(WorkerSession(ranks))) for ranks in started]


@pytest.fixture(scope="module")
def prompts():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(SHAPE.vocab, (length,), generator=generator).tolist() for length in PROMPT_LENGTHS]


@pytest.fixture(scope="module")
def answers(workers, prompts):
    prefill, decode = workers
    decode.submit(prompts, awaits_kv=True)
    reserved = 0
    while reserved < len(prompts):
        reserved += len(decode.report().admitted)
    prefill.submit(prompts, destination=decode.destination)
    answers = [[] for _ in prompts]
    for worker, length in ((prefill, 1), (decode, NEW_TOKENS)):  # The prefill worker samples the first token.
        while any(len(answer) < length for answer in answers):
            report = worker.report()
            for attempt_id, token in zip(report.attempt_ids, report.token_ids, strict=True):
                answers[attempt_id - 1].append(token)
    return answers


def test_every_rank_starts(workers, tp, record_property):
    record_property("workers", {"devices": " ".join(devices_for(2 * tp)), "kernels": workers[1].kernels})
    assert [len(worker.destination.rank_addresses) for worker in workers] == [tp, tp]


def test_greedy_tokens_match_transformers(checkpoint, prompts, answers, record_property):
    shortfall = 0.0
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = reference_logits(checkpoint[1], prompt + answer[:-1])[-NEW_TOKENS:]
        shortfall = max(shortfall, (logits.amax(1) - logits[range(NEW_TOKENS), answer]).max().item())
    values = {"tokens": len(prompts) * NEW_TOKENS, "gap_to_best_logit": shortfall}
    record_property("greedy tokens against transformers", values)
    assert shortfall <= NEAR_TIE


@pytest.mark.usefixtures("answers")
def test_the_decode_worker_receives_all_the_kv_and_recomputes_none(workers, record_property):
    counters = workers[1].counters()
    received, recomputed = int(counters["kv_transfer_bytes"]), int(counters["prefill_tokens"])
    record_property("KV", {"bytes_received": received, "tokens_recomputed": recomputed})
    assert received == sum(PROMPT_LENGTHS) * size_worker(SHAPE.spec, 1, "float32")[0].cache.bytes_per_token
    assert recomputed == 0
