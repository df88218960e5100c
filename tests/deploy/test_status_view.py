from rich.console import Console

from deploy.cli.status_view import Trends, render_status
from protos.admin_pb2 import ClusterStatus, KvChannel, PoolStatus, ScalingDecision, WorkerStatus
from router.api.proto_json import as_json


def cluster(waiting=0, reason="20 running and 5 waiting"):
    decode_worker = WorkerStatus(
        id="decode-1", role="decode", state="ready", waiting=waiting, kv_pages_total=64, kv_pages_cached=17
    )
    short = {"unplaced_workers": 2, "unplaced_reason": "a worker needs 2 GPU", "demand": 2.54}
    return as_json(
        ClusterStatus(
            model="tiny",
            workers=[decode_worker],
            pools=[
                PoolStatus(role="decode", min_workers=1, max_workers=4, target_workers=3, **short),
                PoolStatus(role="prefill", max_workers=2),
            ],
            decisions=[ScalingDecision(role="decode", from_workers=1, to_workers=3, reason=reason)],
        )
    )


def lines(*arguments):
    console = Console(width=100, color_system=None)
    with console.capture() as captured:
        console.print(render_status(*arguments))
    return [" ".join(line.split()) for line in captured.get().splitlines()]


def test_it_shows_empty_pools_unplaced_workers_cached_pages_and_decisions():
    shown = lines(cluster())
    assert shown[1:3] == ["prefill: no workers", "target 0 of 0:2, demand for 0.0 workers"]
    assert shown[4:6] == [
        "target 3 of 1:4, demand for 2.5 workers",
        "2 cannot be placed: a worker needs 2 GPU",
    ]
    assert shown[8].endswith("0/64 17")
    assert shown[-1].endswith("decode 1 to 3 20 running and 5 waiting")


def test_it_counts_channels_by_transport_and_says_why_a_pair_fell_back():
    fast = [KvChannel(peer="decode-1", rank=rank, transport="nccl") for rank in range(2)]
    slow = [KvChannel(peer="decode-2", rank=rank, transport="host", fallback="no room") for rank in range(2)]
    worker = WorkerStatus(id="prefill-1", role="prefill", state="ready", kv_channels=fast + slow)
    shown = lines(as_json(ClusterStatus(model="tiny", workers=[worker])))
    assert shown[-2].endswith("2 nccl, 2 host")
    assert shown[-1] == "KV from prefill-1 to decode-2 goes through host memory: no room"


def test_a_reason_stays_text():
    last = lines(cluster(reason="no pool '[bold]x\x1b[2J'"))[-1]
    assert "[bold]x" in last
    assert "\x1b" not in last


def test_it_reads_a_server_that_knows_nothing_of_scaling():
    older = cluster()
    del older["pools"], older["decisions"], older["workers"][0]["kv_pages_cached"]
    assert lines(older)[-1].endswith("0/64")


def test_watching_draws_each_pools_recent_queue():
    trends = Trends()
    for waiting in (0, 1, 40, 80, 0):
        trends.add(cluster(waiting))
    assert "waiting ·▁▄█· peak 80" in lines(cluster(), trends)


def test_it_shows_each_workers_weights_and_why_a_rollout_or_a_start_failed():
    status = cluster()
    status["workers"][0]["weights"] = "0123456789abcdef"
    status["pools"][1]["start_failure"] = "rank 0 was ended by signal 9"
    status["rollout"] |= {"model": "next", "state": "failed", "detail": "no config.json"}
    shown = lines(status)
    assert shown[1] == "The rollout of next failed, and the old model still serves: no config.json"
    assert "workers fail to start: rank 0 was ended by signal 9" in shown
    assert any(line.startswith("decode-1 ready 0123456 ") for line in shown)
