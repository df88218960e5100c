"""The host and disk tiers on real workers."""

import json
import os
import random
from pathlib import Path

import pytest

from cluster.config.settings import GIB, PAGE_SIZE
from tests.end_to_end.test_prefix_cache import KV_BYTES_PER_TOKEN
from tests.support.any_model import any_checkpoint
from tests.support.bare import Bare
from tests.support.checkpoints import is_reference_answer, tiny_checkpoint
from tests.support.live import greedy, tokens_of
from tests.support.runner_driver import random_prompts
from tests.workers.tiers.rig import ideal_hits

long = pytest.mark.long
LOADED = "baton_tier_loaded_tokens_total"


def cached_tokens(cluster, folder, prompt, salt=""):
    response = cluster.grpc.Complete(greedy(prompt, 6, salt))
    assert is_reference_answer(folder, prompt, list(response.token_ids))
    cluster.assert_clean()
    return response.usage.cached_tokens


@pytest.mark.parametrize(
    ("model_type", "first_tp", "later_tp"),
    [
        ("qwen3_5_moe", 2, 1),
        pytest.param("llama", 4, 2, marks=long),
        pytest.param("gemma4", 1, 2, marks=long),
        pytest.param("deepseek_v3", 2, 3, marks=long),
        pytest.param("mistral", 1, 2, marks=long),
    ],
)
def test_a_prefix_comes_from_host_memory_and_after_a_restart_from_disk(
    tmp_path, model_type, first_tp, later_tp
):
    folder = any_checkpoint(tmp_path / "model", model_type, max_position_embeddings=512)
    common = {"kv_tokens": 256, "max_step_tokens": 64, "kv_disk": str(tmp_path / "kv")}
    prompt, *others = random_prompts(*[205] * (30 if model_type == "mistral" else 4))
    with Bare(folder, colocated=1, tp=first_tp, kv_host_gib=0.05, **common) as bare:
        assert [cached_tokens(bare, folder, each) for each in (prompt, *others)] == [0] * (1 + len(others))
        loaded = bare.rise(LOADED, tier="host")
        assert cached_tokens(bare, folder, prompt) == 192 and loaded(awaiting=1) > 0
    with Bare(folder, tp=later_tp, disaggregate="always", **common) as bare:
        loaded = bare.rise(LOADED, tier="disk")
        assert cached_tokens(bare, folder, prompt) == 192 and loaded(awaiting=384) == 384  # by both workers
        assert cached_tokens(bare, folder, prompt, "another tenant") == 0
        for path in (tmp_path / "kv").rglob("*"):
            if path.is_file():
                path.write_bytes(random.Random(0).randbytes(path.stat().st_size))
        assert cached_tokens(bare, folder, others[0]) == 0


@long
@pytest.mark.parametrize(
    "change", [{"quantization": "int8"}, {"kv_cache_dtype": "fp8"}, {"dtype": "float16"}, {}]
)
def test_other_weights_or_types_share_nothing(tmp_path, change):
    folder, [prompt] = tiny_checkpoint(tmp_path / "model"), random_prompts(100)
    with Bare(folder, colocated=1, kv_disk=str(tmp_path / "kv")) as bare:
        cached_tokens(bare, folder, prompt)
    if not change:
        any_checkpoint(folder, "llama", seed=1)
    for expected in (0, 96):
        with Bare(folder, colocated=1, kv_disk=str(tmp_path / "kv"), **change) as bare:
            assert bare.grpc.Complete(greedy(prompt, 2)).usage.cached_tokens == expected
            bare.assert_clean()


@long
def test_a_stream_whose_worker_died_resumes_from_disk(tmp_path, long_context_model):
    [prompt], shape = random_prompts(600), {"decode": 2, "kv_disk": str(tmp_path), "speculate": "off"}
    with Bare(long_context_model, **shape) as bare:
        stream, begun, worker = bare.begin_decoding(greedy(prompt, 2000))
        while len(begun) < 400:
            begun += next(stream).token_ids
        (heir,) = bare.ready_ids("decode") - {worker["id"]}
        loaded = bare.rise(LOADED, tier="disk")
        bare.ranks_of(worker)[0].kill()
        assert is_reference_answer(long_context_model, prompt, begun + tokens_of(stream))
        assert loaded(awaiting=950) >= 950 and heir in bare.ready_ids("decode")
        bare.assert_clean()


@long
@pytest.mark.skipif(
    "MOONCAKE_TRACE" not in os.environ, reason="MOONCAKE_TRACE must name conversation_trace.jsonl"
)
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_replay_of_mooncake_hits_as_often_as_an_ideal_lru(tmp_path, tier):
    """Each block of 512 tokens becomes one page. With `-s`, it prints the hit rates."""
    rows = map(json.loads, Path(os.environ["MOONCAKE_TRACE"]).read_text().splitlines()[:3000])
    prompts = [
        [
            *(
                token
                for block in row["hash_ids"]
                for token in random.Random(block).choices(range(256), k=PAGE_SIZE)
            ),
            0,
        ]
        for row in rows
    ]
    # With the usual tiny MLP, computing a prefix would be quicker than loading it.
    model = tiny_checkpoint(tmp_path / "model", max_position_embeddings=8192, intermediate_size=4096)
    device, size = 32_768, 262_144
    # A page of this model is so small that its file's header takes half as much again.
    gib = size * KV_BYTES_PER_TOKEN / GIB
    tiers = {"kv_host_gib": gib} if tier == "host" else {"kv_disk": str(tmp_path), "kv_disk_gib": 1.5 * gib}
    with Bare(model, colocated=1, kv_tokens=device, **tiers) as bare:
        hits = sum(bare.grpc.Complete(greedy(prompt, 1)).usage.cached_tokens for prompt in prompts)
    total, alone, ideal = (
        sum(map(len, prompts)),
        *(ideal_hits(prompts, n // PAGE_SIZE, PAGE_SIZE) for n in (device, device + size)),
    )
    print(f"{tier}: {hits / total:.1%}; ideal {ideal / total:.1%}; ideal with no tier {alone / total:.1%}")
    assert hits >= 0.9 * ideal > 2 * alone
