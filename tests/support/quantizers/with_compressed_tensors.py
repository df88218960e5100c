"""The dequantisation of the compressed-tensors library, whose format both tools write."""

import torch
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
from safetensors.torch import load_file, save_file


def widened_tensors(folder):
    """The tools multiply in the type of the scales, which would round the product."""
    tensors = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    return {name: each.float() if each.itemsize == 2 else each for name, each in tensors.items()}


def dequantize_compressed(folder):
    dequantizer = CompressedTensorsDequantizer(folder, ignore=["model.embed_tokens"], dtype=torch.float32)
    return dequantizer.process(widened_tensors(folder))


def save_weights(tensors, path):
    weights = {name: each.float().contiguous() for name, each in tensors.items() if name.endswith(".weight")}
    save_file(weights, path)
