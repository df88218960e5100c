"""KV channels through host memory, over real gRPC streams and gloo groups."""

import gc
import itertools
import queue
from contextlib import contextmanager

import psutil
import pytest
import torch

from cluster import rpc
from cluster.model.cache_spec import CacheSpec, LayerCache
from protos.worker_pb2 import FALLBACK_DISABLED, KvChunk, Offer, PeerMessage
from protos.worker_pb2_grpc import KvTransferStub
from tests.support.live import eventually
from tests.workers.kv_transfer.rig import CPU, HOST, LIMITS, STEP_TOKENS, WAIT_S, Rig
from workers.kernels.reference import ReferenceKernels
from workers.kv_cache.staging import StagingBuffer
from workers.process.groups import join_group, join_store


@pytest.fixture
def rig(monkeypatch):
    with Rig(monkeypatch, gpu="") as rig:
        yield rig
        rig.settle()


@pytest.fixture
def patient_torch(monkeypatch):
    """So that no timeout of torch's is what frees anything."""
    monkeypatch.setattr("workers.kv_transfer.channel.TRANSFER_TIMEOUT_S", 10 * WAIT_S)


@contextmanager
def scripted_sender(decode, *messages):
    """Opens a connection as a prefill worker would, says `messages`, and never sends any KV."""
    outbox = queue.SimpleQueue()
    with rpc.channel(decode.address) as channel:
        replies = KvTransferStub(channel).Connect(iter(outbox.get, None))
        outbox.put(PeerMessage(offer=Offer(decode_id=decode.id, prefill_id="scripted", gpu_ids=[""])))
        store = join_store(HOST, rpc.port_of(next(replies).terms.store_address), WAIT_S)
        outbox.put(PeerMessage(connect=FALLBACK_DISABLED))
        group = join_group(torch.distributed.PrefixStore("0-0", store), 0, 2, CPU, HOST, WAIT_S)
        for message in messages:
            outbox.put(message)
        yield replies
        outbox.put(None)
    assert group.size() == 2


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), list(itertools.product([1, 2, 4], repeat=2)))
def test_each_rank_gets_exactly_its_heads(rig, prefill_tp, decode_tp):
    prefill, decode = rig.add("prefill", prefill_tp), rig.add("decode", decode_tp)
    assert rig.serve(prefill, decode) == ""
    assert all(runner.sampled == decode.runners[0].sampled for runner in decode.runners)
    assert decode.transports() == {prefill.id: "host"}


def test_more_kv_than_the_staging_buffer_holds_waits_and_each_prompt_gets_its_own(rig):
    decode, prefills = rig.add("decode"), [rig.add("prefill") for _ in range(3)]
    rig.connect()
    decode.peers._notify = (held := []).append
    requests = [rig.open(prefill, decode, prompt_tokens=STEP_TOKENS) for prefill in prefills]
    rig.run_until(lambda: len(held) == 2 and decode.peers._announced)
    assert not decode.peers._space.free
    decode.peers._notify = decode.engine.inbox.put
    for event in reversed(held):
        decode.engine.inbox.put(event)
    rig.settle()
    assert all(request.answered for request in requests)


def test_every_chunk_lies_in_the_buffer_that_was_allocated_at_the_start(rig, monkeypatch):
    storages = set()

    def watched(copy):
        def watch(kernels, *arguments):
            storages.add(arguments[-1].untyped_storage().data_ptr())
            copy(kernels, *arguments)

        return watch

    for name in ("gather", "scatter"):
        monkeypatch.setattr(ReferenceKernels, name, watched(getattr(ReferenceKernels, name)))
    workers = rig.add("prefill"), rig.add("decode")
    buffers = {worker.peers._endpoint.staging.chunk(0, 1).data_ptr() for worker in workers}
    for tokens in (1, 7, 16, 33, 50):
        rig.open(*workers, prompt_tokens=tokens)
    rig.settle()
    assert storages == buffers


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_run_of_heads_is_the_bytes_of_those_heads_in_the_chunk(dtype):
    staging = StagingBuffer(CacheSpec((LayerCache("kv", 8, range(4, 8), 8, dtype),) * 3), 20, CPU)
    chunk = staging.chunk(5, 7)
    chunk.copy_(torch.randn(chunk.shape))
    assert torch.equal(staging.heads(5, 7, range(5, 7)), chunk[1:3].flatten().view(torch.uint8))


