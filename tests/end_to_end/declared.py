"""A cluster deployed from a Serve config, as by `serve deploy`, on a Ray that declares a few GPUs.

The workers compute on the CPU, but each asks Ray for a GPU, so that they can run out. Run as a module,
this is the process that holds Ray: each line of its input is a config to deploy.
"""

import json
import subprocess
import sys

from deploy.local.preflight import claim_port
from deploy.ray.start import embedded_ray
from loadgen.clients.local_cluster import free_ports
from tests.support.live import Client

GPUS = 4


class Declared(Client):
    def __init__(self, **arguments):
        http_port, grpc_port = free_ports(2)
        for port in (http_port, grpc_port):  # Or Ray, which opens dozens first, might take one.
            claim_port("127.0.0.1", port, "free_ports")
        self.http_url, self.grpc_url = f"http://127.0.0.1:{http_port}", f"grpc://127.0.0.1:{grpc_port}"
        self._arguments = {"device": "cpu", "http_port": http_port, "grpc_port": grpc_port, **arguments}

    def __enter__(self):
        self.process = subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, text=True)
        self.deploy()
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=60)

    def deploy(self, **sizes):
        one_gpu = {"num_cpus": 0, "num_gpus": 1}
        deployments = [
            {"name": "control-plane", "user_config": sizes},
            *({"name": role, "ray_actor_options": one_gpu} for role in ("prefill", "decode")),
        ]
        application = {"import_path": "deploy.app:build", "args": self._arguments, "deployments": deployments}
        print(json.dumps({"applications": [application]}), file=self.process.stdin, flush=True)


def deploy_each(lines):
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    serve.start(proxy_location="Disabled")
    for line in lines:
        _get_global_client().deploy_apps(ServeDeploySchema(**json.loads(line)))


if __name__ == "__main__":
    with embedded_ray(processes=GPUS, gpus=GPUS):
        deploy_each(sys.stdin)
