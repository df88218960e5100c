"""What a load test records of the server that it measured."""

from typing import TypedDict

from protos.admin_pb2 import ClusterStatus

WORKER_FIELDS = ("id", "role", "tp", "device", "dtype", "kernels", "weights", "kv_pages_total")


class Server(TypedDict):
    settings: dict[str, str]  # spelt as in a config file of `baton serve`
    workers: list[dict[str, object]]  # These show what Baton chose for the settings that were left to it.


def describe_server(status: ClusterStatus) -> Server:
    return Server(
        settings=dict(sorted(status.settings.items())),
        workers=[{name: getattr(worker, name) for name in WORKER_FIELDS} for worker in status.workers],
    )
