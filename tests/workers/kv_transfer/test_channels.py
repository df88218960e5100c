"""KV channels between ranks in one process, over real gRPC streams and gloo groups."""

import gc
import itertools
import queue
import threading

import grpc
import psutil
import pytest
import torch

from cluster import rpc
from cluster.model.sharding import shard_of
from cluster.model.spec import read_model_spec
from protos import worker_pb2_grpc
from protos.rank_pb2 import Send
from protos.worker_pb2 import ChannelOffer, ChannelReply, ChannelRequest, ChannelTerms, Destination, KvChunk
from tests.support.checkpoints import TINY_CONFIG, config_folder
from tests.support.live import eventually
from workers.kv_transfer.channel import RECEIVER, SENDER, Channel, TransferEndpoint
from workers.kv_transfer.receiver import KvReceiver
from workers.kv_transfer.sender import KvSender
from workers.models.loader import size_worker
from workers.process.groups import host_store, join_store

WAIT_S = 30
STAGING_TOKENS = 16


class Bench:
    def __init__(self, spec):
        self.spec, self.received_events, self.sent_events = spec, queue.Queue(), queue.Queue()
        self.servers, self.senders = [], []

    def end(self, worker_id, rank=0, tp=1):
        cache = size_worker(self.spec, tp, "bfloat16")[rank].cache
        cpu = torch.device("cpu")
        return TransferEndpoint(worker_id, rank, "127.0.0.1", self.spec, cache, cpu, threading.Semaphore())

    def decode(self, worker_id="decode-1", tp=1):
        receivers, destination = [], Destination(worker_id=worker_id)
        for rank in range(tp):
            receivers.append(
                KvReceiver(self.end(worker_id, rank, tp), STAGING_TOKENS, self.received_events.put)
            )
            destination.rank_addresses.append(self.serve(receivers[-1]))
        return receivers, destination

    def serve(self, servicer):
        self.servers.append(server := rpc.server(8))
        worker_pb2_grpc.add_KvTransferServicer_to_server(servicer, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        return f"127.0.0.1:{port}"

    def prefill(self, rank=0, tp=1):
        self.senders.append(KvSender(self.end("prefill-1", rank, tp), tp, self.sent_events.put))
        return self.senders[-1]

    def kv(self, tokens):
        return torch.randn(self.spec.kv_heads, self.spec.layers, 2, tokens, self.spec.head_dim).bfloat16()

    def received(self):
        return self.received_events.get(timeout=WAIT_S).received

    def failure(self):
        return self.sent_events.get(timeout=WAIT_S).sent.failure


@pytest.fixture
def bench(tmp_path):
    torch.manual_seed(0)
    bench = Bench(read_model_spec(config_folder(tmp_path, TINY_CONFIG | {"model_type": "llama"})))
    yield bench
    for server in bench.servers:
        server.stop(None).wait()
    for sender in bench.senders:
        sender.close()


def send(sender, destination, kv, attempt_id=1):
    sender.send(Send(attempt_id=attempt_id, slots=range(kv.shape[3]), destination=destination), kv)


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), list(itertools.product([1, 2, 4], repeat=2)))
def test_each_rank_gets_exactly_its_heads(bench, prefill_tp, decode_tp):
    receivers, destination = bench.decode(tp=decode_tp)
    kv = bench.kv(5)
    for rank in range(prefill_tp):
        heads = shard_of(bench.spec, rank, prefill_tp).kv_heads
        send(bench.prefill(rank, prefill_tp), destination, kv[heads.start : heads.stop])
    assert [bench.failure() for _ in range(prefill_tp)] == [""] * prefill_tp

    chunks_of = [{} for _ in receivers]
    while not bench.received_events.empty():
        received = bench.received()
        first_head, heads = receivers[received.rank].take(received.buffer_id)
        assert first_head not in chunks_of[received.rank]
        chunks_of[received.rank][first_head] = heads
    for rank, chunks in enumerate(chunks_of):
        heads = shard_of(bench.spec, rank, decode_tp).kv_heads
        assert torch.equal(torch.cat([chunks[head] for head in sorted(chunks)]), kv[heads.start : heads.stop])


def test_prompts_of_equal_length_keep_their_own_kv_and_staging_stays_under_its_cap(bench):
    (receiver,), destination = bench.decode()
    sender, sent = bench.prefill(), {attempt_id: bench.kv(8) for attempt_id in (1, 2, 3)}
    for attempt_id, kv in sent.items():
        send(sender, destination, kv, attempt_id)
    first, second = bench.received(), bench.received()
    with pytest.raises(queue.Empty):
        bench.received_events.get(timeout=0.3)
    assert torch.equal(receiver.take(second.buffer_id)[1], sent[second.chunk.attempt_id])
    for received in (bench.received(), first):
        assert torch.equal(receiver.take(received.buffer_id)[1], sent[received.chunk.attempt_id])
    assert [bench.failure() for _ in sent] == [""] * 3


