"""Summaries of a scheduler's state: `Load` for the control plane, and `Capacity` for the routers."""

from cluster.requests import MAX_COUNTED_OUTPUT_TOKENS
from protos.worker_pb2 import Capacity, ClassCapacity, Load
from workers.scheduling.scheduler import Scheduler


def load_of(scheduler: Scheduler) -> Load:
    """Any thread may call this, because it reads only numbers and atomic copies."""
    sequences, pool = list(scheduler.sequences.values()), scheduler.pool
    waiting = sum(priority.waiting for priority in scheduler.priorities)
    reserved = [sequence for sequence in sequences if sequence.awaits_kv and sequence.pages]
    reserving = [sequence for sequence in sequences if sequence.awaits_kv and not sequence.pages]
    own = [sequence for sequence in sequences if not sequence.awaits_kv]
    return Load(
        waiting=waiting,
        running=max(0, len(sequences) - waiting),
        generating=sum(s.computed >= s.prompt_len and not s.destination for s in own),
        reserved=len(reserved),
        reserving=len(reserving),
        reserving_tokens=sum(sequence.prompt_len for sequence in reserving),
        queued_prompt_tokens=sum(
            max(0, s.prompt_len - s.computed) for s in own if len(s.tokens) == s.prompt_len
        ),
        kv_pages_held=pool.held if scheduler.limits.groups else 0,
        kv_pages_cached=pool.cached,
        kv_pages_reserved=sum(len(s.pages) - s.cached // pool.page_size for s in reserved),
        open_transfers=len(scheduler.window) + scheduler.tiers.unsaved,
    )


def capacity_of(scheduler: Scheduler) -> Capacity:
    foreground = _class_capacity(scheduler, background=False)
    alike = not any(sequence.background for sequence in scheduler.sequences.values())
    return Capacity(
        classes=[foreground, foreground if alike else _class_capacity(scheduler, background=True)],
        expected_answer_tokens=scheduler.answer_lengths.remaining_after(0),
    )


def _class_capacity(scheduler: Scheduler, background: bool) -> ClassCapacity:
    pool, budget = scheduler.pool, scheduler.page_budget(background)
    free_pages, outputs = budget.free_pages, budget.output_tokens
    prompt_tokens, waiting, streams = sum(scheduler.step_prompt_tokens[: 1 + background]), 0, 0
    for sequence in scheduler.sequences.values():
        if sequence.background > background:
            continue
        if sequence.pages:
            if not sequence.awaits_kv and sequence.computed < sequence.prompt_len:
                prompt_tokens += sequence.prompt_len - sequence.computed
            streams += sequence.computed >= sequence.prompt_len and not sequence.destination
            continue
        waiting += 1
        outputs.append(remaining := scheduler.answer_lengths.remaining(sequence))
        free_pages -= pool.pages_for(sequence.known + remaining)
        cached_pages = (sequence.prompt_len - sequence.uncached_on_arrival) // pool.page_size
        if cached_pages and pool.is_held(sequence.keys[cached_pages - 1]):
            free_pages += cached_pages  # It will share that prefix with a running sequence.
        if not sequence.awaits_kv or sequence.uncached_on_arrival <= sequence.local_prefill_up_to:
            prompt_tokens += sequence.uncached_on_arrival
    free_slots = scheduler.limits.max_batch_size - len(outputs)
    yielding = sum(s.background > background and bool(s.pages) for s in scheduler.sequences.values())
    for sparse in pool.sparse:
        if (room := sparse.free_sequences) is not None:
            free_slots = min(free_slots, room + yielding - waiting)
    return ClassCapacity(
        prompt_tokens=prompt_tokens,
        output_tokens=sum(min(tokens, MAX_COUNTED_OUTPUT_TOKENS) for tokens in outputs),
        free_kv_tokens=free_pages * pool.page_size,
        free_batch_slots=free_slots,
        waiting=waiting,
        streams=streams,
    )
