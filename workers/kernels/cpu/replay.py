"""Replaying a recorded forward pass, which is to a CPU what a CUDA graph is to a GPU.

Consecutive native kernels form a segment, which runs as one call with no Python and no thread wake-ups in
between. Any other operation, such as an all-reduce, ends the segment and runs in Python. An unsplit model on
the packed GEMM is a single segment after its embedding.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import getitem
from typing import cast

from torch import Tensor
from torch.fx import Node, map_arg

from workers.kernels.cpu import jobs, library
from workers.kernels.cpu.segment import Segment, Values, Workspace
from workers.kernels.interface import AttentionMetadata, Forward
from workers.kernels.recording import record


def replay_of(forward: Forward, build: int) -> Forward:
    replay = Replay(forward, build)
    return replay if replay.segments else forward


class Replay:
    """Its segments share one workspace, so calls must not overlap."""

    def __init__(self, forward: Forward, build: int) -> None:
        nodes = list(record(forward, "token_ids", "metadata", "rows").nodes)
        self._arguments, operations, self._result = nodes[:3], nodes[3:-1], cast(Node, nodes[-1].args[0])
        _, metadata, rows = self._arguments
        lookups, operations = _split_lookups(operations, metadata)
        pools = {metadata, *(node for node in lookups if node.target is getitem)}
        self.segments: list[Segment] = []
        workspace = Workspace()
        steps: list[tuple[Callable[[Values], None], list[Node]]] = []
        for native, group in groupby(lookups + operations, _is_native):
            run = list(group)
            # A segment copies its inputs and outputs, which only pays if it has a GEMM to feed.
            if native and any(node.args[1] is jobs.linear for node in run):
                self.segments.append(Segment(run, build, workspace, pools, rows))
                steps.append((self.segments[-1], run))
            else:
                steps += [(partial(_run_in_python, node), [node]) for node in run]
        # Each value is dropped after its last reader, or a pass would hold every layer's activations.
        self._steps: list[tuple[Callable[[Values], None], set[Node]]] = []
        needed = {self._result}
        for step, run in reversed(steps):
            read = {source for node in run for source in node.all_input_nodes}
            self._steps.insert(0, (step, read - needed - set(run)))
            needed |= read

    def __call__(self, token_ids: Tensor, metadata: AttentionMetadata, rows: Tensor) -> Tensor:
        values: Values = dict(zip(self._arguments, (token_ids, metadata, rows), strict=True))
        for step, finished in self._steps:
            step(values)
            for node in finished:
                del values[node]
        return values[self._result]


def _is_native(node: Node) -> bool:
    """Whether `native/replay.h` knows its kernel, after which the function that describes it is named."""
    describe = cast(Callable, node.args[1]) if node.target is jobs.launch else None
    return describe is not None and describe.__name__ in library.native.REPLAY_KERNELS


def _split_lookups(operations: list[Node], metadata: Node) -> tuple[list[Node], list[Node]]:
    """The steps of each distinct `metadata.sparse[i]`, and the rest. Those steps can run first, where they
    end no segment."""
    lookups: dict[tuple[object, ...], Node] = {}
    rest, sparse = [], (metadata, "sparse")
    for node in operations:
        is_sparse = node.target is getattr and node.args == sparse
        is_pool = node.target is getitem and sparse in lookups and node.args[0] is lookups[sparse]
        if not (is_sparse or is_pool):
            rest.append(node)
        elif (first := lookups.setdefault(node.args, node)) is not node:
            node.replace_all_uses_with(first)
    return list(lookups.values()), rest


def _run_in_python(node: Node, values: Values) -> None:
    args, kwargs = map_arg(node.args, values.__getitem__), map_arg(node.kwargs, values.__getitem__)
    if isinstance(node.target, str):
        values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
    else:
        values[node] = node.target(*args, **kwargs)
