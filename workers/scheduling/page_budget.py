"""Deciding which waiting sequences may have pages.

The first sequence that does not fit has pages set aside from the step at which it is forecast to fit. A
later one starts only if it leaves those pages free, so a small request neither waits for a large one nor
starves it.
"""

from workers.kv_cache.page_pool import PagePool
from workers.scheduling.answer_lengths import AnswerLengths
from workers.scheduling.forecast import PageDemand, PageForecast
from workers.scheduling.limits import SchedulerLimits
from workers.scheduling.sequence import Sequence

# A reservation's prompt is assumed to wait this many of the decode worker's steps for a prefill worker.
PREFILL_WAIT_STEPS = 64
# A sequence's pages come free a step or two after its last token, since steps overlap.
RELEASE_STEPS = 2
# A step looks no further down the queue after this many sequences did not fit.
MOST_REFUSALS = 8


class PageBudget:
    """One step's pages for one priority class. It counts the pages of a lower class as free."""

    def __init__(
        self,
        pool: PagePool,
        limits: SchedulerLimits,
        lengths: AnswerLengths,
        holders: list[Sequence],
        background: bool,
        step: int,
    ) -> None:
        self._pool, self._lengths, self._step = pool, lengths, step
        # A prompt under way can count on half of a step's prompt tokens.
        self._prompt_rate = max(1, (limits.local_prefill_tokens or limits.max_step_tokens) // 2)
        self._refusals = 0
        self.output_tokens: list[int] = []  # what each holder is expected to generate
        has_lower_class = any(holder.background > background for holder in holders)
        pages, demands = pool.free, []
        shared: tuple[set[int], set[int]] = set(), set()  # by this class or a higher one, and by a lower one
        for holder in holders:
            own, yields = pool.unshared(holder), holder.background > background
            pages += own
            if has_lower_class:
                shared[yields].update(holder.pages[: len(holder.pages) - own])
            if not yields:
                self.output_tokens.append(remaining := lengths.remaining(holder))
                demands.append(self._demand(holder, remaining, len(holder.pages), len(holder.pages) - own))
        self._forecast = PageForecast(pages + len(shared[True] - shared[False]), demands)

    @property
    def free_pages(self) -> int:
        """The pages that no holder is expected to need at any time."""
        return self._forecast.least_free

    @property
    def exhausted(self) -> bool:
        return self._refusals >= MOST_REFUSALS

    def close(self) -> None:
        """Lets no more sequences start in this step, so that they cannot starve one that waits."""
        self._refusals = MOST_REFUSALS

    def grant(self, sequence: Sequence, pages: int, cost: int) -> bool:
        """Takes a sequence's pages from the forecast, if they fit. Of `pages`, all but `cost` are shared."""
        demand = self._demand(sequence, self._lengths.remaining(sequence), pages, pages - cost)
        if self._forecast.fits(demand):
            self._forecast.take(demand)
            return True
        if not self._refusals:
            size = self._pool.page_size
            start = self._step + size * self._forecast.first_tick_with(demand.final)
            # Never move the promised step later, or smaller requests could overtake this one for ever.
            sequence.promised_step = min(sequence.promised_step, start)
            self._forecast.set_aside(demand.final, max(0, sequence.promised_step - self._step) // size)
        self._refusals += 1
        return False

    def _demand(self, sequence: Sequence, remaining: int, pages: int, shared: int) -> PageDemand:
        size, known = self._pool.page_size, sequence.known
        delay = (known - sequence.computed) // self._prompt_rate + PREFILL_WAIT_STEPS * sequence.awaits_kv
        first = max(pages, -(-known // size))
        final = max(first, -(-(known + remaining) // size))
        return PageDemand(first - shared, final - shared, -(-(delay + remaining + RELEASE_STEPS) // size))
