"""Runs the application in the foreground: deploys it, waits until it answers, and stops it on a signal."""

import asyncio
import os
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path

import aiohttp
import ray
from ray import serve
from ray.serve.schema import LoggingConfig

from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.errors import SetupError, Unavailable
from cluster.members import pool_of
from cluster.rpc import TOKEN_VARIABLE
from deploy import app
from deploy.local.announcer import Announcer
from deploy.local.signals import stop_signals
from deploy.ray import private, scaling
from deploy.ray.devices import Devices, choose_devices, with_default_pools
from deploy.ray.interfaces import EVERY_INTERFACE
from deploy.ray.replicas.node import control_client, share_cluster_token

APP_NAME = "baton"
STARTING_POLL_S = 0.25
SHUTDOWN_MARGIN_S = 20.0


def serve_on_own_ray(
    settings: Settings, devices: Devices, announcer: Announcer, logs: Path, *, keeps_name: bool
) -> None:
    """Removes nothing afterwards, because the caller then ends Ray and every replica with it."""
    _deploy(settings, devices, keeps_name)
    asyncio.run(_supervise(settings, announcer, logs))


def serve_on_shared_ray(settings: Settings, announcer: Announcer, logs: Path, *, keeps_name: bool) -> None:
    """Removes the application afterwards, and stops Serve too if only Baton was using it."""
    serve_was_running = private.serve_is_running()
    if APP_NAME in serve.status().applications:
        raise SetupError(
            f"this Ray cluster already has an application named {APP_NAME}. Stop its `baton serve`, or if "
            f"that is gone, run: python -c 'from ray import serve; serve.delete(\"{APP_NAME}\")'"
        )
    most_gpus = app.cluster_gpu_count()
    settings = with_default_pools(settings, most_gpus)
    devices = choose_devices(settings, most_gpus, may_grow=True)
    announcer.devices(settings, devices, gpus=int(ray.cluster_resources().get("GPU", 0)))
    announcer.say(f"Deploying {settings.model_name}. A node that lacks it fetches it first.")
    try:
        _deploy(settings, devices, keeps_name)
        asyncio.run(_supervise(settings, announcer, logs))
    finally:
        # Serve's controller finishes either call even if this process is interrupted.
        if serve_was_running or serve.status().applications.keys() - {APP_NAME}:
            with suppress(TimeoutError):  # It waits for a minute, and --shutdown-grace may be longer.
                serve.delete(APP_NAME)
        else:
            serve.shutdown()


def _deploy(settings: Settings, devices: Devices, keeps_name: bool) -> None:
    """The application has no route prefix, so it takes no traffic from other applications on the cluster."""
    share_cluster_token(APP_NAME, replace=bool(os.environ.get(TOKEN_VARIABLE)))
    quiet = LoggingConfig(enable_access_log=False)
    serve.start(proxy_location="Disabled", logging_config=quiet)
    application = app.application(
        settings,
        devices,
        scaling.new_launch(),
        listen=True,
        keeps_name=keeps_name,
        router_node=private.this_node(),
    )
    private.run_without_waiting(application, APP_NAME, quiet)


async def _supervise(settings: Settings, announcer: Announcer, logs: Path) -> None:
    """The first signal lets running requests finish. A second signal stops the cluster at once."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    control = control_client(serve.get_deployment_handle(app.CONTROL_PLANE, APP_NAME))
    await _until_signal(_run(settings, control, announcer, logs), signals)
    if settings.ray_address:
        announcer.leaving(settings.shutdown_grace_s)
    elif announcer.is_ready:
        await _until_signal(_let_requests_finish(settings.shutdown_grace_s, control, announcer), signals)


async def _let_requests_finish(grace_s: float, control: ControlClient, announcer: Announcer) -> None:
    with suppress(Unavailable):
        if not any(load.waiting or load.running for load in (await control.status()).loads.values()):
            return  # Serve's orderly shutdown takes seconds, and no request needs it.
    announcer.stopping(grace_s)
    await private.shut_serve_down(grace_s + SHUTDOWN_MARGIN_S)


async def _until_signal(work: Coroutine[None, None, None], signals: asyncio.Queue[None]) -> None:
    tasks = [asyncio.create_task(work), asyncio.create_task(signals.get())]
    done, unfinished = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in unfinished:
        task.cancel()
    for task in done:
        task.result()


async def _run(settings: Settings, control: ControlClient, announcer: Announcer, logs: Path) -> None:
    while not (await _workers_up(settings, control, announcer) and await _routers_up(settings, announcer)):
        _raise_if_failed(logs)
        await asyncio.sleep(STARTING_POLL_S)
    announcer.ready(logs, _router_hosts(settings))
    await control.watch(announcer.members)


async def _workers_up(settings: Settings, control: ControlClient, announcer: Announcer) -> bool:
    try:
        snapshot = await control.status()
    except Unavailable:
        return False
    if snapshot.failures:
        raise SetupError(f"{snapshot.failures[0].id} could not start: {snapshot.failures[0].failure}")
    announcer.members(snapshot)
    ready = Counter(pool_of(member) for member in snapshot.members if member.state == "ready")
    return all(ready[role] >= bounds.least for role, bounds in settings.bounds.items())


async def _routers_up(settings: Settings, announcer: Announcer) -> bool:
    hosts = _router_hosts(settings)
    try:
        for host in set(hosts):
            # The certificate names the host that clients use, so it is not verified. No secret is sent.
            async with aiohttp.request("GET", f"{announcer.http_url(host)}/health", ssl=False) as response:
                if not response.ok:
                    return False
    except (aiohttp.ClientError, TimeoutError):
        return False
    return len(hosts) == settings.routers


def _router_hosts(settings: Settings) -> list[str]:
    """The address of each running router."""
    routers = private.serve_details().applications[APP_NAME].deployments[app.ROUTER]
    return [
        str(replica.node_ip) if settings.host in EVERY_INTERFACE else settings.host
        for replica in routers.replicas
        if replica.state == "RUNNING"
    ]


def _raise_if_failed(logs: Path) -> None:
    status = serve.status().applications[APP_NAME]
    if status.status == "DEPLOY_FAILED":
        cause = " ".join(d.message for d in status.deployments.values() if d.message) or status.message
        raise SetupError(f"the cluster could not start: {cause.strip().splitlines()[-1]} (logs: {logs})")
