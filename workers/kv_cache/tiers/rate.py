"""How quickly some work has lately been done."""

# The weight that earlier measurements keep beside each new one.
DECAY = 0.9


class Rate:
    """A large piece of work counts for more than a small one, whose time is mostly overhead."""

    def __init__(self) -> None:
        self._amount = self._seconds = 0.0

    def add(self, amount: float, seconds: float) -> None:
        self._amount = DECAY * self._amount + amount
        self._seconds = DECAY * self._seconds + seconds

    def seconds_for(self, amount: float) -> float:
        """0 until something has been measured."""
        return amount * self._seconds / self._amount if self._amount else 0.0
