"""The process that holds the Ray behind `Declared`, which calls the methods of `Driver` by name."""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from deploy.ray.start import embedded_ray


class Driver:
    """Ray reads its environment on import, so nothing imports it before `embedded_ray` has."""

    def __init__(self):
        from ray import serve

        self._serve = serve

    def start_serve(self, http_port, grpc_port):
        servicers = ["protos.inference_pb2_grpc.add_InferenceServicer_to_server"]
        self._serve.start(
            http_options={"host": "127.0.0.1", "port": http_port},
            grpc_options={"port": grpc_port, "grpc_servicer_functions": servicers},
        )

    def deploy(self, config):
        from ray.serve.context import _get_global_client
        from ray.serve.schema import ServeDeploySchema

        _get_global_client().deploy_apps(ServeDeploySchema(**config))

    def run(self, name, arguments):
        from deploy.app import build

        self._serve.run(build(arguments), name=name)

    def delete(self, name):
        self._serve.delete(name, _blocking=False)

    def failure(self):
        """Serve stops trying after a few failed starts, and says so only in its status."""
        return "\n".join(
            part.message
            for application in self._serve.status().applications.values()
            if application.status == "DEPLOY_FAILED"
            for part in (application, *application.deployments.values())
        )


def serve_calls(connection):
    driver = Driver()
    with suppress(EOFError):
        while True:
            name, arguments = connection.recv()
            connection.send(getattr(driver, name)(*arguments))


if __name__ == "__main__":
    fd, gpus = map(int, sys.argv[1:])
    with embedded_ray(processes=gpus, gpus=gpus):
        serve_calls(Connection(fd))
