"""A run of recorded native kernels as one call: the Python side of `native/replay.h`.

Inside a segment the activations are float32, in buffers that never move. Its table of jobs is therefore
built once, and each call adds only the step's row counts and attention metadata.
"""

import math
import struct
from array import array
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, get_num_threads
from torch.fx import Node

from workers.kernels.cpu import jobs, library
from workers.kernels.cpu.arena import Arena
from workers.kernels.cpu.jobs import Job
from workers.kernels.cpu.library import address, sequences_fields
from workers.kernels.interface import AttentionMetadata

Values = dict[Node, Any]  # what each recorded operation has given so far
LEAST_ROWS = 16
NORMS = (jobs.add_rms_norm, jobs.add_layer_norm)


class Workspace:
    """Float32 buffers with room for the largest step so far. Each segment may use all of them."""

    def __init__(self) -> None:
        self.rows = 0
        self.make_room(LEAST_ROWS)

    def make_room(self, rows: int) -> None:
        if rows > self.rows:
            self.rows = 1 << (rows - 1).bit_length()
            self._arena = Arena()
            self._buffers: list[Tensor] = []
            self._taken: set[int] = set()

    def empty(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        buffer = next((b for b in self._buffers if len(b) == size and b.data_ptr() not in self._taken), None)
        if buffer is None:
            self._buffers.append(buffer := self._arena.empty(size, torch.float32))
        self._taken.add(buffer.data_ptr())
        return buffer.view(shape)

    def release(self, buffer: Tensor) -> None:
        self._taken.remove(buffer.data_ptr())

    def release_all(self) -> None:
        self._taken.clear()


class Segment:
    """`nodes` are recorded calls of `jobs.launch`. `rows` is the forward pass's argument, and `pools` are its
    metadata and that of its sparse pools."""

    def __init__(
        self, nodes: Sequence[Node], build: int, workspace: Workspace, pools: set[Node], rows: Node
    ) -> None:
        self._nodes, self._build, self._workspace = nodes, build, workspace
        self._rows = rows
        self._index = {node: index for index, node in enumerate(nodes)}
        self._last_use = {source: node for node in nodes for source in node.all_input_nodes}
        self._pools = [node for node in self._last_use if node in pools]
        self._inputs = [node for node in self._last_use if node not in {*self._index, *pools, rows}]
        # The residual is added to in place, so whoever reads it after the segment needs the sum.
        residuals = {node.args[2] for node in nodes if node.args[1] in NORMS}
        written = [*nodes, *(node for node in self._inputs if node in residuals)]
        self._outputs = [node for node in written if any(user > nodes[-1] for user in node.users)]
        # The outputs of `select_rows` and what follows have a row for each wanted row, not for each token.
        self._selected: set[Node] = set()
        for node in nodes:
            kinds = {source in self._selected for source in node.all_input_nodes if source is not rows}
            if len(kinds) > 1 or (True in kinds and node.args[1] is jobs.select_rows):
                raise ValueError("a kernel mixes selected rows with the rows of every token")
            if True in kinds or node.args[1] is jobs.select_rows:
                self._selected.add(node)
        self._bound_rows = 0

    def __call__(self, values: Values) -> None:
        first = values[self._inputs[0]]
        tokens, wanted = first.shape[0], values[self._rows] if self._selected else _NO_ROWS
        count = wanted.shape[0]
        self._workspace.make_room(max(tokens, count))
        if self._bound_rows != self._workspace.rows:
            self._bind(values)
        for node in self._inputs:
            if values[node].shape != (tokens, *self._buffers[node].shape[1:]):
                raise ValueError(f"an input of shape {tuple(values[node].shape)} does not fit the recording")
            self._buffers[node][:tokens] = values[node]
        pools = array(
            "q", [field for node in self._pools for field in _metadata_fields(values[node], tokens)]
        )
        library.native.replay(
            self._build,
            get_num_threads(),
            self._table.data_ptr(),
            len(self._nodes),
            tokens,
            address("rows", wanted, torch.int32, (count,)),
            count,
            pools.buffer_info()[0],
        )
        for node in self._outputs:
            result = self._buffers[node][: count if node in self._selected else tokens]
            if node in self._index:
                values[node] = result.to(first.dtype, copy=True)
            else:
                values[node].copy_(result)

    def _bind(self, values: Values) -> None:
        """Gives every value a buffer, which a later value reuses once it is dead, and writes the table."""
        space = self._workspace
        space.release_all()
        self._buffers = {node: space.empty(space.rows, *values[node].shape[1:]) for node in self._inputs}
        self._constants: list[Tensor] = []  # The table holds only their addresses.
        # The C side replaces these stand-ins with each step's own.
        ints = torch.zeros(space.rows, dtype=torch.int32)
        metadata = AttentionMetadata(ints, ints, ints[:1], ints[:0], ints[:0, None], 0, 0)
        known: Values = {**dict.fromkeys(self._pools, metadata), self._rows: ints, **self._buffers}
        staged: dict[Node, Tensor] = {}
        table = bytearray()
        for node in self._nodes:
            _, describe, *args = cast(tuple, node.args)
            job: Job = describe(
                space.empty, *(known[a] if isinstance(a, Node) else self._widened(a) for a in args)
            )
            known[node] = self._buffers[node] = job.out
            if reader := self._linear_fed_by(node):
                staged[reader] = self._staging_buffer(job.out.shape[1])
            is_fed = node in staged
            if describe is jobs.linear and not is_fed:
                staged[node] = self._staging_buffer(args[1].inputs)
            own = staged.pop(node, None)
            pool = next((index for index, each in enumerate(self._pools) if node in each.users), 0)
            header = node in self._selected, self._index[reader] if reader else 0, is_fed, pool
            table += _pack_op(job, *header, 0 if own is None else own.data_ptr())
            if own is not None:
                space.release(own)
            for source in node.all_input_nodes:
                if source in self._buffers and self._last_use[source] is node and source not in self._outputs:
                    space.release(self._buffers[source])
        self._table = torch.frombuffer(table, dtype=torch.int64)
        self._bound_rows = space.rows

    def _linear_fed_by(self, node: Node) -> Node | None:
        """A norm or a GEMM can write straight into the staged input of a GEMM that is its only reader."""
        if node.args[1] in (*NORMS, jobs.linear) and len(node.users) == 1:
            [reader] = node.users
            if reader in self._index and reader.args[1] is jobs.linear:
                matrix = cast(jobs.PackedMatrix, reader.args[3])
                return None if matrix.takes_integers and node.args[1] is jobs.linear else reader
        return None

    def _staging_buffer(self, width: int) -> Tensor:
        return self._workspace.empty(self._workspace.rows, width + -width % library.native.DEPTH)

    def _widened(self, constant: object) -> object:
        """A norm's weight must have the type of the activations."""
        if isinstance(constant, Tensor) and constant.dim() == 1:
            self._constants.append(constant.float())
            return self._constants[-1]
        return constant


_NO_ROWS = torch.zeros(0, dtype=torch.int32)


def _metadata_fields(metadata: AttentionMetadata, tokens: int) -> tuple[int, ...]:
    return (
        address("positions", metadata.positions, torch.int32, (tokens,)),
        address("slots", metadata.slots, torch.int32, (tokens,)),
        *sequences_fields(metadata),
    )


def _pack_op(job: Job, selected: bool, feeds: int, is_fed: bool, pool: int, staged: int) -> bytes:
    """The C struct `Op`."""
    fields = (
        library.native.REPLAY_KERNELS.index(job.kernel),
        selected,
        feeds,
        is_fed,
        pool,
        staged,
        *job.fields,
    )
    packed = struct.pack("".join("d" if isinstance(field, float) else "q" for field in fields), *fields)
    return packed.ljust(library.native.OP_BYTES, b"\0")
