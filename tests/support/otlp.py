"""An OTLP receiver on loopback, for both of the protocol's transports."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


class Receiver(services.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services, self.urls = [], set(), {}

    def Export(self, request, _context):
        for group in request.resource_spans:
            self.services.add(attributes(group.resource)["service.name"])
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def children(self, span_id):
        return [span for span in self.spans if span.parent_span_id == span_id]


@contextmanager
def receiving():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                receiver.Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(receiver, server)
    receiver.urls["grpc"] = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        receiver.urls["http"] = f"http://127.0.0.1:{http.server_port}/v1/traces"
        threading.Thread(target=http.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield receiver
        finally:
            http.shutdown()
            server.stop(None)
