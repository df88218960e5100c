"""Embedding and reranking on real clusters, through both APIs and the commands."""

import json
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from protos.inference_pb2 import EmbedRequest, Prompt, RerankRequest, TokenIds
from tests.end_to_end.test_batch import rows_in, start
from tests.loadgen.batch.jobs import read_rows, write_lines
from tests.support.bare import Bare
from tests.support.embedders import (
    TEXTS,
    assert_close,
    reference_embedding,
    reference_logit,
    tiny_embedder,
    tiny_reranker,
    tokenizer_of,
)
from tests.support.live import BATON, eventually, greedy, survivors


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def embedding_cluster(folder):
    # A test scrapes while a rank is frozen. That is slow, and must end before the watchdog kills the rank.
    with Bare(folder, task="embed", prefill=2, max_queue=64, time_scale=2) as cluster:
        yield cluster


@pytest.fixture
def cluster(embedding_cluster):
    eventually(lambda: len(embedding_cluster.ready_ids("prefill")) == 2)
    yield embedding_cluster
    embedding_cluster.assert_clean()


def post(cluster, route, **body):
    request = urllib.request.Request(cluster.http_url + route, json.dumps(body).encode())
    try:
        with urllib.request.urlopen(request) as response:
            return 200, json.load(response)
    except urllib.error.HTTPError as refusal:
        return refusal.code, json.load(refusal)["error"]


def embed(cluster, inputs, **fields):
    reply = cluster.openai.embeddings.create(model=cluster.model, input=inputs, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return [item.embedding for item in reply.data]


def references(folder, texts=TEXTS):
    return torch.stack([reference_embedding(folder, text) for text in texts])


def test_every_form_of_input_and_output_gives_the_same_vectors(cluster, folder):
    ids, finished = (
        tokenizer_of(folder)(TEXTS)["input_ids"],
        cluster.rise("baton_requests_total", outcome="finished"),
    )
    timed = cluster.rise("baton_stage_seconds_count", stage="prefill")
    found = embed(cluster, TEXTS)  # The SDK asks for base64.
    assert_close(found, references(folder))
    assert finished(len(TEXTS)) == timed() == len(TEXTS)
    assert_close(embed(cluster, ids, encoding_format="float"), found, 1e-7)
    assert embed(cluster, TEXTS[1]) == embed(cluster, ids[1]) == found[1:2]
    inputs = [Prompt(text=TEXTS[0]), *(Prompt(token_ids=TokenIds(ids=each)) for each in ids[1:])]
    reply = cluster.grpc.Embed(EmbedRequest(inputs=inputs))
    assert [list(each.values) for each in reply.embeddings] == found
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    assert_close(
        embed(cluster, TEXTS, dimensions=8), torch.nn.functional.normalize(references(folder)[:, :8])
    )
    assert [(each["role"], each["kv_pages_total"]) for each in cluster.workers()] == [("prefill", 0)] * 2


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": ["a", "b" * 191]}, "192 tokens (--max-model-len), but input[1] has 193"),
        ({"input": [5] * 193}, "192 tokens"),
        ({}, "input is required"),
        ({"input": []}, "must not be empty"),
        ({"input": ["a", ""]}, "input[1] must not be empty"),
        ({"input": [1.5]}, "input must be a string"),
        ({"input": [259]}, "outside the vocabulary"),
        ({"input": [-1]}, "outside the vocabulary"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"input": "a", "dimensions": 73}, "from 1 to 72"),
        ({"input": "a", "dimensions": 0}, "from 1 to 72"),
        ({"input": "a", "encoding_format": "int8"}, "float or base64"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"input": "a", "stream": True}, "stream is not supported"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_cause(cluster, body, words):
    status, error = post(cluster, "/v1/embeddings", **body)
    assert status == 400 and words in error["message"]


