"""These tests run in a bare PyTorch image. They import no Ray, pydantic or openai, and use no network.

Without a GPU they run at tiny shapes, with the kernels in Triton's interpreter and gloo in place of NCCL.
A test's `record_property(name, values)` becomes a finding in the JSON that `make gpu-check` writes.
A finding with the value `fallback` missed the path that it is for, so its part does not count as passed.
"""

import os
import re

import pytest


def selected(config):
    return bool(re.search(r"(?<!not )\bgpu\b", config.getoption("markexpr")))


def pytest_configure(config):
    if selected(config):
        from tests.support.triton_process import prepare_triton

        prepare_triton()
        os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_ignore_collect(config):
    """Importing these tests imports Triton and transformers, which other runs should not wait for."""
    return None if selected(config) else True


@pytest.fixture(autouse=True)
def seed():
    import torch

    torch.manual_seed(0)
