"""An application with no ports of its own, behind Ray Serve's HTTP and gRPC proxies."""

import urllib.request

from protos.inference_pb2 import TokenizeRequest
from tests.support.checkpoints import reference_tokens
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
