"""The Gated DeltaNet kernels against the oracle: on a GPU if there is one, else in Triton's interpreter."""

import importlib.util

import pytest
import torch

from tests.workers.kernels.conftest import DEVICE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
]

ONE_HEAD = {"key_heads": 1, "ratio": 1}
CASES = {
    "decodes around a page's border": {"sequences": [(1, 1), (0, 1), (16, 1), (17, 1)], "key_heads": 1},
    "a history that outlasts two pages' ends": {"sequences": [(17, 2)]},
    "a prompt over four pages": {"sequences": [(50, 50)], **ONE_HEAD},
    "a bucket with padding": {"sequences": [(5, 1), (2, 2)], "bucket": (8, 5), "value_dim": 20, **ONE_HEAD},
    "two taps, past 32 bits": {"sequences": [(19, 5)], "taps": 2, "skipped_floats": 2**31, **ONE_HEAD},
}
LONG_CASES = {
    "a mixed batch": {
        "sequences": [(40, 1), (32, 16), (3, 3), (70, 37)],
        "ratio": 3,
        "key_dim": 20,
        "taps": 6,
    },
    "real heads": {"sequences": [(40, 1), (18, 4)], "key_heads": 1, "key_dim": 128, "value_dim": 128},
}


def faults(settings, dtype):
    from tests.gpu.delta_errors import DeltaCase, delta_errors
    from tests.gpu.emulation import emulated_card

    with emulated_card(90):
        errors = delta_errors(DeltaCase(**settings), dtype, DEVICE)
    return {name: error for name, error in errors.items() if not error <= 1}


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_states_match_the_oracle(run, name):
    assert run(faults, CASES[name], torch.float32) == {}


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LONG_CASES)
def test_larger_steps_match_the_oracle_in_every_dtype(run, name, dtype):
    assert run(faults, LONG_CASES[name], dtype) == {}
