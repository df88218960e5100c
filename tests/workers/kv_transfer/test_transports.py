"""Which connections use NCCL, and what happens when a worker has no room for another channel."""

import time
from dataclasses import replace

import pytest

from cluster.config.settings import Settings
from cluster.model.transfer_budget import MAX_NCCL_CHANNELS, MIN_NCCL_CHANNELS, channel_budget
from tests.workers.kv_transfer.rig import Rig
from workers.kv_transfer.channel import NcclChannel


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr("workers.kv_transfer.peers.TEND_EVERY_S", 0.05)
    monkeypatch.setattr("workers.kv_transfer.sender.REDIAL_S", 0)
    with Rig(monkeypatch) as rig:
        yield rig
        rig.settle()


def fallbacks(worker):
    return {channel.peer: channel.fallback for channel in worker.peers.channels() if channel.fallback}


def test_a_pool_that_grows_after_start_up_still_gets_nccl(rig):
    prefill = rig.add("prefill", channels=channel_budget(Settings(prefill=1, decode=1), "prefill"))
    decodes = [rig.add("decode") for _ in range(MIN_NCCL_CHANNELS)]
    rig.connect()
    assert prefill.transports() == {decode.id: "nccl" for decode in decodes}
    assert not rig.requests


@pytest.mark.parametrize(
    ("pools", "for_prefill", "for_decode"),
    [
        ({"prefill": "4:12", "decode": 9, "tp": 2}, 9, 12),
        ({"prefill": 10, "decode": 5, "decode_tp": 2}, 10, 10),
        ({"prefill": 5, "decode": 5, "prefill_tp": 3, "decode_tp": 2}, 10, 10),
        ({"prefill": "1:100", "decode": 1}, MIN_NCCL_CHANNELS, MAX_NCCL_CHANNELS),
    ],
)
def test_a_rank_has_channels_for_the_other_pool_at_its_largest(pools, for_prefill, for_decode):
    settings = Settings(**pools)
    assert [channel_budget(settings, role) for role in ("prefill", "decode")] == [for_prefill, for_decode]


def test_no_memory_is_set_aside_for_channels_that_cannot_exist():
    assert channel_budget(Settings(kv_transfer="host"), "decode") == 0
    assert channel_budget(Settings(colocated=1), "colocated") == 0


@pytest.mark.parametrize("full", ["prefill", "decode"])
def test_an_idle_connection_gives_its_nccl_channels_to_a_busy_one(rig, caplog, full):
    other = "decode" if full == "prefill" else "prefill"
    worker, first, second = rig.add(full, channels=1), rig.add(other), rig.add(other)

    def pair(peer):
        return (worker, peer) if worker.sides.sender else (peer, worker)

    assert rig.serve(*pair(first)) == rig.serve(*pair(second)) == ""
    assert worker.transports() == {first.id: "nccl", second.id: "host"}
    assert "no room" in fallbacks(worker)[second.id] and "no room" in fallbacks(second)[worker.id]
    assert f"connected to {second.id} through host memory, because" in caplog.text

    with worker.order.lock:
        worker.peers._open_to(first.id)._used_at -= 3600
    stream = rig.open(*pair(second), prompt_tokens=200)

    def moved():
        rig.introduce(pair(second)[0])
        return [channel.transport for channel in second.peers.channels()] == ["nccl"]

    rig.run_until(moved)
    assert rig.serve(*pair(first)) == rig.serve(*pair(second)) == ""
    assert worker.transports() == {first.id: "host", second.id: "nccl"}
    rig.settle()
    assert stream.answered


def test_a_connection_moves_to_nccl_once_a_worker_has_left(rig):
    prefill, leaver, stayer = rig.add("prefill", channels=1), rig.add("decode"), rig.add("decode")
    assert rig.serve(prefill, leaver) == rig.serve(prefill, stayer) == ""
    rig.kill(leaver)
    rig.run_until(
        lambda: rig.introduce(prefill) and [c.transport for c in prefill.peers.channels()] == ["nccl"]
    )
    assert rig.serve(prefill, stayer) == ""


def test_an_idle_connection_to_a_worker_that_is_no_longer_listed_is_closed(rig):
    prefill, busy, idle = rig.add("prefill"), rig.add("decode"), rig.add("decode")
    rig.connect()
    assert rig.serve(prefill, busy) == ""
    prefill.peers.set_peers({})
    assert list(prefill.transports()) == [busy.id]
    rig.run_until(lambda: not idle.transports())


def test_workers_that_share_a_gpu_go_through_host_memory_and_say_so(rig):
    prefill, decode = rig.add("prefill", gpu="one"), rig.add("decode", gpu="one")
    assert rig.serve(prefill, decode) == ""
    assert fallbacks(prefill) == {decode.id: "the workers share a GPU"}