def test_truncation_gives_the_vector_of_the_texts_start(cluster, folder):
    expected = references(folder, ["ab" * 95])
    for asked in ({"truncate": True}, {"truncate_prompt_tokens": -1}, {"truncate_prompt_tokens": 999}):
        assert_close(embed(cluster, "ab" * 5000, extra_body=asked), expected)
    request = EmbedRequest(inputs=[Prompt(text="ab" * 5000)])
    assert "192 tokens" in cluster.grpc.Embed.future(request).details()
    request.truncate_prompt_tokens = -1
    assert_close([list(cluster.grpc.Embed(request).embeddings[0].values)], expected)


def test_a_model_refuses_the_tasks_of_other_models(cluster):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    bodies = {
        "completions": {"prompt": "a"},
        "chat/completions": chat,
        "messages": chat,
        "responses": {"input": "a"},
    }
    for route, body in (bodies | {"rerank": {"query": "a", "documents": ["b"]}}).items():
        status, error = post(cluster, f"/v1/{route}", model=cluster.model, **body)
        assert (
            status == 400
            and "is an embedding model" in error["message"]
            and "/v1/embeddings" in error["message"]
        )
    assert cluster.grpc.Complete.future(greedy([1], 1)).code().name == "INVALID_ARGUMENT"


def test_a_call_larger_than_the_queue_survives_a_workers_death(cluster, folder):
    victim, migrations = cluster.workers()[0], cluster.rise("baton_request_migrations_total")
    [rank] = cluster.ranks_of(victim)
    others = cluster.rise("baton_requests_total", outcome="finished")
    with ThreadPoolExecutor() as threads:
        rank.suspend()
        call = threads.submit(embed, cluster, TEXTS * 100)
        assert others(1) and not call.done()
        rank.kill()
        assert_close(call.result(), references(folder).repeat(100, 1))
    assert migrations(1) and not survivors([rank])


def test_a_batch_job_resumes_and_answers_each_row_as_if_it_were_alone(cluster, folder, tmp_path):
    bodies = [{"input": f"{number} " * (1 + number % 9)} for number in range(1500)]
    bodies[3], bodies[7] = {"input": "a" * 500}, {"input": TEXTS}
    bodies[8] |= {"dimensions": 4}
    lines = [{"custom_id": str(n), "url": "/v1/embeddings", "body": body} for n, body in enumerate(bodies)]
    path, out = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    with start(path, out, "--url", cluster.http_url, "--concurrency", 2) as job:
        eventually(lambda: rows_in(out) >= 10)
        job.kill()
    assert rows_in(out) < len(lines)
    assert start(path, out, "--url", cluster.http_url).wait() == 0

    rows = read_rows(out)
    assert [row["line"] for row in rows] == list(range(1, 1501))
    assert [row["line"] for row in rows if row["error"]] == [4] and "input[0]" in rows[3]["error"]["message"]
    assert len({row["response"]["request_id"] for row in rows}) < 1000, "no rows were bundled"
    for number in (7, 8, *range(0, 1500, 50)):
        found, (_, alone) = (
            rows[number]["response"]["body"],
            post(cluster, "/v1/embeddings", **bodies[number]),
        )
        assert (found["data"], found["usage"]["prompt_tokens"]) == (
            alone["data"],
            alone["usage"]["prompt_tokens"],
        )


def test_a_job_for_another_task_stops_before_it_writes_a_row(cluster, tmp_path):
    path = write_lines(tmp_path / "in.jsonl", [{"custom_id": "1", "url": "/v1/completions", "body": {}}])
    command = [*BATON, "batch", path, tmp_path / "out.jsonl", "--url", cluster.http_url]
    job = subprocess.run(command, capture_output=True, text=True)
    assert job.returncode == 1 and "is to embed" in job.stderr and not rows_in(tmp_path / "out.jsonl")


