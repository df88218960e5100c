import traceback

import pytest

from cluster.config.file import read_config
from cluster.config.parsing import parse_settings
from cluster.config.settings import DECLARATIONS, Settings
from cluster.errors import SetupError


def from_file(tmp_path, content):
    path = tmp_path / "baton.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_settings(read_config(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = "# mine\r\nformat_version: 1\r\nprefill: 2\r\ndecode-tp: 2\r\nmax_model_len: 64\r\nkv_tokens:\r\n"
    settings = from_file(tmp_path, text.encode(encoding))
    assert settings == Settings(prefill=2, decode_tp=2, max_model_len=64)
    assert settings.worker_tps == [1, 1, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("decod: 2", "did you mean 'decode'"),
        ("decode: 2\ndecode: 3", "line 2 repeats the key 'decode'"),
        ("max-queue: 2\nmax_queue: 3", "given twice"),
        ("decode: 4:1", "--decode must be a whole number from 1 to 1024, or MIN:MAX such as 0:4, not '4:1'"),
        ("prefill: 0:0", "--prefill must be"),
        ("prefix_cache: 1", "true or false"),
        ("tls_key: key.pem", "go together"),
        ("decode: 010", "not '010'"),
        ("api_key: #abc", "line 1 has an empty api_key"),
        ("api_key: 12345", "quote it"),
        ("api_key: a b", "no spaces"),
        ("decode: 0", "--decode must be"),
        ("tp: true", "--tp must be"),
        ("dtype: int8", "--dtype must be auto or float32"),
        ("quantization: gguf", "--quantization must be fp8, int8 or int4"),
        ("disaggregate: never", "--disaggregate must be auto or always"),
        ("colocated: 1\nprefill: 2", "cannot go with --prefill"),
        ("workers: 3\ndecode_tp: 2", "--workers replaces the two pools, so it cannot go with --decode-tp"),
        ("workers: 3\ncolocated: 2", "give only one"),
        ("kv_host_gib: -1", "--kv-host-gib must be a number of GiB"),
        ("kv_disk_gib: 4", "name a folder"),
        ("kv_disk: kv\nprefix_cache: false", "--kv-disk is a tier .* cannot go with --no-prefix-cache"),
        ("batching: static", "add --colocated 1"),
        ("http_port: 9000", "both 9000"),
        ("grpc_port: 70000", "at most 65535"),
        ("kv_tokens: 3", "at least one page"),
        (
            "assist-tokens: 8\nlocal_prefill_tokens: 8",
            "given twice, as 'assist-tokens' and as 'local_prefill_tokens'",
        ),
        ("asist_tokens: 8", "did you mean 'local_prefill_tokens'"),
        ("decode: 1.5", "--decode must be a whole number"),
        ("decode: true", "--decode must be a whole number"),
        ("tp: two", "--tp must be a whole number from 1 up, not 'two'"),
        ("tp: 2k", "--tp must be a whole number from 1 up, not '2k'"),
        ("tp: 010", "not '010'"),
        ("max_model_len: 32kb", "such as 32000, 32k or 32K"),
        ("max_model_len: 1.0001k", "not '1.0001k'"),
        ("max_model_len: '32.000'", "not '32.000'"),
        ("worker_wait: 'nan'", "--worker-wait must be from 0 to 3600 seconds"),
        ("API-KEY: #abc", "line 1 has an empty API-KEY"),
        ("allowed_origins: app.example.com", "--allowed-origins must be . or a list of origins"),
        ("allowed_origins: [https://app.example.com/]", "with no path"),
        ("allowed_origins: '[*]'", "--allowed-origins must be"),
        ("no_prefix_cache: false", "unknown setting"),
        ("format_version: '2'", "this release reads 1"),
        ("tp: 2.0", "--tp must be a whole number"),
        ("threads: 0", "--threads must be a whole number from 1 up, not 0"),
        ("worker_wait: 3601", "--worker-wait must be from 0 to 3600 seconds"),
        ("worker_wait: .nan", "--worker-wait must be from 0 to 3600 seconds"),
        ("worker_wait: true", "--worker-wait must be from 0 to 3600 seconds"),
        ("host: ''", "--host must be text that is not empty"),
        ("api_key: ''", "--api-key must be printable"),
        ('api_key: "abc\\n"', "--api-key must be printable"),
        ("max_batch_size: 9\nmax_step_tokens: 8", "must be at least --max-batch-size"),
        ("batch_wait: 1", "no meaning with --batching continuous"),
        ("format_version: 2", "this release reads 1"),
        ("- decode", "lines such as"),
        ("decode: [", "cannot read"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, cause):
    with pytest.raises(SetupError, match=cause):
        from_file(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('format_version: "1"', {}),
        ("Format-Version: 1.0", {}),
        ("device: CPU", {"device": "cpu"}),
        ("Quantization: FP8\ndtype: BF16", {"quantization": "fp8", "dtype": "bfloat16"}),
        (
            "tp: '2'\nworker_wait: '0.5'\nprefix_cache: 'False'",
            {"tp": 2, "worker_wait": 0.5, "prefix_cache": False},
        ),
        ("kv_tokens: 1M\nmax_model_len: 25.6k", {"kv_tokens": 2**20, "max_model_len": 25600}),
        ("max_model_len: -1", {}),
        ("model: Org/Half\nserved_model_name: '7'", {"model": "Org/Half", "served_model_name": "7"}),
        (
            "allowed_origins: [http://a.test, 'http://[::1]:3000']",
            {"allowed_origins": ("http://a.test", "http://[::1]:3000")},
        ),
        (
            "allowed_origins: http://a.test, https://b.test",
            {"allowed_origins": ("http://a.test", "https://b.test")},
        ),
    ],
)
def test_case_and_quotes_do_not_change_a_value(tmp_path, text, expected):
    assert from_file(tmp_path, text) == Settings(**expected)


