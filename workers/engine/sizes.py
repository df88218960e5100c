"""What a worker's settings and page count allow. It needs no torch, so the simulator uses it too."""

from cluster.config.settings import PAGE_SIZE, Settings, roles_in
from cluster.model.cache_spec import CacheSpec
from cluster.model.memory import Limits
from protos.control_pb2 import Compatibility, Profile
from workers.kv_cache.sparse_pool import SparseLimits
from workers.scheduling.limits import SchedulerLimits, TransferGroup
from workers.scheduling.padded import PaddedScheduler
from workers.scheduling.scheduler import Scheduler
from workers.speculation.drafted import DraftProposer
from workers.speculation.ngram import NgramProposer
from workers.speculation.proposer import Proposer


def scheduler_limits(
    settings: Settings,
    role: str,
    limits: Limits,
    cache: CacheSpec,
    *,
    on_gpu: bool,
    page_count: int,
) -> SchedulerLimits:
    """`cache` is that of any of the worker's ranks."""
    tp, pools = settings.tp_of(role), limits.pool_plan(cache)
    groups = tuple(
        TransferGroup(
            pool=cache.retentions.index(group.layer.retention) if group.layer.retention else None,
            staged_tokens=cache.staged_tokens(group),
            entry_bytes=max(group.layer.heads, tp) * group.head_bytes,  # Spare ranks hold copies of heads.
        )
        for group in cache.groups
    )

    def cache_pages(pool: int | None, pages: int) -> int:
        if limits.whole_inputs:
            return 0
        page_bytes = sum(
            group.entry_bytes * spec.entries_in_page(PAGE_SIZE)
            for group, spec in zip(groups, cache.groups, strict=True)
            if group.pool == pool
        )
        sharers = len({group.pool for group in groups})  # The pools share a CPU's limit equally.
        return settings.cache_pages(pages, max(page_bytes * sharers, 1), on_gpu)

    sizes = zip(
        cache.retentions, pools.sparse_pages(page_count), pools.sparse_capacities(page_count), strict=True
    )
    return SchedulerLimits(
        page_count=page_count,
        page_size=PAGE_SIZE,
        max_model_len=limits.max_model_len + (not settings.generates),  # A vector counts as a token.
        max_batch_size=limits.max_batch_size,
        max_step_tokens=settings.step_size(on_gpu)[1] if limits.whole_inputs else limits.max_step_tokens,
        whole_prompts=limits.whole_inputs,
        staging_tokens=cache.staging_tokens(limits.staging_tokens),
        local_prefill_tokens=settings.local_prefill_budget(on_gpu) if "decode" in roles_in(role) else 0,
        cache_pages=cache_pages(None, page_count),
        sparse=tuple(
            SparseLimits(retention, pages, capacity, cache_pages(pool, pages))
            for pool, (retention, pages, capacity) in enumerate(sizes)
        ),
        groups=groups,
    )


def build_proposer(settings: Settings, limits: SchedulerLimits) -> Proposer | None:
    """A recurrent state cannot take a rejected token back, so such a model goes without."""
    if settings.speculation == "off" or any(pool.retention.recurrent for pool in limits.sparse):
        return None
    return DraftProposer() if settings.draft else NgramProposer()


def build_scheduler(settings: Settings, limits: SchedulerLimits, proposer: Proposer | None) -> Scheduler:
    if settings.batching == "continuous":
        return Scheduler(limits, proposer)
    return PaddedScheduler(limits, settings.batching, settings.batch_wait)


def capacity_profile(limits: SchedulerLimits) -> Profile:
    """The part of a worker's profile that placement and autoscaling read."""
    page_size, pages = (limits.page_size, limits.page_count) if limits.groups else (0, 0)
    return Profile(
        compatibility=Compatibility(page_size=page_size, max_model_len=limits.max_model_len),
        kv_pages_total=pages,
        max_batch_size=limits.max_batch_size,
        max_step_tokens=limits.max_step_tokens,
        local_prefill_tokens=limits.local_prefill_tokens,
    )
