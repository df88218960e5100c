"""The YAML file of `baton load`."""

import pytest

from loadgen.errors import LoadError
from loadgen.load.config import LoadConfig
from loadgen.load.parsing import parse_config


def write(tmp_path, content):
    (path := tmp_path / "load.yaml").write_text(content)
    return path


def test_flags_override_the_config_file(tmp_path):
    path = write(
        tmp_path, "version: 1\nrate: 2\nlength-scale: 1e-1\ntrace: t.csv\nlabel: no\nchat: yes\nmodel:\n"
    )
    expected = LoadConfig(rate=5, length_scale=0.1, trace=tmp_path / "t.csv", label="no", chat=True)
    assert parse_config(LoadConfig, {"rate": 5}, path) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rate: 2", "needs the line `version: 1`"),
        ("version: 2", "reads version 1"),
        ("version: 1\nrtae: 2", "line 2: unknown setting 'rtae': did you mean rate"),
        ("version: 1\nrate: 2\nrate: 3", "line 3: rate is set twice"),
        ("version: 1\nrate: 1,5", "line 2: rate is '1,5': it must be a number"),
        ("version: 1\nrate: nan", "line 2: --rate must be above 0"),
        ("version: 1\nprompt_tokens: uniform:9,3", "is not a length"),
        ("version: 1\ntrace: t.csv\nturns: 2", "--trace cannot be combined with --turns"),
        ("version: 1\nrequests: 1.5", "line 2: requests is '1.5': it must be a whole number"),
        ("version: 1\nchat: maybe", "line 2: chat is 'maybe': it must be true or false"),
        ("version: 1\nrate: [1, 2]", "line 2: rate takes a single value"),
        ("version: 1\napi-key:", "line 2: unknown setting 'api_key'"),
        ("version: 1\narrivals: ramp", "--arrivals needs --rate"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, content, message):
    with pytest.raises(LoadError, match=message):
        parse_config(LoadConfig, {}, write(tmp_path, content))


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("Requests: 1_000", "requests", 1000),
        ("requests: 010", "requests", 10),
        ("requests: ' +7 '", "requests", 7),
        ("seed: -3", "seed", -3),
        ("timeout: .5", "timeout", 0.5),
        ("timeout: 1_0.", "timeout", 10),
        ("ignore_eos: OFF", "ignore_eos", False),
        ("label: 1.10", "label", "1.10"),
        ("prompt_tokens: 64", "prompt_tokens", "64"),
        ("rate: 1\narrivals: Ramp", "arrivals", "ramp"),
    ],
)
def test_values_may_be_spelt_as_people_write_them(tmp_path, line, name, value):
    assert getattr(parse_config(LoadConfig, {}, write(tmp_path, f"version: 1.0\n{line}")), name) == value
