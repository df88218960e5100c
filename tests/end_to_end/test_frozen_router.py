"""One of two routers that share a port is frozen."""

import urllib.request

import pytest

from tests.support.live import Live, eventually, survivors


@pytest.mark.long
def test_a_frozen_router_is_killed_and_replaced(tiny_model):
    with Live(tiny_model, "--colocated", 1, "--routers", 2) as cluster:

        def routers():
            return [p for p in cluster.processes() if "ServeReplica:baton:router" in " ".join(p.cmdline())]

        frozen, healthy = routers()
        frozen.suspend()
        eventually(lambda: not survivors([frozen]), seconds=30)  # Serve alone would take minutes.
        for _ in range(20):
            urllib.request.urlopen(f"{cluster.http_url}/health", timeout=10).close()

        def listening():
            return [p for p in routers() if any(c.laddr.port == port for c in p.net_connections())]

        port = int(cluster.http_url.rpartition(":")[2])
        eventually(lambda: len(listening()) == 2, seconds=120)
        assert healthy in listening()