@pytest.mark.parametrize("used_before", [False, True])
def test_a_dead_peer_fails_its_sends_and_other_channels_go_on(bench, used_before):
    (_, doomed), (_, healthy), sender = bench.decode("decode-1"), bench.decode("decode-2"), bench.prefill()
    if used_before:
        send(sender, doomed, bench.kv(4))
        assert bench.failure() == ""
    bench.servers[0].stop(None).wait()
    for _ in range(3):
        send(sender, doomed, bench.kv(4))
    assert all("channel to decode-1" in bench.failure() for _ in range(3))
    send(sender, healthy, bench.kv(4))
    assert bench.failure() == ""


@pytest.fixture
def patient_torch(monkeypatch):
    """So that no timeout of torch's is what frees anything."""
    monkeypatch.setattr("workers.kv_transfer.channel.TRANSFER_TIMEOUT_S", 10 * WAIT_S)


def test_a_receiver_that_stalls_in_mid_send_holds_the_window_no_longer_than_its_stream(bench, patient_torch):
    class Stalling(worker_pb2_grpc.KvTransferServicer):
        def OpenChannel(self, requests, context):
            next(requests)
            store = host_store("127.0.0.1", WAIT_S)
            yield ChannelReply(terms=ChannelTerms(store_port=store.port))
            kv_channels.append(Channel(bench.end("decode-1"), store, RECEIVER, False, threading.Event()))
            yield ChannelReply(ready=next(requests).chunk.sequence_number)

    kv_channels, sender = [], bench.prefill()
    destination = Destination(worker_id="decode-1", rank_addresses=[bench.serve(Stalling())])
    for _ in range(3):
        send(sender, destination, bench.kv(4))
    assert all("channel to decode-1" in bench.failure() for _ in range(3))
    kv_channels.clear()


def test_a_sender_that_stalls_in_mid_send_holds_no_buffer_longer_than_its_stream(bench, patient_torch):
    _, destination = bench.decode()
    with rpc.channel(destination.rank_addresses[0]) as channel:
        whole_cap = KvChunk(token_count=STAGING_TOKENS, head_count=bench.spec.kv_heads)
        requests = [ChannelRequest(offer=ChannelOffer(worker_id="decode-1")), ChannelRequest(chunk=whole_cap)]
        replies = worker_pb2_grpc.KvTransferStub(channel).OpenChannel(iter(requests))
        store = join_store("127.0.0.1", next(replies).terms.store_port, WAIT_S)
        kv_channel = Channel(bench.end("prefill-2"), store, SENDER, False, threading.Event())
        assert next(replies).HasField("ready")
    send(bench.prefill(), destination, bench.kv(STAGING_TOKENS))
    assert bench.failure() == ""
    kv_channel.close()


def test_kv_is_not_given_to_another_worker_on_the_same_port(bench):
    _, destination = bench.decode("decode-new")
    destination.worker_id = "decode-old"
    send(bench.prefill(), destination, bench.kv(4))
    assert "this is decode-new" in bench.failure()


@pytest.mark.parametrize(
    ("chunk", "cause"),
    [
        (KvChunk(token_count=2**32 - 1, head_count=2), "does not fit"),
        (KvChunk(token_count=1, first_head=1, head_count=2), "heads that this rank does not hold"),
        (KvChunk(token_count=1, head_count=1, sequence_number=5), "in place of chunk 0"),
        (KvChunk(token_count=1, head_count=1, next_token=10**6), "vocabulary"),
    ],
)
def test_a_bad_header_is_refused_before_any_allocation(bench, chunk, cause):
    _, destination = bench.decode()
    with rpc.channel(destination.rank_addresses[0]) as channel:
        requests = [ChannelRequest(offer=ChannelOffer(worker_id="decode-1")), ChannelRequest(chunk=chunk)]
        replies = worker_pb2_grpc.KvTransferStub(channel).OpenChannel(iter(requests))
        store = join_store("127.0.0.1", next(replies).terms.store_port, WAIT_S)
        kv_channel = Channel(bench.end("prefill-1"), store, SENDER, False, threading.Event())
        with pytest.raises(grpc.RpcError, match=cause):
            next(replies)
        kv_channel.close()
    send(bench.prefill(), destination, bench.kv(STAGING_TOKENS))
    assert bench.failure() == ""


@pytest.mark.parametrize("leaver", ["sender", "receiver"])
def test_a_channel_that_ends_closes_its_files_without_the_garbage_collector(bench, leaver, request):
    """A rank makes so little garbage that a full collection may be hours away."""
    gc.disable()
    request.addfinalizer(gc.enable)
    (receiver,), destination = bench.decode()

    def connect_and_leave():
        if leaver == "receiver":
            destination.rank_addresses[0] = bench.serve(receiver)
        send(sender := bench.prefill(), destination, bench.kv(4))
        assert bench.failure() == ""
        receiver.take(bench.received().buffer_id)
        if leaver == "receiver":
            bench.servers.pop().stop(None).wait()
        sender.close()

    connect_and_leave()
    files = psutil.Process().num_fds()
    for _ in range(6):
        connect_and_leave()
    eventually(lambda: psutil.Process().num_fds() <= files + 6, seconds=10)