@pytest.mark.parametrize("strict", ["prefill", "decode"])
@pytest.mark.parametrize(("gpu", "cause"), [("one", "share a GPU"), ("", "--kv-transfer host")])
def test_a_worker_that_must_use_nccl_refuses_host_memory(rig, strict, gpu, cause):
    options = {
        role: {"gpu": "one", "nccl_only": True} if role == strict else {"gpu": gpu}
        for role in ("prefill", "decode")
    }
    prefill, decode = (rig.add(role, **own) for role, own in options.items())
    assert cause in rig.serve(prefill, decode)
    assert cause in rig.introduce(prefill).refusal
    assert cause in decode.peers.set_peers({prefill.id: ""}).refusal
    assert not prefill.transports() and not decode.transports()


def test_a_worker_that_must_use_nccl_fails_requests_while_it_has_no_room_and_then_serves_them(rig):
    prefill, first, second = (
        rig.add("prefill", channels=1, nccl_only=True),
        rig.add("decode"),
        rig.add("decode"),
    )
    assert rig.serve(prefill, first) == ""
    assert "no room" in rig.serve(prefill, second)
    assert not rig.introduce(prefill).refusal
    rig.kill(first)
    rig.connect()
    assert rig.serve(prefill, second) == ""


class BrokenNccl:
    """`tries` counts the prefill workers' tries to connect."""

    def __init__(self, monkeypatch, *, hangs):
        self.mended, self.tries, real_probe = False, 0, NcclChannel._probe

        def probe(channel, store_address):
            self.tries += channel._endpoint.sends
            if self.mended:
                return real_probe(channel, store_address)
            if hangs:
                channel._connect_ended.wait()
            raise RuntimeError("unhandled system error")

        monkeypatch.setattr(NcclChannel, "_probe", probe)
        if hangs:
            monkeypatch.setattr("workers.kv_transfer.channel.TRANSFER_TIMEOUT_S", 1)


def let_pass(seconds, *workers):
    for worker in workers:
        with worker.order.lock:
            for peer_id, backoff in worker.peers._backoffs.items():
                worker.peers._backoffs[peer_id] = replace(backoff, since=backoff.since - seconds)


def test_a_connect_that_hangs_is_given_up_for_host_memory(rig, monkeypatch):
    nccl = BrokenNccl(monkeypatch, hangs=True)
    prefill, decode = rig.add("prefill"), rig.add("decode")
    rig.run_until(lambda: rig.introduce(prefill).pausing)
    rig.connect()
    assert rig.serve(prefill, decode) == ""
    assert "NCCL could not connect" in fallbacks(prefill)[decode.id] == fallbacks(decode)[prefill.id]
    assert not rig.introduce(prefill).pausing and nccl.tries == 1


def test_nccl_is_tried_again_ever_more_rarely_while_kv_goes_through_host_memory(rig, monkeypatch, caplog):
    nccl = BrokenNccl(monkeypatch, hangs=False)
    prefill, decode = rig.add("prefill"), rig.add("decode")

    def tries_after(seconds):
        let_pass(seconds, prefill, decode)
        rig.introduce(prefill)
        rig.run_until(lambda: len(prefill.peers._connections) == len(decode.peers._connections) == 1)
        assert rig.serve(prefill, decode) == ""
        return nccl.tries

    rig.connect()
    assert "unhandled system error" in caplog.text
    tries = nccl.tries
    assert [tries_after(seconds) - tries for seconds in (0, 60, 60, 180)] == [0, 1, 1, 2]
    nccl.mended = True
    let_pass(960, prefill, decode)
    rig.run_until(lambda: rig.introduce(prefill) and not fallbacks(prefill))
    assert prefill.transports() == {decode.id: "nccl"} and rig.serve(prefill, decode) == ""


@pytest.mark.parametrize("strict", ["prefill", "decode"])
def test_a_worker_that_must_use_nccl_says_that_it_could_not_connect(rig, monkeypatch, strict):
    BrokenNccl(monkeypatch, hangs=False)
    prefill, decode = (rig.add(role, nccl_only=role == strict) for role in ("prefill", "decode"))
    rig.run_until(lambda: rig.introduce(prefill).refusal)
    assert "NCCL could not connect" in rig.introduce(prefill).refusal
    assert "NCCL could not connect" in decode.peers.set_peers({prefill.id: ""}).refusal


def test_a_send_outlasts_a_receiver_that_pauses_for_longer_than_a_transfer_may_take(rig, monkeypatch):
    prefill, decode = rig.add("prefill"), rig.add("decode")
    rig.connect()
    request = rig.open(prefill, decode, prompt_tokens=8)
    prefill.unpaused.clear()
    prefill.command()
    rig.run_until(lambda: request.reserved)
    decode.unpaused.clear()
    decode.command()
    monkeypatch.setattr("workers.kv_transfer.channel.TRANSFER_TIMEOUT_S", 1)
    prefill.unpaused.set()
    rig.run_until(lambda: prefill.peers._connections[0].in_flight)
    time.sleep(1.2)
    decode.unpaused.set()
    rig.run_until(lambda: request.ended)
    assert request.answered
