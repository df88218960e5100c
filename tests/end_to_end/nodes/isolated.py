"""`python isolated.py HOME ADDRESS ray|serve ...` runs one of Ray's commands on the node at ADDRESS."""

import sys
from importlib.metadata import entry_points
from pathlib import Path

from deploy.ray.start import isolate

if __name__ == "__main__":
    _, home, address, *sys.argv = sys.argv
    isolate(Path(home))
    from ray._private import ray_constants, services

    # Even a node that is given its address looks for a public route, to name itself in a message.
    services.node_ip_address_from_perspective = lambda _=None: address
    ray_constants.ENABLE_RAY_CLUSTER = True
    (command,) = entry_points(group="console_scripts", name=sys.argv[0])
    sys.exit(command.load()())
