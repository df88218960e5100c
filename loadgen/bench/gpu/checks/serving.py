"""Starts a real prefill worker and a real decode worker, and plays the router between them."""

import asyncio
import queue
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from cluster import rpc
from cluster.config.settings import Settings
from cluster.model.memory import kv_bytes_per_token
from loadgen.bench.gpu.checks.placement import devices_for, nccl_environment
from loadgen.bench.gpu.reference import reference_logits, save_checkpoint
from loadgen.bench.gpu.shapes import CHECKED_ON_CPU, CHECKED_ON_GPU
from loadgen.bench.gpu.suite import Finding
from protos.rank_pb2 import RankLaunch
from protos.worker_pb2 import Commands, Destination, InspectRequest, Load, Report, SamplingSpec, Submit
from protos.worker_pb2_grpc import WorkerStub
from workers.process.ranks import Placement, RankProcesses

PROMPT_LENGTHS = [2, 15, 16, 17, 100, 300]
NEW_TOKENS = 12
STEP_TOKENS = 128  # The longest prompt travels in several pieces.
NEAR_TIE = 1e-3  # between two logits, which rounding may then order either way


class _Ranks(RankProcesses):
    """`everyone` lists the devices of all ranks that may meet over NCCL."""

    def __init__(self, role: str, settings: Settings, placement: Placement, everyone: list[str]) -> None:
        self._everyone = everyone
        super().__init__(role, settings, placement)

    def _spawn(self, launch: RankLaunch, environment: dict[str, str]) -> None:
        super()._spawn(launch, environment | nccl_environment(self._everyone))


class _Session:
    def __init__(self, ranks: RankProcesses) -> None:
        started = asyncio.run(ranks.started())
        self.kernels = started[0].profile.kernels
        self.destination = Destination(worker_id=ranks.worker_id, rank_addresses=[r.address for r in started])
        self._channel = rpc.channel(started[0].address)
        self._stub = WorkerStub(self._channel)
        self._commands: queue.SimpleQueue[Commands | None] = queue.SimpleQueue()
        self._reports: Iterator[Report] = self._stub.Session(iter(self._commands.get, None))

    def submit(self, submits: list[Submit]) -> None:
        self._commands.put(Commands(submits=submits))

    def report(self) -> Report:
        report = next(self._reports)
        if report.failures:
            raise RuntimeError(f"{self.destination.worker_id}: {report.failures[0].reason}")
        return report

    def load(self) -> Load:
        return self._stub.Inspect(InspectRequest())

    def close(self) -> None:
        self._commands.put(None)
        self._channel.close()


def check_hand_off(device: torch.device, ranks_a_worker: str) -> Iterator[Finding]:
    """At TP 1, workers that share a GPU are left as `baton serve` has them, staging through the host."""
    tp, shape = int(ranks_a_worker), CHECKED_ON_GPU if device.type == "cuda" else CHECKED_ON_CPU
    devices = devices_for(2 * tp, device)
    prompts = [torch.randint(shape.vocab, (length,)).tolist() for length in PROMPT_LENGTHS]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        model = save_checkpoint(shape, Path(folder))
        settings = Settings(
            model=folder,
            tp=tp,
            dtype="float32",
            max_model_len=512,
            max_batch_size=8,
            max_step_tokens=STEP_TOKENS,
            kv_tokens=2048,
        )
        workers = []
        for role, own in (("prefill", devices[:tp]), ("decode", devices[tp:])):
            placement = Placement("127.0.0.1", own, max(Counter(devices).values()))
            workers.append(_Ranks(role, settings, placement, devices if tp > 1 else []))
            running.callback(workers[-1].kill)
        prefill, decode = (running.enter_context(closing(_Session(worker))) for worker in workers)
        yield Finding("workers", {"devices": " ".join(devices), "kernels": decode.kernels})
        answers = _generate(prefill, decode, prompts)
        counters = decode.load().counters

    gap = 0.0
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = reference_logits(model, prompt + answer[:-1])[-NEW_TOKENS:]
        gap = max(gap, (logits.amax(1) - logits[range(NEW_TOKENS), answer]).max().item())
    values = {"tokens": len(prompts) * NEW_TOKENS, "gap_to_best_logit": gap}
    yield Finding("greedy tokens against transformers", {**values}, gap <= NEAR_TIE)

    received, recomputed = int(counters["kv_transfer_bytes"]), int(counters["prefill_tokens"])
    whole = received == sum(PROMPT_LENGTHS) * kv_bytes_per_token(shape.spec, shape.kv_heads, 4)
    yield Finding(
        "KV", {"bytes_received": received, "tokens_recomputed": recomputed}, whole and not recomputed
    )


def _generate(prefill: _Session, decode: _Session, prompts: Sequence[list[int]]) -> list[list[int]]:
    def submits(hand_off: Submit) -> list[Submit]:
        each = [
            Submit(
                attempt_id=attempt_id, token_ids=prompt, max_tokens=NEW_TOKENS, sampling=SamplingSpec(top_p=1)
            )
            for attempt_id, prompt in enumerate(prompts, 1)
        ]
        for submit in each:
            submit.MergeFrom(hand_off)
        return each

    decode.submit(submits(Submit(awaits_kv=True)))
    reserved = 0
    while reserved < len(prompts):
        reserved += len(decode.report().admitted)
    prefill.submit(submits(Submit(destination=decode.destination)))
    answers: list[list[int]] = [[] for _ in prompts]
    while any(len(answer) < NEW_TOKENS for answer in answers):
        report = decode.report()
        for attempt_id, token in zip(report.attempt_ids, report.token_ids, strict=True):
            answers[attempt_id - 1].append(token)
    return answers