def test_pool_bounds_are_not_read_as_minutes_and_seconds(tmp_path):
    assert from_file(tmp_path, "prefill: 0:2\ndecode: 1:4").bounds == {"prefill": (0, 2), "decode": (1, 4)}
    assert Settings(colocated="3").bounds == {"colocated": (3, 3)}


def test_the_api_key_is_never_shown(tmp_path):
    assert "hunter2" not in repr(Settings(api_key="hunter2"))
    for key in (31337, "31337 x", ["31337"]):
        with pytest.raises(SetupError, match="--api-key") as raised:
            parse_settings({"api_key": key})
        assert "31337" not in "".join(traceback.format_exception(raised.value))
    with pytest.raises(SetupError, match="line 1") as raised:
        from_file(tmp_path, "api_key: hunter2: x")
    assert "hunter2" not in str(raised.value)


def test_a_step_always_has_room_for_a_token_of_every_sequence():
    assert Settings(max_batch_size=512).step_size(on_gpu=False) == (512, 1024)
    assert Settings(max_step_tokens=8).step_size(on_gpu=False) == (8, 8)


@pytest.mark.parametrize("key", ["local_prefill_tokens", "assist_tokens", "assist-tokens"])
def test_a_renamed_setting_keeps_its_old_keys(tmp_path, key):
    assert from_file(tmp_path, f"{key}: 8") == Settings(local_prefill_tokens=8)


def test_every_default_is_within_its_own_range():
    assert parse_settings({name: declared.default for name, declared in DECLARATIONS.items()}) == Settings()


def test_a_rank_gets_the_same_settings_from_json():
    settings = parse_settings(
        {"decode": "1:4", "prefill": 2, "worker-wait": 3, "prefix_cache": False, "allowed_origins": "*"}
    )
    assert Settings.from_json(settings.to_json()) == settings


@pytest.mark.parametrize(
    ("settings", "pages"),
    [(Settings(), 100), (Settings(prefix_cache=False), 0), (Settings(colocated=1, batching="static"), 0)],
)
def test_the_prefix_cache_is_off_by_its_flag_and_for_the_padded_baselines(settings, pages):
    assert settings.cache_pages(100, page_bytes=1024, on_gpu=False) == pages
    assert settings.caches_prefixes == bool(pages)


def test_speculation_is_on_unless_it_is_turned_off_or_the_batching_is_a_baseline(tmp_path):
    assert (Settings().speculation, Settings().draft) == ("ngram", None)
    assert from_file(tmp_path, "speculate: off").speculation == "off"
    assert from_file(tmp_path, "speculate: Org/Small").draft == "Org/Small"
    assert Settings(colocated=1, batching="static").speculation == "off"
    with pytest.raises(SetupError, match=r"--batching static .* --speculate"):
        Settings(colocated=1, batching="static", speculate="ngram")
