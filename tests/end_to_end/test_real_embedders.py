"""Real embedding models and a reranker under `baton serve`, against sentence-transformers itself."""

import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cluster.model.hub import fetch_model
from protos.inference_pb2 import EmbedRequest, Prompt, RerankRequest
from tests.end_to_end.declared import until
from tests.end_to_end.test_benchmarks import bench
from tests.end_to_end.test_embeddings import embed, post
from tests.support.bare import Bare
from tests.support.embedders import amend, assert_close, tiny_embedder
from tests.support.live import Live, concurrently
from tests.support.other_python import python_with

pytestmark = pytest.mark.long

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = (Path(__file__).parents[2] / "docs/guide.md").read_text().split()
ODD_TEXTS = [" ", "  Padded\n", "[SEP] <pad> </s> [PAD]", "Ünïcödé 漢字 🚀", "x" * 300, " ".join(WORDS * 2)]
TEXTS = ODD_TEXTS + [" ".join(random.Random(n).sample(WORDS, 1 + n * n // 8)) for n in range(30)]
QUERY, CUT, TOLERANCE = "How do I serve a model?", {"truncate_prompt_tokens": -1}, 1e-4


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return python_with(tmp_path_factory.mktemp("reference"), ["sentence-transformers"])


@pytest.fixture(scope="module")
def reference(python):
    def run(model, **job):
        jobs = json.dumps([{"model": str(model), "texts": TEXTS, **job}])
        script = Path(__file__).parents[1] / "support/with_sentence_transformers.py"
        return json.loads(
            subprocess.check_output([python, "-P", script], input=jobs, text=True).splitlines()[-1]
        )[0]

    return run


def assert_embeds(cluster, expected):
    over_grpc = cluster.grpc.Embed(EmbedRequest(inputs=[Prompt(text=text) for text in TEXTS], **CUT))
    for found in (
        embed(cluster, TEXTS, extra_body=CUT),
        [embed(cluster, text, extra_body=CUT)[0] for text in TEXTS],
        concurrently(lambda text: embed(cluster, text, extra_body=CUT)[0], TEXTS),
        [list(each.values) for each in over_grpc.embeddings],
    ):
        assert_close(found, expected, TOLERANCE)
    cluster.assert_clean()


@pytest.mark.parametrize(
    "model",
    [
        *(MINI_LM, "intfloat/e5-small-v2", "sentence-transformers/all-distilroberta-v1"),
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_a_real_model_equals_sentence_transformers(model, reference):
    expected = reference(fetch_model(model, weights=True))
    with Live(model, "--dtype", "float32") as cluster:
        assert_embeds(cluster, expected)


def test_a_real_reranker_equals_sentence_transformers_also_as_that_saves_it(reference, tmp_path):
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = reference(fetch_model(model, weights=True), query=QUERY, saved_as=str(tmp_path))
    for start in (lambda: Live(model, "--dtype", "float32"), lambda: Bare(tmp_path, task="rerank")):
        with start() as cluster:
            body = {"query": QUERY, "documents": TEXTS, **CUT}
            over_sdk = cluster.openai.post("/rerank", body=body, cast_to=object)["results"]
            over_grpc = cluster.grpc.Rerank(RerankRequest(**body)).results
            alone = [
                post(cluster, "/v1/rerank", **body | {"documents": [text]})[1]["results"][0] for text in TEXTS
            ]
            for found in (
                {each["index"]: each["relevance_score"] for each in over_sdk},
                {each.index: each.relevance_score for each in over_grpc},
                [each["relevance_score"] for each in alone],
            ):
                assert_close([found[index] for index in range(len(TEXTS))], expected, TOLERANCE)


@pytest.mark.parametrize(
    ("model_type", "modes"), [("qwen3", ("lasttoken",)), ("xlm-roberta", ("max", "cls"))]
)
def test_other_kinds_equal_sentence_transformers_also_as_that_saves_them(
    model_type, modes, reference, tmp_path
):
    folder = tiny_embedder(tmp_path / "old", model_type, modes)
    shared = {"prompts": {"query": "Find: "}, "default_prompt_name": "query", "truncate_dim": 40}
    amend(folder / "config_sentence_transformers.json", **shared)
    expected = reference(folder, saved_as=str(tmp_path / "new"))
    for each in ("old", "new"):
        with Bare(tmp_path / each, task="embed") as cluster:
            assert_embeds(cluster, expected)


def test_the_pool_grows_under_load_replaces_a_killed_worker_and_shrinks_again():
    flags = "--prefill", "1:2", "--scale-up-delay", 1, "--scale-down-delay", 5, "--dtype", "float32"
    with Live(MINI_LM, *flags) as cluster, ThreadPoolExecutor() as threads:
        expected, over = embed(cluster, TEXTS, extra_body=CUT), []

        def keep_busy():
            while not over:
                assert embed(cluster, TEXTS * 4, extra_body=CUT) == expected * 4

        clients = [threads.submit(keep_busy) for _ in range(3)]
        try:
            until(lambda: len(cluster.ready_ids("prefill")) == 2)
            victim = until(lambda: next((each for each in cluster.workers() if each["running"]), None))
            cluster.ranks_of(victim)[0].kill()
            until(lambda: len(cluster.ready_ids("prefill") - {victim["id"]}) == 2)
        finally:
            over.append(True)
        for client in clients:
            client.result()
        assert cluster.metric("baton_request_migrations_total")
        until(lambda: len(cluster.workers()) == 1)
        cluster.assert_clean()


def test_bench_embeddings(python, tmp_path):
    sizes = "--texts", 40, "--single-texts", 8, "--clients", 4, "--pairs", 2
    results = bench("embeddings", tmp_path, "--python", python, "--serve-flags", "--dtype float32", *sizes)
    assert 0 < results["largest_difference"] < TOLERANCE
    for way, ratio in results["ratios"].items():
        pairs = zip(results[way]["Baton"], results[way]["sentence-transformers"], strict=True)
        assert [ratio["lowest"], ratio["highest"]] == sorted(ours / theirs for ours, theirs in pairs)
