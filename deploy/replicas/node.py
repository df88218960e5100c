"""What every replica does to take its place in the cluster."""

import ray
from ray.exceptions import RayError
from ray.serve._private import replica as serve_replica
from ray.serve._private.replica import add_port_to_grpc_server
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from cluster.control.client import ControlClient
from cluster.errors import Unavailable
from cluster.rpc import address

# How long running requests may go on once the cluster is told to stop.
SHUTDOWN_GRACE_S = 10.0


def control_client(control_plane: DeploymentHandle) -> ControlClient:
    async def locate() -> str:
        try:
            return str(await control_plane.address.remote())
        except (RayError, RayServeException):
            raise Unavailable("the control plane is restarting") from None

    return ControlClient(locate)


def confine_to_node() -> str:
    """Makes the calling replica listen only on this node's address, and returns that.

    After its constructor, every replica opens a port for calls from other deployments, on every interface
    and with no setting to say otherwise. A test of the cluster's listening sockets guards this patch.
    """
    host = ray.util.get_node_ip_address()
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(
        server, address(host, 0)
    )
    return host
