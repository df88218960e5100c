"""The router's stream to a worker, over a real socket."""

import asyncio

from cluster import rpc
from protos import worker_pb2_grpc
from protos.control_pb2 import Member
from protos.worker_pb2 import LogitsProcessingSpec, Report, Submit
from router.dispatch.session import GrpcSession


class Echo(worker_pb2_grpc.WorkerServicer):
    """Reports the attempt ids that it is sent, in the order in which an engine would act on them."""

    def Session(self, commands, context):
        for message in commands:
            yield Report(admitted=[*(submit.attempt_id for submit in message.submits), *message.cancels])


async def test_a_burst_larger_than_a_message_may_be_arrives_in_order():
    server, reports, attempt_ids = rpc.server(1), asyncio.Queue(), []
    worker_pb2_grpc.add_WorkerServicer_to_server(Echo(), server)
    member = Member(address=f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    session = GrpcSession(member, reports.put_nowait, lambda: reports.put_nowait(None))
    try:
        logits_processing = LogitsProcessingSpec(grammar="x" * 2**19)
        session.commands().submits.extend(
            Submit(attempt_id=attempt_id, logits_processing=logits_processing) for attempt_id in range(128)
        )
        session.commands().cancels.append(7)
        while len(attempt_ids) < 129 and (report := await asyncio.wait_for(reports.get(), 60)):
            attempt_ids += report.admitted
        assert attempt_ids == [*range(128), 7]
    finally:
        session.close()
        server.stop(None)
