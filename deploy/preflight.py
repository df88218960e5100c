"""Everything that can be refused before Ray starts, cheapest first."""

import errno
import socket
import sys
from dataclasses import replace

from cluster.errors import SetupError
from cluster.hub import fetch_model
from cluster.memory import check_host_memory
from cluster.model_spec import read_model_spec
from cluster.settings import Settings, flag
from cluster.sharding import shards_of
from deploy.devices import Devices, choose_devices, local_gpu_count


def prepare(settings: Settings) -> tuple[Settings, Devices, int]:
    """Returns the settings with the model as a downloaded folder, the devices, and the number of GPUs."""
    for name in ("http_port", "grpc_port"):
        _claim_port(settings.host, getattr(settings, name), flag(name))
    spec = read_model_spec(fetch_model(settings.model, weights=False))
    settings.context_limit(spec.max_positions)
    for tp in set(settings.worker_tps):
        shards_of(spec, tp)
    gpus = local_gpu_count(settings)
    devices = choose_devices(settings, gpus)
    if not devices.cuda:
        check_host_memory(spec, settings.dtype, settings.worker_tps, settings.kv_tokens)
    folder = fetch_model(settings.model, weights=True).resolve()
    return replace(settings, model=str(folder), served_model_name=settings.model_name), devices, gpus


def _claim_port(host: str, port: int, option: str) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
        if sys.platform == "linux":
            # Bound but not listening, for this process's life: the router may still take the port, while
            # Ray's many sockets on ports of the system's choice may not.
            claim = socket.socket(family)
            claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            claim.bind((host, port))
            claim.detach()
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        advice = (
            f"choose another with {option}"
            if error.errno in (errno.EADDRINUSE, errno.EACCES)
            else "check --host"
        )
        raise SetupError(f"cannot listen on port {port} of {host}: {cause}; {advice}") from None
