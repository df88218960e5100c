"""The control plane and the router are killed in the middle of a stream, and Ray Serve replaces them."""

import grpc
import pytest

from tests.support.live import SEEDED, eventually, greedy, tokens_of


def replica(cluster, deployment):
    (process,) = [
        p for p in cluster.processes() if f"ServeReplica:baton:{deployment}" in " ".join(p.cmdline())
    ]
    return process


def test_streams_and_new_requests_go_on_without_the_control_plane(real_cluster):
    cluster, before = real_cluster, real_cluster.worker_ids()
    control_plane = replica(cluster, "control-plane")
    migrations = cluster.metric("baton_request_migrations_total")
    stream = cluster.grpc.Generate(greedy([504, 3163], 24, **SEEDED))
    begun = list(next(stream).token_ids)
    control_plane.kill()
    expected = cluster.over_grpc([504, 3163], 24, **SEEDED)
    assert begun + tokens_of(stream) == expected

    def is_back():
        assert cluster.over_grpc([504, 3163], 4, **SEEDED) == expected[:4]
        return cluster.metric("baton_workers", state="ready") == len(before)

    eventually(is_back)
    assert cluster.worker_ids() == before
    assert cluster.metric("baton_request_migrations_total") == migrations


def test_a_killed_router_fails_its_streams_frees_their_pages_and_comes_back(real_cluster):
    cluster, before, router = real_cluster, real_cluster.worker_ids(), replica(real_cluster, "router")
    stream = cluster.grpc.Generate(greedy([504, 3163], 4000))
    begun = list(next(stream).token_ids)
    router.kill()
    with pytest.raises(grpc.RpcError) as raised:
        tokens_of(stream)
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
    del cluster.grpc  # Its channel would back off before it connected again.
    eventually(lambda: not router.is_running())
    eventually(cluster.healthy, seconds=120)
    cluster.assert_clean()
    assert cluster.worker_ids() == before
    assert cluster.over_grpc([504, 3163], len(begun)) == begun
