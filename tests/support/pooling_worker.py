"""A real engine over real pooling runners, with no processes or sockets. Its ranks are threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np

from cluster.config.settings import Settings
from cluster.model.memory import limits_of
from cluster.model.pooling import detect_task
from protos.worker_pb2 import Commands, Submit
from tests.support.runner_driver import CPU, on_ranks, options
from workers.engine.loop import Engine, Inbox
from workers.engine.reports import RouterSession
from workers.engine.sizes import scheduler_limits
from workers.models.loader import spec_for
from workers.runner.pooling_runner import PoolingRunner
from workers.scheduling.scheduler import Scheduler


class PoolingWorker:
    def __init__(self, folder, *, device=CPU, overlaps=False, **given):
        settings = Settings(model=str(folder), **{"task": detect_task(folder), "dtype": "float32"} | given)
        spec = spec_for(settings, on_gpu=False)
        limits = limits_of(settings, "prefill", spec, gpu=False)
        shared = {name: getattr(settings, name) for name in ("task", "dtype", "quantization", "model_impl")}
        own = options(folder, device=device, kv_tokens=None, graphs=False, **shared | asdict(limits))
        if settings.tp > 1:
            self.ranks = on_ranks(settings.tp, lambda group: PoolingRunner(own, group))
        else:
            self.ranks = [PoolingRunner(own)]
        cache, pages = self.ranks[0].cache.spec, self.ranks[0].page_count
        self.scheduler = Scheduler(
            scheduler_limits(settings, "prefill", limits, cache, on_gpu=False, page_count=pages)
        )
        self.overlaps, self.now, self.batches, self.vectors, self.failures = overlaps, 0.0, [], {}, {}
        self._engine = Engine(self.scheduler, self, Inbox(), spec.vocab_size, None, lambda: self.now)
        self._session = RouterSession()

    def execute(self, stores, sends, batch, draws):
        if batch is None:
            return None
        self.batches.append(batch)
        with ThreadPoolExecutor(len(self.ranks)) as threads:
            followers = [threads.submit(rank.launch, batch, ()) for rank in self.ranks[1:]]
            step = self.ranks[0].launch(batch, draws)
        for follower in followers:
            follower.result()
        return step

    def command(self, **commands):
        self._engine.receive(self._session, Commands(**commands))

    def submit(self, number, ids, **fields):
        self.command(submits=[Submit(attempt_id=number, token_ids=ids, max_tokens=1, **fields)])

    def step(self):
        worked = self._engine.step()
        while not self._session.reports.empty():
            report = self._session.reports.get()
            assert not report.token_ids and self.vectors.keys().isdisjoint(report.vectors)
            self.vectors |= {
                number: np.frombuffer(data, "<f4").copy() for number, data in report.vectors.items()
            }
            self.failures |= {failure.attempt_id: failure.reason for failure in report.failures}
        return worked

    def run(self):
        while self.step():
            pass
        assert not self.scheduler.sequences and not self.scheduler.pool.held

    def vectors_of(self, inputs, second_text_starts=None):
        first = len(self.vectors)
        for index, ids in enumerate(inputs):
            self.submit(
                first + index, ids, second_text_start=second_text_starts and second_text_starts[index]
            )
        self.run()
        return np.stack([self.vectors[first + index] for index in range(len(inputs))])
