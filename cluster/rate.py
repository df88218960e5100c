"""How quickly some work has lately been done."""

from dataclasses import dataclass


@dataclass(slots=True)
class Rate:
    """A large piece of work counts for more than a small one, whose time is mostly overhead."""

    amount: float = 0.0
    seconds: float = 0.0
    decay: float = 0.9  # the weight that earlier measurements keep beside each new one

    def add(self, amount: float, seconds: float) -> None:
        self.amount = self.decay * self.amount + amount
        self.seconds = self.decay * self.seconds + seconds

    def seconds_for(self, amount: float) -> float:
        """0 until something has been measured."""
        return amount * self.seconds / self.amount if self.amount else 0.0
