"""Where a rank's weights come from: its slices of a safetensors checkpoint, or random numbers."""

import ctypes
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.json_files import read_json_object

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


@dataclass(frozen=True, slots=True)
class WeightSlice:
    """Part of a checkpoint's tensor: the indices `keep` along `dim`."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    keep: range
    dim: int = 0

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.dim], len(self.keep), *self.shape[self.dim + 1 :])


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def fill(self, out: Tensor, wanted: WeightSlice) -> None: ...


class Checkpoint:
    """A folder of safetensors files.

    A file is mapped anew for each slice. The pages of a lasting mapping would stay resident, and a column
    slice touches them all, so every rank would seem to hold the whole model.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _opened(path, "its header") as file:
                self._files |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def fill(self, out: Tensor, wanted: WeightSlice) -> None:
        if wanted.name not in self._files:
            raise SetupError(f"the checkpoint in {self._folder} has no tensor {wanted.name}")
        with _opened(self._files[wanted.name], wanted.name) as file:
            stored = file.get_slice(wanted.name)
            if tuple(stored.get_shape()) != wanted.shape:
                raise SetupError(
                    f"tensor {wanted.name} has shape {stored.get_shape()}, "
                    f"but config.json implies {list(wanted.shape)}"
                )
            if stored.get_dtype() not in FLOAT_TYPES:
                raise SetupError(
                    f"tensor {wanted.name} is {stored.get_dtype()}; Baton runs unquantized weights only"
                )
            keep = slice(wanted.keep.start, wanted.keep.stop)
            out.copy_(stored[keep] if wanted.dim == 0 else stored[:, keep])
        if out.numel() and not torch.stack(out.aminmax()).isfinite().all():
            raise SetupError(f"tensor {wanted.name} has values that are not finite as {out.dtype}")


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


@dataclass(frozen=True, slots=True)
class WeightReader:
    """Reads slices into new tensors of the model's dtype, on its device."""

    weights: Weights
    dtype: torch.dtype
    device: torch.device

    def read(self, *slices: WeightSlice) -> Tensor:
        """The slices, one below the other."""
        rows = [each.kept_shape[0] for each in slices]
        stacked = torch.empty((sum(rows), *slices[0].kept_shape[1:]), dtype=self.dtype, device=self.device)
        for out, each in zip(stacked.split(rows), slices, strict=True):
            self.weights.fill(out, each)
        return stacked

    def release_freed_memory(self) -> None:
        """Packing a weight leaves a hole in glibc's heap. If resident, the holes add a tenth to a model."""
        if _malloc_trim and self.device.type != "meta":
            _malloc_trim(0)


def _seed(wanted: WeightSlice) -> int:
    return zlib.crc32(repr(wanted).encode())


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        return sorted(folder.glob("*.safetensors"))
    files = read_json_object(index).get("weight_map")
    if not isinstance(files, dict):
        raise SetupError(f"{index} has no weight_map")
    return sorted({folder / str(name) for name in files.values()})


@contextmanager
def _opened(path: Path, what: str) -> Iterator[safe_open]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise SetupError(f"{path} is missing or corrupt; reading {what} gave: {error}") from None
