"""Real runners under real schedulers, with no processes or sockets. A worker's ranks are threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from cluster.config.settings import Settings
from cluster.model.sharding import kv_routes
from protos.rank_pb2 import ChunkReceived
from protos.worker_pb2 import Destination
from tests.support.runner_driver import on_ranks, options
from workers.engine.sizes import scheduler_limits
from workers.kv_cache.staging_space import header_of
from workers.runner.model_runner import ModelRunner
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence


class Worker:
    def __init__(self, folder, tp=1, proposer=None, overlaps=False, **overrides):
        settings = {"max_step_tokens": 24, "max_model_len": 256, "staging_tokens": 48} | overrides
        self.options = options(folder, **settings)
        self.ranks = on_ranks(tp, self._load) if tp > 1 else [self._load(None)]
        spec, pages = self.ranks[0].cache.spec, self.ranks[0].page_count
        limits = scheduler_limits(
            Settings(tp=tp), "colocated", self.options.limits, spec, on_gpu=False, page_count=pages
        )
        self.scheduler = Scheduler(limits, proposer)
        self._overlaps, self._in_flight = overlaps, []
        self.answers, self.logprobs, self.sent_bytes = {}, {}, 0

    def _load(self, group):
        runner = ModelRunner(self.options, group)
        for tensor in runner.cache.tensors:  # A read of an unwritten slot then spoils the answer.
            tensor.fill_(float("nan"))
        return runner

    def add(self, number, prompt, count, **fields):
        sequence = Sequence(number, list(prompt), count, top_logprobs=0, **fields)
        self.answers[number], self.logprobs[number] = [], []
        self.scheduler.add(sequence, 0)
        return sequence

    def step(self, peer=None):
        plan = self.scheduler.plan(0)
        for send in plan.sends:
            self._carry(send, peer)
        if plan.batch:
            with ThreadPoolExecutor(len(self.ranks)) as threads:
                followers = [threads.submit(rank.launch, plan.batch, ()) for rank in self.ranks[1:]]
                output = self.ranks[0].launch(plan.batch, plan.draws).result()
            for follower in followers:
                follower.result()
            self._in_flight.append((plan, output))
        while len(self._in_flight) > (self._overlaps and bool(plan.batch) and not plan.blocks_next):
            self._commit(*self._in_flight.pop(0))

    def _commit(self, plan, output):
        logprobs = {
            (sequence.attempt_id, position): each.logprob
            for row, sequence in enumerate(plan.sampled)
            for position, each in enumerate(output.logprobs[row], len(sequence.tokens))
        }
        for token in self.scheduler.commit(plan, output.token_ids):
            self.answers[token.attempt_id].append(token.id)
            self.logprobs[token.attempt_id].append(logprobs[token.attempt_id, token.position])

    def generate(self, prompts, count):
        for number, prompt in enumerate(prompts):
            self.add(number, prompt, count)
        for _ in range(10_000):
            self.step()
            if not self.scheduler.sequences:
                return [self.answers[number] for number in range(len(prompts))]
        raise AssertionError("the worker never finished")

    def _carry(self, send, peer):
        slots, _ = peer.scheduler.receive(ChunkReceived(chunk=header_of(send)))
        groups, group = self.ranks[0].cache.spec.groups, send.group
        assert len(slots) == len(send.slots)
        self.sent_bytes += len(slots) * groups[group].model_entry_bytes
        for route in kv_routes([each.layer.heads for each in groups], len(self.ranks), len(peer.ranks)):
            if heads := route.heads[group]:
                source, target = self.ranks[route.source].cache, peer.ranks[route.target].cache
                first, target_first = (c.spec.groups[group].layer.own_heads.start for c in (source, target))
                chunk = source.gather(np.array(send.slots, np.int32), group=group)
                chunk = chunk[heads.start - first : heads.stop - first]
                target.scatter(np.array(slots, np.int32), heads.start - target_first, chunk, group)
        self.scheduler.window.close(send.send_id, 0)


def disaggregated(prefill, decode, prompts, count):
    """Each prompt's tokens and their logprobs."""
    reserving = {number: decode.add(number, p, count, awaits_kv=True) for number, p in enumerate(prompts)}
    for _ in range(10_000):
        for number in [number for number, sequence in reserving.items() if sequence.admitted]:
            destination = Destination(worker_id="decode", held_tokens=reserving.pop(number).computed)
            prefill.add(number, prompts[number], count, destination=destination)
        prefill.step(decode)
        decode.step()
        if not decode.scheduler.sequences:
            numbers = range(len(prompts))
            return (
                [prefill.answers[n] + decode.answers[n] for n in numbers],
                [torch.tensor(prefill.logprobs[n] + decode.logprobs[n]) for n in numbers],
            )
    raise AssertionError("the workers never finished")
