"""Workers die or are drained in the middle of a stream, and Ray Serve replaces them."""

import pytest

from cluster.timeouts import TIME_SCALE_VARIABLE
from tests.end_to_end.declared import TIME_SCALE, until
from tests.support.live import SEEDED, greedy, survivors, tokens_of


@pytest.fixture
def cluster(declared_cluster):
    declared_cluster.fix_sizes(prefill=1, decode=1)
    return declared_cluster


def test_a_rank_dies_and_the_stream_goes_on_in_a_new_replica(cluster):
    expected, migrations = (
        cluster.over_grpc([4, 5], 600, **SEEDED),
        cluster.rise("baton_request_migrations_total"),
    )
    (old,) = cluster.workers("decode")
    (rank,) = cluster.ranks_of(old)
    replica = rank.parent()
    stream = cluster.grpc.Generate(greedy([4, 5], 600, **SEEDED))
    begun = [*next(stream).token_ids, *next(stream).token_ids]
    rank.kill()
    assert begun + tokens_of(stream) == expected
    assert cluster.workers("decode")[0]["id"] != old["id"]
    assert survivors([rank, replica]) == []
    assert migrations() > 0


def test_drained_workers_finish_their_work_and_are_replaced(cluster):
    expected, migrations = cluster.over_grpc([6], 600), cluster.rise("baton_request_migrations_total")
    old = cluster.worker_ids()
    stream = cluster.grpc.Generate(greedy([6], 600))
    begun = list(next(stream).token_ids)
    for worker_id in old:
        cluster.drain(worker_id)
    assert begun + tokens_of(stream) == expected
    until(lambda: old.isdisjoint(cluster.worker_ids()))
    assert cluster.over_grpc([6], 20) == expected[:20]
    assert migrations() == 0


def test_the_time_scale_reaches_the_ranks_through_ray_and_their_replicas(cluster):
    ranks = [rank for worker in cluster.workers() for rank in cluster.ranks_of(worker)]
    assert [rank.environ()[TIME_SCALE_VARIABLE] for rank in ranks] == [TIME_SCALE] * 2
