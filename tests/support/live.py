"""Driving a real `baton serve` as its users do."""

import http.client
import json
import os
import secrets
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property

import grpc
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from loadgen.clients.local_cluster import LocalCluster
from protos.admin_pb2 import DrainRequest
from protos.admin_pb2_grpc import AdminStub
from protos.inference_pb2 import GenerateRequest, SamplingParams, TokenIds
from protos.inference_pb2_grpc import InferenceStub

WAYS_TO_ASK = ("grpc-stream", "grpc-unary", "http-stream", "http-whole")
SEEDED = {"temperature": 1.0, "top_p": 0.9, "seed": 11}
BATON = [sys.executable, "-m", "deploy.cli.main"]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return result


def concurrently(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def greedy(prompt_ids, max_tokens, cache_salt="", **sampling):
    params = SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens} | sampling)
    return GenerateRequest(token_ids=TokenIds(ids=prompt_ids), sampling=params, cache_salt=cache_salt)


def tokens_of(stream):
    return [token for message in stream for token in message.token_ids]


def fresh_salt():
    """A request with this salt finds nothing that earlier tests left in the prefix cache."""
    return secrets.token_hex(8)


def survivors(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process.cmdline())
    return running


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Client:
    """What a test does with a router's two ports."""

    http_url: str
    grpc_url: str

    def connect(self, http_port, grpc_port):
        self.http_url, self.grpc_url = f"http://127.0.0.1:{http_port}", f"grpc://127.0.0.1:{grpc_port}"
        return self

    @cached_property
    def grpc(self):
        return InferenceStub(grpc.insecure_channel(self.grpc_url.removeprefix("grpc://")))

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.http_url}/v1", api_key="unused", max_retries=0)

    @cached_property
    def model(self):
        return self.openai.models.list().data[0].id

    def get(self, path):
        with urllib.request.urlopen(self.http_url + path) as response:
            return response.read().decode()

    def healthy(self):
        with suppress(urllib.error.URLError):
            return self.get("/health") is not None
        return False

    def status(self):
        return json.loads(self.get("/v1/cluster"))

    def workers(self, role=None):
        return [worker for worker in self.status()["workers"] if role in (None, worker["role"])]

    def worker_ids(self):
        return {worker["id"] for worker in self.workers()}

    def ready_ids(self, role):
        return {worker["id"] for worker in self.workers(role) if worker["state"] == "ready"}

    def drain(self, worker_id):
        with grpc.insecure_channel(self.grpc_url.removeprefix("grpc://")) as channel:
            AdminStub(channel).Drain(DrainRequest(worker_id=worker_id))

    def baton(self, *arguments):
        """Runs a client command against this router, and returns what it printed."""
        return subprocess.check_output([*BATON, *arguments, "--url", self.grpc_url], text=True)

    def metric(self, name, **labels):
        return sum(self._samples(name, labels))

    def rise(self, name, **labels):
        """Returns a function that says how far a counter has risen since this call.

        A scrape shows a worker that is slow to answer as of its last heartbeat. So a test that knows what to
        expect passes it as `awaiting`, and gets the rise once it is at least that.
        """

        def read():
            # A router that is out of sync with the others leaves the counters out, which is not a 0.
            return sum(eventually(lambda: self._samples(name, labels)))

        def risen(awaiting=0):
            if awaiting:
                with suppress(AssertionError):  # The caller's comparison shows what came instead.
                    eventually(lambda: read() - before >= awaiting, seconds=10)
            return read() - before

        before = read()
        return risen

    def _samples(self, name, labels):
        families = text_string_to_metric_families(self.get("/metrics"))
        samples = [sample for family in families for sample in family.samples]
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    def processes(self):
        """Every process of the cluster. Only a subclass that has a `process` can say."""
        command = psutil.Process(self.process.pid)
        return [command, *command.children(recursive=True)]

    def ranks_of(self, worker):
        """Looks among the cluster's own processes, so that a test never signals any other."""
        ours = {process.pid: process for process in self.processes()}
        return [ours[pid] for pid in worker["pids"]]

    def was_retried_from(self, worker):
        return any("attempt" in line and worker["id"] in line for line in self.output)

    def over_grpc(self, prompt_ids, max_tokens, **sampling):
        return tokens_of(self.grpc.Generate(greedy(prompt_ids, max_tokens, **sampling)))

    def over_http(self, prompt_ids, max_tokens, cache_salt=""):
        chunks = self.openai.completions.create(
            model=self.model,
            prompt=prompt_ids,
            max_tokens=max_tokens,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True, "return_token_ids": True}
            | ({"cache_salt": cache_salt} if cache_salt else {}),
        )
        return [token for chunk in chunks for token in chunk.choices[0].token_ids]

    def begin(self, api, prompt_ids, max_tokens):
        """Sends a request in one of the `WAYS_TO_ASK`, and returns a function that disconnects it."""
        if api.startswith("grpc"):
            method = self.grpc.Generate if api == "grpc-stream" else self.grpc.Complete.future
            return method(greedy(prompt_ids, max_tokens, fresh_salt())).cancel
        body = {"model": self.model, "prompt": prompt_ids, "max_tokens": max_tokens, "ignore_eos": True}
        payload = json.dumps(body | {"stream": api == "http-stream", "cache_salt": fresh_salt()})
        connection = http.client.HTTPConnection(self.http_url.removeprefix("http://"))
        connection.request("POST", "/v1/completions", payload, {"Content-Type": "application/json"})
        return connection.close

    def begin_decoding(self, request):
        """Returns a stream that has reached a decode worker, its tokens so far, and that worker."""
        stream = self.grpc.Generate(request)
        begun = [*next(stream).token_ids, *next(stream).token_ids]
        (worker,) = [each for each in self.workers("decode") if each["running"]]
        return stream, begun, worker

    def assert_matches(self, cases, *apis):
        """`cases` are (prompt ids, expected tokens), all sent at once through each API in turn. The first
        round finds nothing in the prefix cache, and the later rounds find what the first left."""
        salt = fresh_salt()
        for api in apis or (self.over_grpc, self.over_http):
            answers = concurrently(lambda case, api=api: api(case[0], len(case[1]), cache_salt=salt), cases)
            assert answers == [expected for _, expected in cases]
        self.assert_clean()

    def assert_clean(self):
        eventually(
            lambda: (
                not any(w["kv_pages_held"] or w["running"] or w["waiting"] for w in self.workers())
                and not self.metric("baton_open_transfers")
            ),
            seconds=10,  # This is well inside a lease, so an expiry cannot pass for a clean-up.
        )


class Live(Client, LocalCluster):
    """`baton serve` with these arguments, on Ray."""

    def __init__(self, *arguments):
        super().__init__([str(argument) for argument in arguments])
