"""Recording the operations of a forward pass, for a back end that replays them.

The pass runs once on torch.fx proxies instead of tensors. A torch operation on a proxy records itself, and a
`recordable` function is recorded as one operation. Branching on a proxy raises, so a replay can never differ
from the model in silence.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

from torch.fx import Graph, Proxy
from torch.fx.node import Argument
from torch.fx.proxy import GraphAppendingTracer

P = ParamSpec("P")
R = TypeVar("R")


def recordable(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that needs real tensors. It must take them as positional arguments."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for arg in args:
            if isinstance(arg, Proxy):
                return cast(R, arg.tracer.create_proxy("call_function", function, args, kwargs))
        return function(*args, **kwargs)

    return call


def record(function: Callable[..., object], *argument_names: str) -> Graph:
    graph = Graph()
    tracer = _Tracer(graph)
    result = function(*(Proxy(graph.placeholder(name), tracer) for name in argument_names))
    graph.output(tracer.create_arg(result))
    return graph


class _Tracer(GraphAppendingTracer):
    def create_arg(self, a: object) -> Argument:
        """Keeps weights and other constants as they are, since the graph is never turned into source code."""
        return (
            super().create_arg(a) if isinstance(a, Proxy | tuple | list | dict | slice) else cast(Argument, a)
        )
