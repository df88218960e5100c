"""The process behind `Bare`, which does Ray's part.

It hosts the control plane, the routers and the workers' supervisors, and replaces a worker that ends. The
ranks are processes of their own, as always, but they are forked with torch already imported.
"""

import asyncio
import json
import logging
import os
import subprocess
import sys
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache
from multiprocessing.connection import Connection

# This process and its ranks are forked, and would each import these.
from transformers import AutoConfig, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast  # noqa: F401

import router.models
import router.service
import workers.engine.assembly  # noqa: F401
from cluster.autoscaling.autoscaler import Autoscaler
from cluster.control.client import ControlClient
from cluster.control.rollouts import Rollouts, first_record
from cluster.control.server import ControlPlane, Scaling
from cluster.errors import SetupError, Unavailable
from cluster.model.hub import fetch_model
from cluster.model.pinning import model_settings, pin
from router.api.listeners import Listeners
from router.dispatch.cluster_backend import ClusterBackend
from router.inputs.model_export import describe_model
from tests.support.bare_orchestrator import BareOrchestrator
from tests.support.fork_server import ForkServer
from workers.process.ranks import Placement
from workers.process.supervisor import Supervisor

HOST = "127.0.0.1"


class Host:
    """`Bare` calls the public methods by name."""

    def __init__(self, settings, places):
        folder = fetch_model(settings.model, weights=True)
        self._settings = replace(settings, model=str(folder), served_model_name=settings.model_name)
        self._plane = None
        self._routers = {}
        self._supervisors = {}
        self._keepers = {}
        self._orchestrator = places and BareOrchestrator(
            self._settings, Placement(HOST, ["cpu"], sharers=places), self._control, places
        )

    async def start(self):
        await self.start_control_plane()
        roles = [role for role, bounds in self._settings.bounds.items() for _ in range(bounds.least)]
        _, *ports = await asyncio.gather(
            self._listed(len(roles)) if self._orchestrator else asyncio.gather(*map(self.add_worker, roles)),
            *(self.start_router() for _ in range(self._settings.routers)),
        )
        return ports

    async def start_control_plane(self):
        plane = ControlPlane(self._scaling() if self._orchestrator else None)
        await plane.start(HOST)
        self._plane = plane

    async def stop_control_plane(self):
        plane, self._plane = self._plane, None
        await plane.stop()

    async def start_router(self, http_port=0, grpc_port=0):
        settings = self._settings
        models = router.models.ServedModels(settings) if self._orchestrator else None
        backend = ClusterBackend(self._control(), settings, models)
        if models:
            await models.started()
        service = router.service.build_service(backend, settings, models)
        listeners = await Listeners.start(service, HOST, http_port, grpc_port)
        self._routers[listeners.http_port] = backend, listeners
        return listeners.http_port, listeners.grpc_port

    async def stop_router(self, http_port):
        backend, listeners = self._routers.pop(http_port)
        backend.close()
        await listeners.stop(0)

    async def add_worker(self, role, **overrides):
        settings = replace(self._settings, api_key=None, **overrides)
        supervisor = self._supervise(role, settings)
        await supervisor.ready()
        self._keepers[supervisor] = asyncio.create_task(self._keep(supervisor, settings))
        return supervisor.member.id

    async def remove_worker(self, worker_id, grace_s):
        supervisor = self._supervisors.pop(worker_id)
        self._keepers.pop(supervisor).cancel()
        await supervisor.stop(grace_s)

    def _scaling(self):
        settings, record = self._settings, deepcopy(self._orchestrator.record)
        if not record.HasField("rollouts"):
            record.rollouts.CopyFrom(first_record(pin(settings), model_settings(settings), keeps_name=False))
        autoscaler = Autoscaler(settings, on_gpu=False, record=record)
        return Scaling(autoscaler, self._orchestrator, Rollouts(settings, record.rollouts))

    async def _listed(self, count):
        control = self._control()
        while sum(member.state == "ready" for member in (await control.status()).members) < count:
            await asyncio.sleep(0.05)

    def _supervise(self, role, settings):
        placement = Placement(HOST, ["cpu"] * settings.tp_of(role), sharers=sum(settings.worker_tps))
        supervisor = Supervisor(role, settings, placement, self._control())
        self._supervisors[supervisor.member.id] = supervisor
        return supervisor

    async def _keep(self, supervisor, settings):
        while True:
            await supervisor.ended.wait()
            ended, supervisor = supervisor, self._supervise(supervisor.member.role, settings)
            self._keepers[supervisor] = self._keepers.pop(ended)
            with suppress(SetupError):
                await supervisor.ready()

    def _control(self):
        async def locate():
            if self._plane is None:
                raise Unavailable("the control plane is restarting")
            return self._plane.address

        return ControlClient(locate)


def fork_the_ranks():
    forks, popen = ForkServer.from_this_process(), subprocess.Popen

    def start(command, **options):
        if "workers.engine.main" not in command:
            return popen(command, **options)
        arguments = command[command.index("workers.engine.main") + 1 :]
        return forks.start("tests.support.bare_rank", arguments, options["env"], options["pass_fds"])

    subprocess.Popen = start


@cache
def export_here(folder, tokenizer=None):
    """A router starts a new interpreter for this, to keep out libraries that this process has already."""
    return json.loads(describe_model(str(folder), tokenizer and str(tokenizer)))


async def serve_calls(connection):
    host = Host(*connection.recv())
    while True:
        try:
            name, arguments, keywords = await asyncio.to_thread(connection.recv)
        except (EOFError, OSError):
            os._exit(0)  # The ranks end when their supervisors have gone.
        try:
            connection.send(await getattr(host, name)(*arguments, **keywords))
        except Exception as error:
            logging.exception("%s failed", name)
            connection.send(error)


if __name__ == "__main__":
    fork_the_ranks()
    router.models.export_model = export_here
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    asyncio.run(serve_calls(Connection(int(sys.argv[1]))))
