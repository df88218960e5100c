"""The real dispatcher with no engines behind it: a test writes each worker's reports itself."""

from cluster.config.settings import Settings
from protos.control_pb2 import Compatibility, Member, Membership, Profile
from protos.worker_pb2 import Capacity, ClassCapacity, Commands, Logprobs, Report
from router.dispatch.dispatcher import Dispatcher
from router.metrics.requests import RequestMetrics

PROFILE = Profile(
    kv_pages_total=1000,
    max_batch_size=8,
    max_step_tokens=32,
    local_prefill_tokens=5,
    compatibility=Compatibility(page_size=4),
)


class ScriptedWorker:
    """A transport that keeps every command in `sent`."""

    def __init__(self, on_report, on_lost):
        self.sent, self._on_report, self.lose = Commands(), on_report, on_lost

    def commands(self):
        return self.sent

    def close(self):
        pass

    def report(self, **fields):
        self._on_report(Report(**fields))

    def report_capacity(self, **fields):
        """Reports that it has seen every command. It is idle unless `fields` say otherwise."""
        room = ClassCapacity(**{"free_kv_tokens": 4000, "free_batch_slots": 8} | fields)
        self.report(
            capacity=Capacity(serial=self.sent.serial, classes=[room, room], expected_answer_tokens=50)
        )

    def report_tokens(self, attempt_id, start, token_ids, **fields):
        """Each token's logprob is its id, negated."""
        positions = range(start, start + len(token_ids))
        self.report(
            attempt_ids=[attempt_id] * len(token_ids),
            positions=positions,
            token_ids=token_ids,
            logprobs=[
                Logprobs(attempt_id=attempt_id, position=position, logprob=-token_id)
                for position, token_id in zip(positions, token_ids, strict=True)
            ],
            **fields,
        )


def scripted_cluster(*names, profile=PROFILE, **settings):
    """Returns a dispatcher and its workers. A name such as "decode-1" gives the role."""
    workers = {}

    def connect(member, on_report, on_lost):
        workers[member.id] = ScriptedWorker(on_report, on_lost)
        return workers[member.id]

    dispatcher = Dispatcher(connect, RequestMetrics(), Settings(**settings), clock=lambda: 1000.0)
    members = [
        Member(id=name, role=name.partition("-")[0], state="ready", address=name, profile=profile)
        for name in names
    ]
    dispatcher.update(Membership(members=members))
    for worker in workers.values():
        worker.report()
    return dispatcher, list(workers.values())
