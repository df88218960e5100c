"""One reader for each way in which checkpoints store a weight of N outputs and K inputs, in G groups."""

from collections.abc import Callable

import torch
from torch import Tensor

from cluster.model.quantization import Layout
from workers.kernels.quantized import INT4_MIDDLE, QuantizedWeight
from workers.layers.quantization.slicing import covering, cut, pack_nibbles, unpack_nibbles
from workers.layers.quantization.stored import FLOATS, WORDS, StoredModule

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in an int32


def read_unpacked(module: StoredModule) -> QuantizedWeight:
    """`weight [N, K]` has a byte for each code. A `weight_scale_inv` multiplies too, despite its name."""
    scheme, zeros = module.scheme, None
    dtype = torch.float8_e4m3fn if scheme.code == "fp8" else torch.int8
    codes = module.reader.read(module.projection.weight, dtype=dtype)
    if scheme.bits == 4:
        codes = pack_nibbles((codes + INT4_MIDDLE).view(torch.uint8))
    if scheme.zero_points:
        zeros = module.whole("weight_zero_point", (torch.int8,), module.outputs.size, module.groups)
        zeros = (zeros + INT4_MIDDLE).byte()
    else:
        module.check_symmetric("weight_zero_point")
    module.check_groups_in_order("weight_g_idx")
    scales = module.scales("weight_scale_inv" if "weight_scale_inv" in module else "weight_scale")
    return module.weight(codes, scales, zeros)


def read_packed(module: StoredModule) -> QuantizedWeight:
    """`weight_packed [N, K]` is packed along K, and `weight_zero_point [N, G]` along N."""
    inputs, outputs, zeros = module.inputs, module.outputs, None
    dtype = torch.uint8 if module.scheme.code == "fp4" else torch.int32
    per_word = 8 * dtype.itemsize // module.scheme.bits
    shape = outputs.size, -(-inputs.size // per_word)
    words = module.read("weight_packed", dtype, shape, outputs.keep, covering(inputs.keep, per_word))
    if module.scheme.zero_points:
        zeros = module.whole("weight_zero_point", WORDS, -(-outputs.size // 8), module.groups)
        zeros = unpack_nibbles(_bytes(zeros.T)).T
    else:
        module.check_symmetric("weight_zero_point")
    module.check_groups_in_order("weight_g_idx")
    return module.weight(_codes(module, words, per_word), module.scales("weight_scale"), zeros)


def read_gptq(module: StoredModule) -> QuantizedWeight:
    """`qweight [K, N]` is packed along K, and `qzeros [G, N]` along N. `g_idx [K]` has each input's group."""
    scheme, inputs, outputs, per_word = module.scheme, module.inputs, module.outputs, 32 // module.scheme.bits
    module.check_groups_in_order("g_idx")
    shape = -(-inputs.size // per_word), outputs.size
    words = module.read("qweight", torch.int32, shape, covering(inputs.keep, per_word), outputs.keep)
    zeros = module.whole("qzeros", WORDS, module.groups, -(-outputs.size // per_word))
    if scheme.layout == "gptq":  # The first version subtracts 1 from each zero point of a word.
        zeros = zeros + (0x11111111 if scheme.bits == 4 else 0x01010101)
    zeros = unpack_nibbles(_bytes(zeros)) if scheme.bits == 4 else _bytes(zeros)
    scales = module.whole("scales", FLOATS, module.groups, outputs.size)
    return module.weight(_codes(module, words.T, per_word), scales.T, zeros.T)


def read_awq(module: StoredModule) -> QuantizedWeight:
    """`qweight [K, N]` and `qzeros [G, N]` are packed along N, in an order of AWQ's own."""

    def unpack(words: Tensor) -> Tensor:
        return unpack_nibbles(_bytes(words)).unflatten(1, (-1, 8))[:, :, AWQ_NIBBLES].flatten(1)

    inputs, outputs = module.inputs, module.outputs
    shape = inputs.size, outputs.size // 8
    words = module.read("qweight", torch.int32, shape, inputs.keep, covering(outputs.keep, 8))
    codes = pack_nibbles(cut(unpack(words), outputs.keep, 8).T)
    zeros = unpack(module.whole("qzeros", WORDS, module.groups, outputs.size // 8))
    return module.weight(codes, module.whole("scales", FLOATS, module.groups, outputs.size).T, zeros.T)


def read_mxfp4(module: StoredModule) -> QuantizedWeight:
    """`weight_blocks [N, G, 16]` has 32 codes in each block, and `weight_scales [N, G]` their exponents."""
    inputs, outputs, group = module.inputs, module.outputs, module.scheme.group_size
    shape = outputs.size, module.groups, group // 2
    blocks = module.read("weight_blocks", torch.uint8, shape, outputs.keep, covering(inputs.keep, group))
    return module.weight(_codes(module, blocks.flatten(1), group), module.scales("weight_scales"))


def _bytes(words: Tensor) -> Tensor:
    """Every format puts a word's first code in its lowest bits, so its bytes are already in order."""
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _codes(module: StoredModule, words: Tensor, per_word: int) -> Tensor:
    """The rank's codes, from the words that cover its inputs. An 8-bit code is stored plus 128."""
    keep = module.inputs.keep
    if module.scheme.bits == 8:
        return (cut(_bytes(words), keep, per_word) ^ 128).view(torch.int8)
    return cut(_bytes(words), range(keep.start // 2, keep.stop // 2), per_word // 2)


READERS: dict[Layout, Callable[[StoredModule], QuantizedWeight]] = {
    "unpacked": read_unpacked,
    "packed": read_packed,
    "gptq": read_gptq,
    "gptq_v2": read_gptq,
    "awq": read_awq,
    "mxfp4": read_mxfp4,
}
