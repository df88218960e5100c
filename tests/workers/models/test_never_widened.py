"""Resident memory shows that quantised weights stay narrow, while they load and while they are used."""

import sys

import pytest

from cluster.model.memory import MIB
from tests.workers.models.resident_memory import FORMS, measure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
IN_MAKE_TEST = ("gptq", None)


@pytest.mark.parametrize(
    ("stored_as", "quantization"),
    [
        pytest.param(*form, marks=pytest.mark.slow if form == IN_MAKE_TEST else pytest.mark.long)
        for form in FORMS
    ],
)
def test_a_process_holds_little_more_than_the_narrow_weights(stored_as, quantization):
    size = measure(stored_as, quantization)
    assert size["weights"] < 0.6 * size["16-bit"]
    # The code of torch that loading runs takes most of the margin.
    assert 0.9 * size["weights"] < size["resident"] < size["weights"] + 48 * MIB
    assert size["peak"] < size["weights"] + 80 * MIB < 0.75 * size["16-bit"]
