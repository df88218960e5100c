"""An application with no ports of its own, behind Ray Serve's HTTP and gRPC proxies."""

import urllib.request

from protos.inference_pb2 import EmbedRequest, Prompt, TokenizeRequest
from tests.support.checkpoints import reference_tokens
from tests.support.embedders import assert_close, reference_embedding, tiny_embedder
from tests.support.live import greedy


def test_the_application_answers_through_serves_own_proxies(declared_cluster, tiny_model):
    expected = reference_tokens(tiny_model, [1, 2, 3], 8)
    with declared_cluster.second_application(model=str(tiny_model), dtype="float32", device="cpu") as proxies:
        assert proxies.over_http([1, 2, 3], 8) == expected
        assert proxies.model == str(tiny_model)
        assert proxies.over_grpc([1, 2, 3], 8) == expected
        assert list(proxies.grpc.Complete(greedy([1, 2, 3], 8)).token_ids) == expected
        assert proxies.grpc.Complete.future(greedy([1], 8, temperature=-1)).code().name == "INVALID_ARGUMENT"
        assert (
            proxies.grpc.Tokenize.future(TokenizeRequest(prompt="a" * 2**23)).code().name
            == "RESOURCE_EXHAUSTED"
        )
        request = urllib.request.Request(f"{proxies.http_url}/v1/models", headers={"X-Request-Id": "mine"})
        with urllib.request.urlopen(request) as response:
            assert response.headers.get_all("X-Request-Id") == ["mine"]


def test_an_embedding_model_is_recognised_and_wakes_its_only_pool(declared_cluster, tmp_path):
    folder = tiny_embedder(tmp_path)
    arguments = {"model": str(folder), "dtype": "float32", "device": "cpu", "prefill": "0:1"}
    with declared_cluster.second_application(**arguments) as proxies:
        assert [(pool["role"], pool["target_workers"]) for pool in proxies.status()["pools"]] == [
            ("prefill", 0)
        ]
        [found] = proxies.grpc.Embed(EmbedRequest(inputs=[Prompt(text="Relay")])).embeddings
        assert_close(list(found.values), reference_embedding(folder, "Relay"))
        assert (
            proxies.openai.embeddings.create(model=proxies.model, input="Relay").data[0].embedding
            == found.values
        )
