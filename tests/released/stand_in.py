"""A small HTTP server that the commands take for a Baton cluster. It answers at once; a word is a token."""

import json
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

PEER = "stand-in"
COUNTERS = ("prefill_tokens", "prompt_slots", "useful_slot_steps", "held_slot_steps")
WORKER = {"id": "decode-1", "role": "decode", "state": "ready", "dtype": "float32", "kv_pages_total": 4096}
TIMINGS = dict.fromkeys(("queue_seconds", "prefill_seconds", "transfer_seconds", "decode_seconds"), 1e-5)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/metrics":
            lines = [f"baton_{name}_total {len(self.server.prompts)}" for name in COUNTERS]
            lines += [
                f'baton_process_{name}{{process="router"}} 9'
                for name in ("open_files", "resident_memory_bytes")
            ]
            self.reply("\n".join(lines) + "\n", "text/plain")
        elif self.path == "/v1/cluster":
            self.reply(json.dumps({"model": "tiny", "workers": [WORKER], "max_model_len": 4096}))
        else:
            self.reply(json.dumps({"data": [{"id": "tiny", "max_model_len": 4096}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        self.server.prompts.append(prompt)
        count = body.get("max_tokens") or body.get("max_completion_tokens") or 0
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": count}
        sampled = body.get("temperature", 1) >= 0 and 0 < body.get("top_p", 1) <= 1
        if not prompt or count < 1 or sum(usage.values()) > 4096 or not sampled:
            return self.reply(json.dumps({"error": {"message": "invalid"}}), status=400)
        choices = [{"index": 0, "text": word} for word in continuation(prompt, count)]
        choices[-1]["finish_reason"] = "length"
        if not body.get("stream"):
            return self.reply(json.dumps({"id": "cmpl-1", "choices": choices[-1:], "usage": usage}))
        chunks = [{"choices": [choice]} for choice in choices]
        chunks.append({"choices": [], "usage": usage, "timings": TIMINGS})
        events = "".join(
            f"data: {json.dumps({'object': 'text_completion', **chunk})}\n\n" for chunk in chunks
        )
        return self.reply(events + "data: [DONE]\n\n", "text/event-stream")

    def reply(self, text, content_type="application/json", status=200):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def handle(self):
        with suppress(ConnectionError, json.JSONDecodeError):  # A soak cancels some requests on purpose.
            super().handle()

    def log_message(self, *_):
        pass


def continuation(prompt, count):
    """Completes a repeated line as a model would, because the canaries of a soak check that."""
    *earlier, last = prompt.split("\n")
    words = (earlier[-1].removeprefix(last) if earlier and earlier[-1].startswith(last) else prompt).split()
    return [f" {words[index % len(words)]}" for index in range(count)]


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def stand_in(port=0):
    with Server(("127.0.0.1", port), Handler) as server:
        server.prompts, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def stand_ins_for_clusters():
    """A benchmark that starts `baton serve`, or the peer `stand-in PORT`, gets a stand-in on that port."""
    sleep = time.sleep

    class Popen(subprocess.Popen):
        def __init__(self, command, **options):
            if command[0] == PEER or "--http-port" in command:
                port = command[1] if command[0] == PEER else command[command.index("--http-port") + 1]
                servers.enter_context(stand_in(int(port)))
                command = ["sh", "-c", "echo 'Baton is ready'; exec sleep 120"]
            super().__init__(command, **options)

    # A benchmark lets a server settle for a second before each turn, which a stand-in does not need.
    brief_sleep = patch("time.sleep", lambda seconds: sleep(min(seconds, 0.001)))
    with ExitStack() as servers, patch("subprocess.Popen", Popen), brief_sleep:
        yield