def assert_load_drives(cluster, task, out):
    for url in (cluster.http_url, cluster.grpc_url):
        subprocess.run([*BATON, "load", "--url", url, "--requests", "20", "--out", out], check=True)
        result = json.loads((out / "summary.json").read_text())
        assert (result["config"]["task"], result["requests"], result["failed"]) == (task, 20, 0)
        assert (
            result["prompt_tokens"]
            >= result["workload"]["total_prompt_tokens"]
            > result["output_tokens"]
            == 0
        )
        assert result["stage_ms"]["prefill"]["p50"] and "Prompt tokens/s" in (out / "report.html").read_text()


def test_load_drives_the_endpoint(cluster, tmp_path):
    assert_load_drives(cluster, "embed", tmp_path)


def test_a_reranker_ranks_through_both_apis(tmp_path):
    folder, query, documents = tiny_reranker(tmp_path / "model"), "Who runs?", [*TEXTS, ""]
    scores = [float(reference_logit(folder, query, text).sigmoid()) for text in documents]
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    with Bare(folder, task="rerank") as cluster:
        _, reply = post(cluster, "/v1/rerank", query=query, documents=documents)
        assert [each["index"] for each in reply["results"]] == order
        assert_close([each["relevance_score"] for each in reply["results"]], sorted(scores, reverse=True))
        objects = [{"text": text} for text in documents]
        _, best = post(cluster, "/v2/rerank", query=query, documents=objects, top_n=1, return_documents=True)
        assert best["results"] == [reply["results"][0] | {"document": objects[order[0]]}]
        results = cluster.grpc.Rerank(RerankRequest(query=query, documents=documents, top_n=99)).results
        assert [(each.index, each.relevance_score) for each in results] == [
            tuple(r.values()) for r in reply["results"]
        ]

        status, error = post(cluster, "/v1/rerank", query=query, documents=["a", "ab" * 200])
        assert status == 400 and "documents[1] has 412 tokens with the query" in error["message"]
        _, cut = post(cluster, "/v1/rerank", query=query, documents=["ab" * 200], max_tokens_per_doc=4)
        assert_close(cut["results"][0]["relevance_score"], reference_logit(folder, query, "abab").sigmoid())
        with pytest.raises(openai.BadRequestError, match="is a reranker"):
            embed(cluster, "a")
        assert_load_drives(cluster, "rerank", tmp_path / "load")
        cluster.assert_clean()


def test_a_decoder_embedder_loads_a_prefix_from_a_cache_tier(tmp_path):
    folder = tiny_embedder(tmp_path, "qwen3", ("lasttoken",))
    texts = [f"{letter * 150}?" for letter in "abca"]
    with Bare(folder, task="embed", kv_tokens=208, kv_host_gib=0.01) as cluster:
        replies = [post(cluster, "/v1/embeddings", input=text)[1] for text in texts]
        for text, reply in zip(texts, replies, strict=True):
            assert_close(reply["data"][0]["embedding"], reference_embedding(folder, text, ("lasttoken",)))
        assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [
            0,
            0,
            0,
            144,
        ]
        cluster.assert_clean()


def test_the_autoscaler_sees_an_encoders_work(folder):
    with Bare(folder, task="embed", prefill="0:1", places=1, scale_down_delay=1) as cluster:
        embed(cluster, TEXTS)
        over = time.monotonic() + 3
        while time.monotonic() < over:
            embed(cluster, TEXTS * 20)
        assert [each["to_workers"] for each in cluster.status()["decisions"]] == [1]
        eventually(lambda: not cluster.workers())


def test_a_rollout_moves_to_another_embedding_model_and_to_no_other_kind(folder, tiny_model, tmp_path):
    other = tiny_embedder(tmp_path, "roberta")
    with Bare(folder, task="embed", places=2) as cluster:
        refused = subprocess.run(
            [*BATON, "rollout", tiny_model, "--url", cluster.grpc_url], capture_output=True, text=True
        )
        assert refused.returncode and "an embedding model is needed" in refused.stderr
        assert_close(embed(cluster, TEXTS), references(folder))
        cluster.baton("rollout", str(other))
        assert_close(embed(cluster, TEXTS), references(other))
