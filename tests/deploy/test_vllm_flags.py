"""Command lines and config files that were written for `vllm serve`."""

import shlex

import pytest
from typer.testing import CliRunner

from cluster.config.settings import DECLARATIONS, Settings, flag
from cluster.config.vllm import VLLM_SETTINGS
from cluster.errors import SetupError
from deploy.cli import serve
from deploy.cli.main import app


@pytest.fixture
def run(monkeypatch):
    """Runs `baton serve` up to the start of Ray. Gives the settings, or else Typer's result."""
    started = []
    monkeypatch.delenv("BATON_API_KEY", raising=False)
    monkeypatch.setattr(serve, "on_stop_signals", lambda _: None)
    monkeypatch.setattr(serve, "_start_ray", lambda settings, _: started.append(settings))

    def run(line):
        run.result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        return started.pop() if started else run.result

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "m --tensor-parallel-size 4 --port 8001 --max-num-seqs 32",
            {"tp": 4, "http_port": 8001, "max_batch_size": 32},
        ),
        ("--model m -tp=2 -q FP8 --dtype half", {"tp": 2, "quantization": "fp8", "dtype": "float16"}),
        (
            "m --max-model-len 32k --max_num_batched_tokens=8K",
            {"max_model_len": 32000, "max_step_tokens": 8192},
        ),
        ("--max-model-len -1 m --no-enable-prefix-caching", {"prefix_cache": False}),
        (
            "m --kv-cache-dtype fp8_e4m3 --tokenizer org/other_one",
            {"kv_cache_dtype": "fp8", "tokenizer": "org/other_one"},
        ),
        ("m --ssl-certfile c.pem --ssl-keyfile k.pem", {"tls_cert": "c.pem", "tls_key": "k.pem"}),
        ("""m --allowed-origins '["*"]' --allowed-headers '["*"]'""", {"allowed_origins": ("*",)}),
        ("m --served-model-name a b c --tp 1", {"served_model_name": "a", "model_aliases": ("b", "c")}),
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("--api-key --enforce_eager=x -- m", {"api_key": "--enforce_eager=x"}),
        ("--seed 0 --trust-remote-code m -O3 -cc.level 3 --cuda-graph-sizes 1 2 --no-enable-lora", {}),
        ("m --enable-request-id-headers --disable-frontend-multiprocessing --response-role assistant", {}),
    ],
)
def test_vllms_spellings_reach_the_settings(run, line, expected):
    assert run(line) == Settings(model="m", **expected)


def test_a_flag_that_has_no_effect_says_so_once(run, caplog):
    line = "m --enable-auto-tool-choice --tool-call-parser hermes -pp 1 --quantization awq"
    assert run(line) == Settings(model="m")
    assert [message.partition(" has no effect: ")[0] for message in caplog.messages] == [
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "--pipeline-parallel-size",
        "--quantization awq",
    ]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("m --pipeline-parallel-size 2", "--pipeline-parallel-size: use --tp"),
        ("m -dp 4", "use --colocated N"),
        ("m --enable-lora", "merge the adapter"),
        ("m --kv-transfer-config '{}'", "use --prefill and --decode"),
        ("m --hf-overrides.rope_theta 5", "config.json has the change"),
        ("m --generation-config vllm", "set the others in each request"),
        ("m --hf-token hunter2", "set HF_TOKEN"),
        ("m --api-key one hunter2", "give more to --api-keys"),
        ("m --enable-sleep-mode", "use `baton scale`"),
        ("m --tool-call-parser --tp 2", "--tool-call-parser needs a value"),
        ("m --tp 2 --tensor-parallel-size 2", "given twice"),
    ],
)
def test_the_rest_say_what_to_use_instead(run, line, advice):
    with pytest.raises(SetupError, match=advice) as raised:
        run(line)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("line", ["m --no-such-flag", "m --tp", "m --model n"])
def test_a_line_that_vllm_would_refuse_is_still_refused(run, line):
    assert run(line).exit_code == 2


def test_a_bare_command_and_its_help_still_work(run):
    assert run("") == Settings()
    assert "Start a cluster" in run("m --help").output


def test_vllms_config_file_is_read(run, tmp_path, caplog):
    (path := tmp_path / "vllm.yaml").write_text(
        "model: m\nport: 6379\ntensor-parallel-size: 2\nmax-model-len: 4K\nserved-model-name: [a, b]\n"
        "no-enable-prefix-caching: true\nseed: 0\nallowed-methods: ['*']\nenable-lora: false\n"
    )
    assert run(f"--config {path} --tp 4") == Settings(
        model="m",
        http_port=6379,
        tp=4,
        max_model_len=4096,
        served_model_name="a",
        model_aliases=("b",),
        prefix_cache=False,
    )
    assert len(caplog.messages) == 3


def test_vllms_key_in_the_environment_is_not_ignored_in_silence(run, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    assert run("m").api_key is None
    assert "Set BATON_API_KEY" in run.result.output


def test_the_advice_names_only_flags_that_baton_has():
    words = {
        word.strip(",") for known in VLLM_SETTINGS.values() for word in known.advice.split("`")[0].split()
    }
    assert {word for word in words if word.startswith("--")} <= set(map(flag, DECLARATIONS))
    assert VLLM_SETTINGS.keys().isdisjoint(DECLARATIONS)
