"""Deploys the application as `serve run` would, and prints its answers. Ray needs a process of its own."""

import json
import sys

import grpc
import openai

from deploy.ray.start import embedded_ray
from loadgen.clients.local_cluster import free_ports
from protos.inference_pb2_grpc import InferenceStub
from tests.support.live import greedy


def answers(model):
    from ray import serve

    from deploy.app import build

    http_port, grpc_port = free_ports(2)
    servicers = ["protos.inference_pb2_grpc.add_InferenceServicer_to_server"]
    serve.start(
        http_options={"host": "127.0.0.1", "port": http_port},
        grpc_options={"port": grpc_port, "grpc_servicer_functions": servicers},
    )
    serve.run(build({"model": model, "dtype": "float32", "device": "cpu"}))

    client = openai.OpenAI(base_url=f"http://127.0.0.1:{http_port}/v1", api_key="unused")
    extras = {"ignore_eos": True, "return_token_ids": True}
    chunks = client.completions.create(
        model=model, prompt=[1, 2, 3], max_tokens=8, temperature=0, stream=True, extra_body=extras
    )
    stub = InferenceStub(grpc.insecure_channel(f"127.0.0.1:{grpc_port}"))
    return {
        "http": [token for chunk in chunks for token in chunk.choices[0].token_ids],
        "stream": [token for message in stub.Generate(greedy([1, 2, 3], 8)) for token in message.token_ids],
        "unary": list(stub.Complete(greedy([1, 2, 3], 8)).token_ids),
        "bad": stub.Complete.future(greedy([1], 8, temperature=-1)).code().name,
    }


if __name__ == "__main__":
    with embedded_ray(processes=6, gpus=0):
        result = answers(sys.argv[1])
    print(json.dumps(result))
