"""The checks that run before Ray starts, cheapest first, so that a mistake is reported quickly."""

import errno
import re
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cluster.config.settings import Settings, flag
from cluster.errors import SetupError
from cluster.model.hub import fetch_draft, fetch_model, fetch_tokenizer
from cluster.rpc import host_of
from deploy.model_check import check_model, with_task
from deploy.ray.devices import Devices, choose_devices, local_gpus, with_default_pools
from deploy.ray.interfaces import address_on
from router.api.listeners import Tls
from router.inputs.template import read_template
from workers.kv_cache.tiers.files import private_folder

CONNECT_TIMEOUT_S = 5


def prepare(settings: Settings, warn: Callable[[str], None]) -> tuple[Settings, Devices, int]:
    """Returns the settings with the model as a downloaded folder, the devices, and the number of GPUs."""
    settings = _check_for_any_cluster(settings)
    if settings.kv_disk:
        private_folder(Path(settings.kv_disk))
    gpus = _usable_gpus(settings, warn)
    settings = with_default_pools(with_task(settings), gpus)
    devices = choose_devices(settings, gpus)
    check_model(settings, in_host_memory=not devices.cuda)
    if settings.tokenizer:
        settings = replace(settings, tokenizer=str(fetch_tokenizer(settings.tokenizer).resolve()))
    if settings.draft:
        settings = replace(settings, speculate=str(fetch_draft(settings.draft, weights=True).resolve()))
    folder = fetch_model(settings.model, weights=True, revision=settings.revision).resolve()
    settings = replace(settings, model=str(folder), revision=None, served_model_name=settings.model_name)
    return settings, devices, gpus


def prepare_to_join(settings: Settings, ray_address: str) -> Settings:
    """Each node fetches a model id for itself, while a folder must be at the same path on all of them.

    This node may have no GPU, so a worker checks the driver of its own node before it fetches the model.
    """
    _check_reachable(ray_address)
    settings = with_task(_check_for_any_cluster(settings))
    check_model(settings, in_host_memory=False)
    if settings.tokenizer:
        fetch_tokenizer(settings.tokenizer)
        if Path(folder := _absolute(settings.tokenizer)).is_dir():
            settings = replace(settings, tokenizer=folder)
    if settings.draft and Path(folder := _absolute(settings.draft)).is_dir():
        settings = replace(settings, speculate=folder)
    if Path(folder := _absolute(settings.model)).is_dir():
        return replace(settings, model=folder, served_model_name=settings.model_name)
    return settings


def _usable_gpus(settings: Settings, warn: Callable[[str], None]) -> int:
    """With `--device auto`, GPUs that torch would not even try to use leave the workers on the CPU."""
    gpus = local_gpus(settings)
    if gpus.problem and (gpus.count or settings.device == "cuda"):
        raise SetupError(gpus.problem)
    if gpus.problem:
        warn(f"The workers will run on the CPU, because {gpus.problem}")
    return gpus.count


def _check_for_any_cluster(settings: Settings) -> Settings:
    for name in ("http_port", "grpc_port"):
        claim_port(settings.host, getattr(settings, name), flag(name))
    if settings.interface:
        address_on(settings.interface)
    return _with_checked_files(settings)


def _with_checked_files(settings: Settings) -> Settings:
    if settings.kv_disk:
        settings = replace(settings, kv_disk=_absolute(settings.kv_disk))
    if settings.chat_template:
        template = _absolute(settings.chat_template)
        read_template(template)
        settings = replace(settings, chat_template=template)
    if settings.tls_cert and settings.tls_key:
        tls = Tls(_absolute(settings.tls_cert), _absolute(settings.tls_key))
        tls.check()
        settings = replace(settings, tls_cert=tls.cert, tls_key=tls.key)
    return settings


def _absolute(path: str) -> str:
    """Paths must be absolute, because replicas have a different home and working folder."""
    return str(Path(path).expanduser().absolute())


def _check_reachable(ray_address: str) -> None:
    if ray_address == "auto":
        return
    match = re.fullmatch(r"[^/\s]+:([0-9]{1,5})", ray_address)
    if not match or int(match[1]) > 65535:
        raise SetupError(
            f"--ray-address must be auto, or HOST:PORT as for `ray start --address`, not {ray_address!r}"
        )
    try:
        socket.create_connection((host_of(ray_address), int(match[1])), CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SetupError(f"cannot reach Ray at {ray_address}: {cause}; is its head running there?") from None


def claim_port(host: str, port: int, option: str) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
        if sys.platform == "linux":
            # A socket that is bound but not listening reserves the port for this process's life. The router
            # can still bind it, but the system will not hand it to one of Ray's many sockets.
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
