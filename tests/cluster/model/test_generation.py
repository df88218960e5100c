import json

import pytest

from cluster.errors import SetupError
from cluster.model.generation import SamplingDefaults, read_eos_ids, read_sampling_defaults


def test_end_of_sequence_ids_come_from_both_files(tmp_path):
    assert read_eos_ids(tmp_path, None) == set() and read_eos_ids(tmp_path, [5, 7]) == {5, 7}
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9]}))
    assert read_eos_ids(tmp_path, 0) == {0, 8, 9}
    with pytest.raises(SetupError, match="eos_token_id"):
        read_eos_ids(tmp_path, "</s>")


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (None, SamplingDefaults()),
        ({"temperature": None, "top_k": -1, "do_sample": True}, SamplingDefaults()),
        ({"temperature": 0.6, "top_k": 20, "min_p": 0.1}, SamplingDefaults(0.6, top_k=20, min_p=0.1)),
        (
            {"do_sample": False, "temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.1},
            SamplingDefaults(0, top_p=0.8, repetition_penalty=1.1),
        ),
    ],
)
def test_sampling_defaults(tmp_path, generation, expected):
    if generation is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    assert read_sampling_defaults(tmp_path) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [("temperature", "hot"), ("top_p", 0), ("top_k", 1.5), ("min_p", True), ("repetition_penalty", 0)],
)
def test_a_bad_sampling_default_is_named(tmp_path, key, value):
    (tmp_path / "generation_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(SetupError, match=f"{key} in generation_config"):
        read_sampling_defaults(tmp_path)
