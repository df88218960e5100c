"""What a worker's settings and page count allow. It needs no torch, so the simulator uses it too."""

from cluster.config.settings import PAGE_SIZE, Settings
from cluster.model.memory import Limits
from protos.control_pb2 import Compatibility, Profile
from workers.scheduling.limits import SchedulerLimits
from workers.scheduling.padded import PaddedScheduler
from workers.scheduling.scheduler import Scheduler


def scheduler_limits(
    settings: Settings,
    role: str,
    limits: Limits,
    *,
    on_gpu: bool,
    page_count: int,
    token_bytes: int,
) -> SchedulerLimits:
    """`token_bytes` is one token's KV, summed over the worker's ranks."""
    return SchedulerLimits(
        page_count=page_count,
        page_size=PAGE_SIZE,
        max_model_len=limits.max_model_len,
        max_batch_size=limits.max_batch_size,
        max_step_tokens=limits.max_step_tokens,
        staging_tokens=limits.staging_tokens,
        local_prefill_tokens=settings.local_prefill_budget(on_gpu) if role == "decode" else 0,
        cache_pages=settings.cache_pages(page_count, PAGE_SIZE * token_bytes, on_gpu),
    )


def build_scheduler(settings: Settings, limits: SchedulerLimits) -> Scheduler:
    if settings.batching == "continuous":
        return Scheduler(limits)
    return PaddedScheduler(limits, settings.batching, settings.batch_wait)


def capacity_profile(limits: SchedulerLimits) -> Profile:
    """The part of a worker's profile that placement and autoscaling read."""
    return Profile(
        compatibility=Compatibility(page_size=limits.page_size, max_model_len=limits.max_model_len),
        kv_pages_total=limits.page_count,
        max_batch_size=limits.max_batch_size,
        max_step_tokens=limits.max_step_tokens,
        local_prefill_tokens=limits.local_prefill_tokens,
    )
