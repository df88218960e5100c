"""Where a rank's weights come from: its slices of a safetensors checkpoint, or random numbers."""

import ctypes
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.checkpoint import weight_files
from workers.layers.read_ahead import ReadAhead

# Each has its name in safetensors. Any of the floats converts to another.
FLOAT_TYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
CODE_TYPES = {torch.float8_e4m3fn: "F8_E4M3", torch.int8: "I8", torch.uint8: "U8", torch.int32: "I32"}

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


@dataclass(frozen=True, slots=True)
class WeightSlice:
    """Part of a checkpoint's tensor: some of its rows, and some or all of its columns."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: range
    columns: range | None = None

    @property
    def kept(self) -> tuple[range, ...]:
        return (self.rows,) if self.columns is None else (self.rows, self.columns)

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return (*map(len, self.kept), *self.shape[len(self.kept) :])


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def fill(self, out: Tensor, wanted: WeightSlice) -> None: ...

    def whole(self, name: str) -> Tensor:
        """A small tensor, such as a scale, in the shape and the type that it is stored in."""


class View(NamedTuple):
    """A tensor that is stored under another name, or as part of another."""

    stored: str
    select: Callable[[Tensor], Tensor] = lambda tensor: tensor


class Checkpoint:
    """A folder of safetensors files.

    A file is mapped anew for each slice. The pages of a lasting mapping would stay resident, and a column
    slice touches them all, so every rank would seem to hold the whole model.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            with _opened(path, "its header") as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self._read_ahead = ReadAhead(set(self._files.values()))
        self._views: Mapping[str, View] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._files or name in self._views

    @property
    def names(self) -> list[str]:
        """Of the stored tensors."""
        return list(self._files)

    def with_views(self, views: Mapping[str, View]) -> "Checkpoint":
        viewed = copy(self)
        viewed._views = views
        return viewed

    def is_float(self, name: str) -> bool:
        """Whether the checkpoint has this tensor in 16 bits or more."""
        stored = self._views.get(name, View(name)).stored
        if stored not in self._files:
            return False
        with _opened(self._files[stored], stored) as file:
            return file.get_slice(stored).get_dtype() in FLOAT_TYPES.values()

    def fill(self, out: Tensor, wanted: WeightSlice) -> None:
        with self._mapped(wanted.name) as stored:
            if stored.shape != wanted.shape:
                raise SetupError(
                    f"tensor {wanted.name} has shape {list(stored.shape)}, "
                    f"but config.json implies {list(wanted.shape)}"
                )
            types = {out.dtype: CODE_TYPES[out.dtype]} if out.dtype in CODE_TYPES else FLOAT_TYPES
            if stored.dtype not in types:
                raise SetupError(
                    f"tensor {wanted.name} is {(FLOAT_TYPES | CODE_TYPES).get(stored.dtype, stored.dtype)}, "
                    f"but config.json implies {' or '.join(types.values())}"
                )
            out.copy_(stored[tuple(slice(keep.start, keep.stop) for keep in wanted.kept)])
        _check_finite(out, wanted.name)

    def whole(self, name: str) -> Tensor:
        with self._mapped(name) as stored:
            tensor = stored.clone(memory_format=torch.contiguous_format)
        _check_finite(tensor, name)
        return tensor

    @contextmanager
    def _mapped(self, name: str) -> Iterator[Tensor]:
        """Only the parts of the tensor that are used are read."""
        stored, select = self._views.get(name, View(name))
        if stored not in self._files:
            raise SetupError(f"the checkpoint in {self._folder} has no tensor {stored}")
        self._read_ahead.wait_for(stored)
        with _opened(self._files[stored], stored) as file:
            yield select(file.get_tensor(stored))


class RandomWeights:
    """Weights for benchmarks and the meta device, scaled so that activations stay in range at any depth."""

    def __contains__(self, name: str) -> bool:
        return False

    def fill(self, out: Tensor, wanted: WeightSlice) -> None:
        if out.is_meta:
            return
        if wanted.name.endswith("norm.weight"):
            out.fill_(1)
        else:
            bound = wanted.shape[-1] ** -0.5
            out.uniform_(-bound, bound, generator=torch.Generator(out.device).manual_seed(_seed(wanted)))

    def whole(self, name: str) -> Tensor:
        raise KeyError(name)


@dataclass(frozen=True, slots=True)
class WeightReader:
    """Reads slices into new tensors of the model's dtype, on its device."""

    weights: Weights
    dtype: torch.dtype
    device: torch.device

    def read(self, *slices: WeightSlice, dtype: torch.dtype | None = None) -> Tensor:
        """The slices, one below the other."""
        rows = [len(each.rows) for each in slices]
        shape = sum(rows), *slices[0].kept_shape[1:]
        stacked = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        for out, each in zip(stacked.split(rows), slices, strict=True):
            self.weights.fill(out, each)
        return stacked

    def scalar(self, name: str) -> float | None:
        """A scale, or None if the checkpoint lacks it. Of several, such as one a head, the largest."""
        if name not in self.weights:
            return None
        largest = max(self.weights.whole(name).flatten().tolist(), default=0)
        if largest <= 0:
            raise SetupError(f"tensor {name} is a scale, so it must be positive, not {largest}")
        return float(largest)

    def release_freed_memory(self) -> None:
        """Packing a weight leaves a hole in glibc's heap. If resident, the holes add a tenth to a model."""
        if _malloc_trim and self.device.type != "meta":
            _malloc_trim(0)


def _check_finite(tensor: Tensor, name: str) -> None:
    if not tensor.numel() or not tensor.is_floating_point():
        return
    if tensor.dtype == torch.float8_e4m3fn:  # It has no infinities, and its two NaNs are 0x7F and 0xFF.
        finite = tensor.view(torch.int8).max() < 0x7F and tensor.view(torch.uint8).max() < 0xFF
    else:
        finite = torch.stack((tensor if tensor.itemsize > 1 else tensor.float()).aminmax()).isfinite().all()
    if not finite:
        raise SetupError(f"tensor {name} has values that are not finite as {tensor.dtype}")


def _seed(wanted: WeightSlice) -> int:
    return zlib.crc32(repr(wanted).encode())


@contextmanager
def _opened(path: Path, what: str) -> Iterator[safe_open]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise SetupError(f"{path} is missing or corrupt; reading {what} gave: {error}") from None
