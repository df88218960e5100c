"""Putting a rank's cache tiers together."""

import mmap
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from cluster.config.settings import Settings
from cluster.control.counters import Counters
from cluster.errors import SetupError
from cluster.model import host_memory
from cluster.model.checkpoint import weights_identity
from cluster.model.memory import check_host_tier
from protos.control_pb2 import Profile
from protos.rank_pb2 import Operation
from workers.kv_cache.page_pool import PagePool
from workers.kv_cache.staging import StagingBuffer
from workers.kv_cache.tiers.cache_tiers import CacheTiers
from workers.kv_cache.tiers.copier import PageCopier
from workers.kv_cache.tiers.disk import DiskPages
from workers.kv_cache.tiers.files import PageFiles
from workers.kv_cache.tiers.host import Ended, HostPages
from workers.kv_cache.tiers.interface import Post
from workers.kv_cache.tiers.layout import tier_layout
from workers.kv_transfer.order import Answers, LaunchOrder
from workers.runner.model_runner import ModelRunner


class RankTiers:
    """`sockets` join rank 0 to the others. It makes the host memory, and sends them its descriptor.

    `weights` is what `disk_weights` gave before the model was loaded.
    """

    def __init__(
        self,
        settings: Settings,
        runner: ModelRunner,
        staging: StagingBuffer,
        sockets: Sequence[Connection],
        weights: list[str],
    ) -> None:
        self._settings, self._tp, spec = settings, runner.shard.size, runner.cache.spec
        page_size, leads = runner.options.page_size, not runner.shard.rank
        pages = [
            runner.page_count,
            *runner.options.limits.pool_plan(spec, page_size).sparse_pages(runner.page_count),
        ]
        self._layout = layout = tier_layout(spec, page_size, pages, staging.tokens, settings.host_tier_bytes)
        file = _share_memory(layout.host_bytes, sockets) if leads else recv_handle(sockets[0])
        # All of it is backed at once, so that a lack of memory shows at the start.
        self._memory = mmap.mmap(file, layout.host_bytes, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        os.close(file)
        self.copier = PageCopier(runner.cache, staging, layout, self._memory, page_size)
        self._files = None
        if settings.kv_disk and leads:
            if weights != disk_weights(settings):
                raise SetupError("the model's files changed while they were being loaded; start it again")
            self._files = PageFiles(Path(settings.kv_disk), _scope(runner, weights), settings.disk_tier_bytes)

    def lead(self, order: LaunchOrder, post: Post, pool: PagePool, counters: Counters) -> CacheTiers:
        def launch(operation: Operation, ended: Ended | None) -> None:
            failures: list[str] = []
            answers = ended and Answers(self._tp, lambda: post(partial(ended, not failures)), failures.append)
            with order.lock:
                order.between_steps(operation, answers)

        disk = DiskPages(self._files, self._layout, memoryview(self._memory), post) if self._files else None
        return CacheTiers(pool, counters, HostPages(self._layout, launch), disk, post)

    def profile(self) -> Profile:
        return Profile(
            host_pages=int(self._settings.host_tier_bytes / self._layout.bytes_per_page),
            disk_pages=int(self._settings.disk_tier_bytes / self._layout.bytes_per_page),
            disk_id=self._files.identity() if self._files else "",
        )


def _share_memory(size: int, followers: Sequence[Connection]) -> int:
    """Linux's anonymous files need no room in /dev/shm, which containers keep small."""
    check_host_tier(size, 1, host_memory.available_host_bytes())
    if hasattr(os, "memfd_create"):
        file = os.memfd_create("baton-kv")
    else:
        with tempfile.TemporaryFile() as unnamed:
            file = os.dup(unnamed.fileno())
    os.ftruncate(file, size)
    for follower in followers:
        send_handle(follower, file, 0)
    return file


def disk_weights(settings: Settings) -> list[str]:
    folders = filter(None, (settings.model, settings.draft)) if settings.kv_disk else ()
    return [weights_identity(Path(folder)) for folder in folders]


def _scope(runner: ModelRunner, weights: list[str]) -> str:
    """All that decides a page's KV, beside its tokens and `cache_salt`."""
    specs = filter(None, (runner.spec, runner.spec.draft))
    models = [(spec.digest, spec.quantization_name, spec.model_impl) for spec in specs]
    return repr((weights, models, str(runner.dtype), runner.cache.spec.describe(), runner.options.page_size))
