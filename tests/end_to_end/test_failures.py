"""Real processes die, freeze and get junk, and every stream goes on with the same tokens."""

import random
import signal
import socket
import struct
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress

import grpc
import psutil
import pytest

from cluster import rpc
from cluster.errors import SetupError
from protos.worker_pb2 import InspectRequest
from protos.worker_pb2_grpc import WorkerStub
from tests.support.live import SEEDED, concurrently, eventually, greedy, survivors, tokens_of

KILL, FREEZE = signal.SIGKILL, signal.SIGSTOP
# A torch store takes these four bytes as proof that its caller is torch.
STORE_GREETING = b"\0" + struct.pack("<I", 0x3C85F7CE)
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
JUNK = [
    b"",
    b"\0",
    b"\xff" * 4096,
    bytes(4096),
    random.Random(0).randbytes(4096),
    b"GET / HTTP/1.1\r\n\r\n",
    HTTP2_GREETING + b"\xff" * 64,
    STORE_GREETING + b"\1" + struct.pack("<Q", 2**62),
    STORE_GREETING + b"\xfe",
]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("how", [KILL, FREEZE], ids=["kill", "freeze"])
def test_spares_take_over_from_a_decode_rank_and_a_prefill_worker(tiny_cluster, how, rank):
    cluster, prompts = tiny_cluster, [[int(how), rank, index] * 30 for index in range(6)]
    expected, before = cluster.over_grpc([4, 5], 250, **SEEDED), cluster.worker_ids()
    cluster.assert_clean()
    prefill_worker = cluster.workers("prefill")[0]
    ranks = {worker["id"]: cluster.ranks_of(worker) for worker in cluster.workers()}
    (prefill_rank,) = ranks[prefill_worker["id"]]

    stream, begun, decode_worker = cluster.begin_decoding(greedy([4, 5], 250, **SEEDED))
    ranks[decode_worker["id"]][rank].send_signal(how)
    prefill_rank.suspend()  # The prompts that are placed on it must still be there when it dies.
    with ThreadPoolExecutor(len(prompts)) as pool:
        others = [pool.submit(cluster.over_grpc, ids, 20, **SEEDED) for ids in prompts]
        wait(others, return_when=FIRST_COMPLETED)
        with suppress(psutil.NoSuchProcess):
            prefill_rank.send_signal(how)

    assert begun + tokens_of(stream) == expected
    assert [other.result() for other in others] == [cluster.over_grpc(ids, 20, **SEEDED) for ids in prompts]
    assert cluster.was_retried_from(decode_worker) and cluster.was_retried_from(prefill_worker)
    eventually(lambda: not survivors([prefill_rank, *ranks[decode_worker["id"]]]))
    eventually(lambda: before - cluster.worker_ids() == {decode_worker["id"], prefill_worker["id"]})


def test_a_reservation_is_freed_when_the_client_leaves_and_the_prefill_worker_stalls(tiny_cluster):
    prefill_ranks = [
        rank for worker in tiny_cluster.workers("prefill") for rank in tiny_cluster.ranks_of(worker)
    ]
    for rank in prefill_ranks:
        rank.suspend()
    stream = tiny_cluster.grpc.Generate(greedy([9] * 100, 50))
    eventually(lambda: any(worker["kv_pages_held"] for worker in tiny_cluster.workers("decode")))
    stream.cancel()
    for rank, how in zip(prefill_ranks, (KILL, signal.SIGCONT), strict=True):
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(how)
    eventually(lambda: prefill_ranks[0].pid not in [worker["pids"][0] for worker in tiny_cluster.workers()])
    tiny_cluster.assert_clean()


def test_a_worker_of_another_dtype_is_refused(tiny_cluster):
    with pytest.raises(SetupError, match="its dtype is float16"):
        tiny_cluster.add_worker("prefill", dtype="float16")


def test_junk_on_every_port_of_every_rank_harms_no_worker_and_no_kv_channel(tiny_cluster):
    def answers(salt):
        return concurrently(lambda index: tiny_cluster.over_grpc([salt, index] * 20, 5), range(8))

    expected, before = answers(1), tiny_cluster.worker_ids()
    migrations = tiny_cluster.metric("baton_request_migrations_total")
    ports = [
        connection.laddr.port
        for worker in tiny_cluster.workers()
        for rank in tiny_cluster.ranks_of(worker)
        for connection in rank.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(ports) > 12  # Six ranks, two TP groups and the KV channels have ports.
    for port in ports:
        for junk in JUNK:
            with socket.create_connection(("127.0.0.1", port)) as connection, suppress(ConnectionError):
                connection.sendall(junk)
    answers(2)
    assert answers(1) == expected
    assert tiny_cluster.worker_ids() == before
    assert tiny_cluster.metric("baton_request_migrations_total") == migrations


def test_a_worker_answers_only_calls_that_have_the_token_and_are_well_formed(tiny_cluster):
    (rank,) = tiny_cluster.ranks_of(tiny_cluster.workers("prefill")[0])
    listening = [c.laddr for c in rank.net_connections() if c.status == psutil.CONN_LISTEN]
    # Of a rank's ports, only gRPC's has an IPv4-mapped address.
    (port,) = [address.port for address in listening if address.ip.startswith("::ffff:")]

    def refusal(channel, message):
        with channel, pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary("/baton.internal.Worker/Inspect")(message)
        return raised.value.code()

    target = f"127.0.0.1:{port}"
    assert refusal(grpc.insecure_channel(target), b"") == grpc.StatusCode.UNAUTHENTICATED
    assert refusal(rpc.channel(target), b"\xff" * 9) == grpc.StatusCode.INTERNAL
    assert refusal(rpc.channel(target), bytes(65 << 20)) == grpc.StatusCode.RESOURCE_EXHAUSTED
    with rpc.channel(target) as channel:
        assert WorkerStub(channel).Inspect(InspectRequest()).turns
