"""The real tiers and real files under the fake model, with copies and I/O that end whenever a test says."""

import random
from collections import OrderedDict
from concurrent.futures import Future
from functools import partial
from itertools import accumulate

import numpy as np

from cluster.prefixes import extend_keys
from tests.support.fake_model import answer
from tests.workers.scheduling.test_sparse_pools import PAGE, SparseWorker
from workers.kv_cache.tiers.cache_tiers import CacheTiers
from workers.kv_cache.tiers.disk import DiskPages
from workers.kv_cache.tiers.files import PageFiles
from workers.kv_cache.tiers.host import HostPages
from workers.kv_cache.tiers.layout import PoolLayout, TierLayout

ITEM = np.dtype(np.int64).itemsize


class Jobs:
    """Stands in for a pool of threads."""

    def __init__(self, at_once=False):
        self.waiting, self._at_once, self.stuck = [], at_once, False

    def submit(self, job, *arguments):
        if self._at_once:
            job(*arguments)
        else:
            self.waiting.append(partial(job, *arguments))
        future = Future()
        future.set_result(None)
        return future

    def run(self, chance=None):
        """Runs all of them in order, or some of them in any."""
        for job in [] if self.stuck else list(self.waiting):
            if not chance or chance.random() < 0.5:
                self.waiting.remove(job)
                job()


class TieredWorker(SparseWorker):
    """`host_pages` is the host tier's size for each pool."""

    def __init__(
        self, retentions=(), host_pages=0, disk=None, disk_bytes=1 << 30, tier_staging=48, seed=None, **limits
    ):
        super().__init__(retentions, **limits)
        widths = [PAGE, *(1 if retention.recurrent else PAGE for retention in retentions)]
        self._devices = [
            pool.reshape(-1, width) for pool, width in zip([self._cache, *self._pools], widths, strict=True)
        ]
        transit = tier_staging // PAGE
        slots = max(host_pages, 2 * transit)
        starts = accumulate((slots * width * ITEM for width in widths), initial=0)
        pools = [
            PoolLayout((), width * ITEM, PAGE, start, slots, host_pages, transit)
            for width, start in zip(widths, starts, strict=False)
        ]
        self.layout = layout = TierLayout(tuple(pools), tier_staging, PAGE * ITEM)
        self._memory, self._staging, self._operations = bytearray(layout.host_bytes), {}, []
        self.copies, self.reads, self.writes = Jobs(), Jobs(), Jobs()
        self._chance = None if seed is None else random.Random(seed)
        post, self.disk = self.engine.inbox.put, None
        if disk:
            self.disk = DiskPages(
                PageFiles(disk, "fake", disk_bytes), layout, memoryview(self._memory), post, self.clock
            )
            self.disk._looking, self.disk._reading, self.disk._writing = (
                Jobs(at_once=True),
                self.reads,
                self.writes,
            )
            self.disk._touching = Jobs(at_once=True)
        self.host = HostPages(layout, lambda *launch: self._operations.append(launch))
        self.scheduler.tiers = CacheTiers(self.scheduler.pool, self.counters, self.host, self.disk, post)

    def command(self, **commands):
        for submit in commands.get("submits", ()):
            self.scheduler.tiers.look_up(submit.token_ids, submit.cache_salt)
        super().command(**commands)

    def execute(self, stores, sends, batch, draws):
        operations, self._operations = self._operations, []
        for operation, ended in operations:
            kind = operation.WhichOneof("kind")
            copy = getattr(operation, kind)
            device = self._devices[copy.pool]
            if kind == "save":
                self._staging[copy.offset] = device[list(copy.pages)]
            if kind == "restore":
                for page, kv in zip(copy.pages, self._staging.pop(copy.offset), strict=True):
                    if page >= 0:
                        device[page] = kv
            else:
                self.copies.submit(self._move, kind, copy, ended)
        return super().execute(stores, sends, batch, draws)

    def _move(self, kind, copy, ended):
        pool = self.layout.pools[copy.pool]
        host = np.frombuffer(self._memory, np.int64, pool.slots * pool.page_bytes // ITEM, pool.start)
        host = host.reshape(pool.slots, -1)
        if kind == "save":
            host[list(copy.slots)] = self._staging.pop(copy.offset)
        else:
            self._staging[copy.offset] = host[list(copy.slots)]
        self.engine.inbox.put(partial(ended, True))

    def step(self):
        worked = super().step()
        for jobs in (self.copies, self.reads, self.writes):
            jobs.run(self._chance)
        waiting = any(jobs.waiting and not jobs.stuck for jobs in (self.copies, self.reads, self.writes))
        return worked or waiting or not self.engine.inbox.empty()

    def ask(self, attempt_id, prompt, max_tokens, **fields):
        """Returns the tokens that came from the prefix cache."""
        self.submit(attempt_id, prompt, max_tokens, **fields)
        self.run()
        assert self.tokens[attempt_id] == answer(prompt, max_tokens)
        return self.cached.get(attempt_id, 0)

    def assert_clean(self):
        self.step()  # A page that got its key in the last turn is written in the next.
        self.run()
        super().assert_clean()
        assert self.host._space.free == self.layout.staging_tokens
        assert not any(any(slots.holders) for slots in self.host.slots)


def ideal_hits(prompts, pages, page_size=PAGE):
    """The tokens that an ideal LRU cache of that many pages would find."""
    cache, hits = OrderedDict(), 0
    for prompt in prompts:
        extend_keys(keys := [], prompt, b"", page_size)
        hits += next((n for n, key in enumerate(keys) if key not in cache), len(keys))
        for key in reversed(keys):
            cache[key] = cache.pop(key, None)
        while len(cache) > pages:
            cache.popitem(last=False)
    return hits * page_size
