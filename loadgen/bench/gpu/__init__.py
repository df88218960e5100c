"""Checks and times the CUDA path with nothing but PyTorch, Triton and transformers."""
