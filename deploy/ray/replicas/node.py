"""What every replica does to take its place in the cluster."""

import os

import ray
from ray import serve
from ray.exceptions import RayError
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put
from ray.serve._private import replica as serve_replica
from ray.serve._private.replica import add_port_to_grpc_server
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.errors import Unavailable
from cluster.rpc import TOKEN_VARIABLE, address, cluster_token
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
    """Puts the token that Ray's own store holds in this process's environment. The first caller supplies it.

    There it outlives a redeployment, and unlike a `runtime_env` it shows in no config, log or command line.
    """
    _internal_kv_put(app_name, os.fsencode(cluster_token()), overwrite=replace, namespace=TOKEN_VARIABLE)
    os.environ[TOKEN_VARIABLE] = os.fsdecode(_internal_kv_get(app_name, namespace=TOKEN_VARIABLE))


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
    """A replica's first call. It takes the cluster's token, and returns the one address to listen on.

    After its constructor, every replica opens a port for calls from other deployments, on every interface
    and with no setting to say otherwise. A test of the cluster's listening sockets guards this patch.
    """
    share_cluster_token(serve.get_replica_context().app_name)
    host = ray.util.get_node_ip_address()
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(
        server, address(host, 0)
    )
    return address_on(interface) if interface else host
