"""How a replica joins the cluster: its token, its address, its devices and its control-plane client."""

import os

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.errors import Unavailable
from cluster.rpc import TOKEN_VARIABLE, address, cluster_token
from deploy.ray import private
from deploy.ray.devices import Devices
from deploy.ray.interfaces import address_on
from workers.process.ranks import Placement


def control_client(control_plane: DeploymentHandle) -> ControlClient:
    async def locate() -> str:
        try:
            return str(await control_plane.address.remote())
        except (RayError, RayServeException):
            raise Unavailable("the control plane is restarting") from None

    return ControlClient(locate)


def share_cluster_token(app_name: str, *, replace: bool = False) -> None:
    """Copies the cluster token from Ray's store to this process's environment. The first caller supplies it.

    In the store the token outlives a redeployment, and unlike a `runtime_env` it shows in no config, log or
    command line.
    """
    store = private.KeyValueStore(TOKEN_VARIABLE)
    store.put(app_name, os.fsencode(cluster_token()), overwrite=replace)
    os.environ[TOKEN_VARIABLE] = os.fsdecode(store.get(app_name))


def place_worker(role: str, settings: Settings, devices: Devices) -> Placement:
    host = confine_to_node(settings.interface)
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
    own_cpus = int(cpus[ray.get_runtime_context().get_node_id()])
    return Placement(
        host=host,
        devices=devices.assigned(ray.get_gpu_ids(), settings.tp_of(role)),
        sharers=devices.sharers_on_node(settings, own_cpus, nodes=max(1, sum(map(bool, cpus.values())))),
    )


def confine_to_node(interface: str | None = None) -> str:
    """Every replica calls this first. It fetches the cluster token, and keeps Serve's own port off the node's
    other interfaces. It returns the address that Baton's servers in this replica must listen on."""
    share_cluster_token(serve.get_replica_context().app_name)
    host = private.node_address()
    private.bind_replica_port_to(address(host, 0))
    return address_on(interface) if interface else host