@pytest.mark.parametrize("used_before", [False, True])
def test_a_dead_peer_fails_its_sends_and_other_channels_go_on(rig, used_before):
    prefill, doomed, healthy = rig.add("prefill"), rig.add("decode"), rig.add("decode")
    if used_before:
        assert rig.serve(prefill, doomed) == ""
    doomed.server.stop(None).wait()
    assert all(f"connection to {doomed.id}" in rig.serve(prefill, doomed) for _ in range(3))
    assert rig.serve(prefill, healthy) == ""


def test_an_offer_that_is_never_answered_fails_its_request_and_frees_the_window(rig, monkeypatch):
    monkeypatch.setattr("workers.kv_transfer.sender.TRANSFER_TIMEOUT_S", 0.3)
    prefill, mute = rig.add("prefill"), rig.add("decode")
    mute.peers._answer = lambda *_: None
    assert "did not answer" in rig.serve(prefill, mute)


def test_a_receiver_that_stalls_holds_up_no_other_and_holds_the_window_only_as_long_as_its_stream(
    rig, patient_torch
):
    prefill, stalled, healthy = rig.add("prefill"), rig.add("decode"), rig.add("decode")
    stalled.peers.receive_what_fits = lambda: None
    request = rig.open(prefill, stalled)
    rig.run_until(lambda: stalled.peers._announced)
    assert rig.serve(prefill, healthy) == ""
    with stalled.order.lock:  # Its end of the channel stays open meanwhile.
        stalled.peers._connections[0].outbox.put(None)
        rig.run_until(lambda: request.ended)
    assert f"connection to {stalled.id}" in request.failure


def test_a_sender_that_stalls_holds_the_buffer_only_as_long_as_its_stream(rig, patient_torch):
    prefill, decode = rig.add("prefill"), rig.add("decode")
    with scripted_sender(decode, PeerMessage(chunk=KvChunk(token_count=LIMITS.staging_tokens))):
        rig.run_until(lambda: not decode.peers._space.free)
        request = rig.open(prefill, decode)
        rig.run_until(lambda: decode.peers._announced)
    rig.settle()
    assert request.answered


def test_kv_is_not_given_to_another_worker_on_the_same_port(rig):
    prefill, old, new = rig.add("prefill"), rig.add("decode"), rig.add("decode")
    old.address = new.address
    assert f"this is {new.id}" in rig.serve(prefill, old)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (PeerMessage(chunk=KvChunk(token_count=2**32 - 1)), "does not fit"),
        (PeerMessage(chunk=KvChunk(token_count=0)), "does not fit"),
        (PeerMessage(chunk=KvChunk(token_count=1, next_token=10**6)), "vocabulary"),
        (PeerMessage(offer=Offer()), "offer out of turn"),
    ],
)
def test_a_bad_message_closes_only_its_own_connection(rig, message, cause):
    decode = rig.add("decode")
    with scripted_sender(decode, message) as replies:
        assert cause in next(replies).close
    assert rig.serve(rig.add("prefill"), decode) == ""


@pytest.mark.parametrize("ranks", [0, 10_000])
def test_an_offer_with_an_impossible_number_of_ranks_is_refused(rig, ranks):
    decode = rig.add("decode")
    with rpc.channel(decode.address) as channel:
        offer = PeerMessage(offer=Offer(decode_id=decode.id, gpu_ids=[""] * ranks))
        assert [reply.WhichOneof("kind") for reply in KvTransferStub(channel).Connect(iter([offer]))] == [
            "close"
        ]
    assert rig.serve(rig.add("prefill"), decode) == ""


@pytest.mark.parametrize("leaver", ["sender", "receiver"])
def test_a_connection_that_ends_closes_its_files_without_the_garbage_collector(rig, leaver, request):
    """A rank makes so little garbage that a full collection may be hours away."""
    gc.disable()
    request.addfinalizer(gc.enable)
    prefill, decode = rig.add("prefill"), rig.add("decode")

    def connect_and_leave():
        assert rig.serve(prefill, decode) == ""
        if leaver == "receiver":
            decode.server.stop(None).wait()
            decode.serve()
        else:
            prefill.peers.close()
        rig.run_until(lambda: not prefill.transports() and not decode.transports())

    connect_and_leave()
    files = psutil.Process().num_fds()
    for _ in range(8):
        connect_and_leave()
    eventually(lambda: psutil.Process().num_fds() <= files + 6, seconds=10)
