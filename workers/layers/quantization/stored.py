"""The tensors of one quantised module in a checkpoint, and what the readers of all formats do with them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.quantization import WeightScheme
from cluster.model.quantization_config import ACT_ORDER, refusal
from workers.kernels.quantized import QuantizedWeight
from workers.layers.linear import Axis, Projection
from workers.layers.quantization.slicing import stored_groups
from workers.layers.weights import WeightReader, WeightSlice

FLOATS = torch.float32, torch.bfloat16, torch.float16
EXPONENTS = torch.uint8, torch.float8_e8m0fnu
WORDS = (torch.int32,)
BYTES_OF_ZEROS = (
    0,
    0x08,
    0x80,
    0x88,
)  # Packing adds 8 to a 4-bit code and 128 to an 8-bit one, and pads with 0.


@dataclass(frozen=True, slots=True)
class StoredModule:
    scheme: WeightScheme
    projection: Projection
    reader: WeightReader

    @property
    def inputs(self) -> Axis:
        return self.projection.inputs

    @property
    def outputs(self) -> Axis:
        return self.projection.outputs

    @property
    def groups(self) -> int:
        return -(-self.inputs.size // (self.scheme.group_size or self.inputs.size))

    def __contains__(self, part: str) -> bool:
        return self._name(part) in self.reader.weights

    def read(
        self, part: str, dtype: torch.dtype, shape: tuple[int, ...], rows: range, columns: range
    ) -> Tensor:
        return self.reader.read(WeightSlice(self._name(part), shape, rows, columns), dtype=dtype)

    def whole(self, part: str, dtypes: tuple[torch.dtype, ...], rows: int, columns: int) -> Tensor:
        """A small tensor, on the CPU. Tools differ in which sides of length 1 they keep."""
        tensor = self.reader.weights.whole(self._name(part))
        if tensor.dtype not in dtypes:
            raise SetupError(
                f"tensor {self._name(part)} is {tensor.dtype}, "
                f"but config.json implies {' or '.join(map(str, dtypes))}"
            )
        if list(tensor.squeeze().shape) != [side for side in (rows, columns) if side != 1]:
            raise SetupError(
                f"tensor {self._name(part)} has shape {list(tensor.shape)}, "
                f"but config.json implies {[rows, columns]}"
            )
        return tensor.view(rows, columns)

    def scales(self, part: str) -> Tensor:
        """`[N, G]`, from scales that are stored for the tensor, or for each row, group or block."""
        block_rows = self.scheme.block_rows or self.outputs.size
        scales = self.whole(part, FLOATS + EXPONENTS, -(-self.outputs.size // block_rows), self.groups)
        if scales.itemsize == 1:  # The MX formats store exponents.
            scales = scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)
            if scales.isnan().any():
                raise SetupError(f"tensor {self._name(part)} has values that are not finite")
        return scales[torch.arange(self.outputs.size) // block_rows]

    def weight(self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> QuantizedWeight:
        """`codes` are the rank's slice. `scales` and `zeros` are the whole `[N, G]`."""
        scheme, rows = self.scheme, slice(self.outputs.keep.start, self.outputs.keep.stop)

        def own(groups: Tensor) -> Tensor:
            return groups[rows, stored_groups(scheme, self.inputs.keep)].contiguous().to(self.reader.device)

        if zeros is not None and not scheme.zero_points and (zeros[rows] != 1 << scheme.bits - 1).any():
            raise self._not_symmetric()
        return QuantizedWeight(
            code=scheme.code,
            codes=codes,
            scales=own(scales).float() if scheme.scale_dtype == "float32" else own(scales),
            group_size=scheme.group_within(self.inputs.keep),
            zeros=own(zeros) if zeros is not None and scheme.zero_points else None,
            input_scale=self.reader.scalar(self._name("input_scale")) if scheme.static_inputs else None,
            quantize_inputs=scheme.quantized_inputs,
        )

    def check_groups_in_order(self, part: str) -> None:
        """`part [K]` has each input's group, if it is stored. Some tools fill it with -1 instead."""
        if part in self:
            groups = self.whole(part, (*WORDS, torch.int64), 1, self.inputs.size)
            in_order = torch.arange(self.inputs.size) // (self.scheme.group_size or self.inputs.size)
            if (groups != in_order).any() and (groups != -1).any():
                raise refusal(ACT_ORDER)

    def check_symmetric(self, part: str) -> None:
        """Some tools store zero points for a symmetric weight too, as plain zeros or packed."""
        if part in self:
            zeros = self.reader.weights.whole(self._name(part)).flatten().view(torch.uint8)
            if not torch.isin(zeros, torch.tensor(BYTES_OF_ZEROS, dtype=torch.uint8)).all():
                raise self._not_symmetric()

    def _not_symmetric(self) -> SetupError:
        name = self.projection.name
        return SetupError(f"config.json says that {name} is symmetric, but it has zero points")

    def _name(self, part: str) -> str:
        return f"{self.projection.name}.{part}"
