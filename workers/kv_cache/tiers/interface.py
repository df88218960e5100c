"""What the engine and the scheduler know of the cache tiers."""

from collections.abc import Callable, Iterable, Sequence

from workers.kv_cache.page_pool import PageHolder

Post = Callable[[Callable[[], None]], None]  # Any thread may use it to have the engine's thread make a call.


class Tiers:
    """This class itself stands for a worker that has none. Each turn of the engine calls `end_loads`, then
    plans its step, and then calls `launch` before it launches anything else."""

    @property
    def unsaved(self) -> int:
        """The pages that are on their way to a tier. Any thread may read it."""
        return 0

    def look_up(self, tokens: Sequence[int], salt: bytes) -> None:
        """Finds out what the disk has of a request. It may wait briefly, so the engine must not call it."""

    def begin_load(self, sequence: PageHolder) -> None:
        """Sets `loading` on a sequence that has just got its pages, if the tiers will fill some of them."""

    def end_loads(self) -> list[tuple[PageHolder, int]]:
        """Returns each ended load's sequence, which may be `loading` more, and the tokens that it gained."""
        return []

    def launch(self, overwritten: Callable[[], Iterable[int]]) -> None:
        """Starts this turn's copies. `overwritten` gives the full pool's pages that the turn may write."""

    def observe(self, prompt_tokens: int, seconds: float) -> None:
        """Takes a step's time, to judge whether loading is quicker than computing."""
