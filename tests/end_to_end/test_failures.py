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
from tests.support.live import concurrently, eventually, greedy, survivors

SEEDED = {"temperature": 1.0, "top_p": 0.9, "seed": 11}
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


def tokens_of(stream):
    return [token for message in stream for token in message.token_ids]


def ranks_of(cluster, worker):
    ours = {process.pid: process for process in cluster.processes()}
    return [ours[pid] for pid in worker["pids"]]


def ids_of(cluster):
    return {worker["id"] for worker in cluster.workers()}


def begin(cluster, request):
    """A stream that has reached a decode worker, its tokens so far, and that worker."""
    stream = cluster.grpc.Generate(request)
    begun = [*next(stream).token_ids, *next(stream).token_ids]
    (worker,) = [each for each in cluster.workers("decode") if each["running"]]
    return stream, begun, worker


def was_retried_from(cluster, worker):
    return any("attempt" in line and worker["id"] in line for line in cluster.output)


@pytest.mark.parametrize(
    ("how", "rank"),
    [
        (KILL, 0),
        (FREEZE, 1),
        *(pytest.param(*each, marks=pytest.mark.long) for each in [(KILL, 1), (FREEZE, 0)]),
    ],
)
def test_spares_take_over_from_a_decode_rank_and_a_prefill_worker(tiny_cluster, how, rank):
    cluster, prompts = tiny_cluster, [[int(how), rank, index] * 30 for index in range(6)]
    expected, before = cluster.over_grpc([4, 5], 250, **SEEDED), ids_of(cluster)
    cluster.assert_clean()
    prefiller = cluster.workers("prefill")[0]
    ranks = {worker["id"]: ranks_of(cluster, worker) for worker in cluster.workers()}
    (prefill_rank,) = ranks[prefiller["id"]]

    stream, begun, decoder = begin(cluster, greedy([4, 5], 250, **SEEDED))
    ranks[decoder["id"]][rank].send_signal(how)
    prefill_rank.suspend()  # So that the prompts placed there are still there when it dies.
    with ThreadPoolExecutor(len(prompts)) as pool:
        others = [pool.submit(cluster.over_grpc, ids, 20, **SEEDED) for ids in prompts]
        wait(others, return_when=FIRST_COMPLETED)
        with suppress(psutil.NoSuchProcess):
            prefill_rank.send_signal(how)

    assert begun + tokens_of(stream) == expected
    assert [other.result() for other in others] == [cluster.over_grpc(ids, 20, **SEEDED) for ids in prompts]
    assert was_retried_from(cluster, decoder) and was_retried_from(cluster, prefiller)
    eventually(lambda: not survivors([prefill_rank, *ranks[decoder["id"]]]))
    eventually(lambda: before - ids_of(cluster) == {decoder["id"], prefiller["id"]})


def test_a_reservation_is_freed_when_the_client_leaves_and_the_prefill_worker_stalls(tiny_cluster):
    prefillers = [
        rank for worker in tiny_cluster.workers("prefill") for rank in ranks_of(tiny_cluster, worker)
    ]
    for rank in prefillers:
        rank.suspend()
    stream = tiny_cluster.grpc.Generate(greedy([9] * 100, 50))
    eventually(lambda: any(worker["kv_pages_held"] for worker in tiny_cluster.workers("decode")))
    stream.cancel()
    for rank, how in zip(prefillers, (KILL, signal.SIGCONT), strict=True):
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(how)
    eventually(lambda: prefillers[0].pid not in [worker["pids"][0] for worker in tiny_cluster.workers()])
    tiny_cluster.assert_clean()


def test_a_worker_of_another_dtype_is_refused(tiny_cluster):
    with pytest.raises(SetupError, match="its dtype is float16"):
        tiny_cluster.add_worker("prefill", dtype="float16")


def test_junk_on_every_port_of_every_rank_harms_no_worker_and_no_link(tiny_cluster):
    def answers(salt):
        return concurrently(lambda index: tiny_cluster.over_grpc([salt, index] * 20, 5), range(8))

    expected, before = answers(1), ids_of(tiny_cluster)
    migrations = tiny_cluster.metric("baton_request_migrations_total")
    ports = [
        connection.laddr.port
        for worker in tiny_cluster.workers()
        for rank in ranks_of(tiny_cluster, worker)
        for connection in rank.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(ports) > 12  # Those of six ranks and two TP groups, and the links'.
    for port in ports:
        for junk in JUNK:
            with socket.create_connection(("127.0.0.1", port)) as connection, suppress(ConnectionError):
                connection.sendall(junk)
    answers(2)
    assert answers(1) == expected
    assert ids_of(tiny_cluster) == before
    assert tiny_cluster.metric("baton_request_migrations_total") == migrations


def test_a_worker_answers_only_calls_that_have_the_token_and_are_well_formed(tiny_cluster):
    (rank,) = ranks_of(tiny_cluster, tiny_cluster.workers("prefill")[0])
    listening = [c.laddr for c in rank.net_connections() if c.status == psutil.CONN_LISTEN]
    (port,) = [address.port for address in listening if address.ip.startswith("::ffff:")]  # gRPC's way.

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
