"""Running the application in the foreground: deploy it, wait until it answers, and stop it on a signal."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path

import aiohttp
from ray import serve
from ray.serve.schema import LoggingConfig

from cluster.control.client import ControlClient
from cluster.errors import SetupError, Unavailable
from cluster.settings import Settings
from deploy import app
from deploy.announcer import Announcer
from deploy.devices import Devices
from deploy.replicas.node import SHUTDOWN_GRACE_S, control_client, share_cluster_token
from deploy.signals import stop_signals

APP_NAME = "baton"
STARTING_POLL_S = 0.25


def serve_until_stopped(settings: Settings, devices: Devices, announcer: Announcer, logs: Path) -> None:
    """Needs a running Ray."""
    share_cluster_token()
    quiet = LoggingConfig(enable_access_log=False)
    serve.start(proxy_location="Disabled", logging_config=quiet)
    target = serve.RunTarget(app.application(settings, devices, listen=True), APP_NAME, logging_config=quiet)
    serve.run_many([target], wait_for_applications_running=False)
    asyncio.run(_supervise(settings, announcer, logs))


async def _supervise(settings: Settings, announcer: Announcer, logs: Path) -> None:
    """The first signal lets running requests finish, and the second does not."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    control = control_client(serve.get_deployment_handle(app.CONTROL_PLANE, APP_NAME))
    await _until_signal(_run(settings, control, announcer, logs), signals)
    if announcer.is_ready:
        await _until_signal(_let_requests_finish(control, announcer), signals)


async def _let_requests_finish(control: ControlClient, announcer: Announcer) -> None:
    with suppress(Unavailable):
        if not any(load.waiting or load.running for load in (await control.status()).loads.values()):
            return  # Serve's orderly shutdown takes seconds, and there is nothing for it to save.
    announcer.stopping(SHUTDOWN_GRACE_S)
    await serve.shutdown_async()


async def _until_signal(work: Coroutine[None, None, None], signals: asyncio.Queue[None]) -> None:
    tasks = [asyncio.create_task(work), asyncio.create_task(signals.get())]
    done, unfinished = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in unfinished:
        task.cancel()
    for task in done:
        task.result()


async def _run(settings: Settings, control: ControlClient, announcer: Announcer, logs: Path) -> None:
    while not await _is_up(settings, control, announcer, logs):
        await asyncio.sleep(STARTING_POLL_S)
    announcer.ready(logs)
    await control.watch(announcer.members)


async def _is_up(settings: Settings, control: ControlClient, announcer: Announcer, logs: Path) -> bool:
    with suppress(Unavailable):
        snapshot = await control.status()
        if snapshot.failures:
            raise SetupError(f"{snapshot.failures[0].id} could not start: {snapshot.failures[0].failure}")
        announcer.members(snapshot)
        if sum(member.state == "ready" for member in snapshot.members) == len(settings.worker_tps):
            with suppress(aiohttp.ClientError):
                async with aiohttp.request("GET", f"{announcer.http_url}/health") as response:
                    return response.ok
    status = serve.status().applications[APP_NAME]
    if status.status == "DEPLOY_FAILED":
        cause = " ".join(d.message for d in status.deployments.values() if d.message) or status.message
        raise SetupError(f"the cluster could not start: {cause.strip().splitlines()[-1]} (logs: {logs})")
    return False
