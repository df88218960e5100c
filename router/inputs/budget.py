"""The limit on the size of a queue inside the router."""

from cluster.errors import Overloaded


class Budget:
    """A capacity that requests take from and give back. Use it only on the event loop."""

    def __init__(self, limit: int, what: str) -> None:
        self._left = limit
        self._what = what

    def take(self, amount: int) -> None:
        if amount > self._left:
            raise Overloaded(f"the router has too many {self._what}; try again shortly")
        self._left -= amount

    def give_back(self, amount: int) -> None:
        self._left += amount
