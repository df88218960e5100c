"""The control plane's and the router's processes are killed in the middle of a stream, on Ray."""

import grpc
import pytest

from tests.end_to_end.test_failures import SEEDED, ids_of, tokens_of
from tests.support.live import eventually, greedy


def replica(cluster, deployment):
    (process,) = [
        p for p in cluster.processes() if f"ServeReplica:baton:{deployment}" in " ".join(p.cmdline())
    ]
    return process


def test_streams_and_new_requests_go_on_without_the_control_plane(real_cluster):
    cluster, before = real_cluster, ids_of(real_cluster)
    control_plane, migrations = (
        replica(cluster, "control-plane"),
        cluster.metric("baton_request_migrations_total"),
    )
    stream = cluster.grpc.Generate(greedy([504, 3163], 24, **SEEDED))
    begun = list(next(stream).token_ids)
    control_plane.kill()
    assert cluster.over_grpc([504, 3163], 24, **SEEDED) == begun + tokens_of(stream)
    eventually(lambda: cluster.metric("baton_workers", state="ready") == len(before))
    assert ids_of(cluster) == before
    assert cluster.metric("baton_request_migrations_total") == migrations


def test_a_killed_router_fails_its_streams_frees_their_pages_and_comes_back(real_cluster):
    cluster, before, router = real_cluster, ids_of(real_cluster), replica(real_cluster, "router")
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
    assert ids_of(cluster) == before
    assert cluster.over_grpc([504, 3163], len(begun)) == begun
