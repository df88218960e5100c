import asyncio
from dataclasses import dataclass, field

import pytest
from aiohttp import web

from loadgen.batch import job


@dataclass
class Echo:
    """Answers a prompt with the same in capitals."""

    url: str = ""
    fault: object = None  # called with each body; may return a status to fail with, or "drop"
    room: int = 10_000  # open requests, beyond which it refuses
    running: int = 0  # what its status reports
    healthy: bool = True
    gate: asyncio.Event = field(default_factory=asyncio.Event)
    bodies: list = field(default_factory=list)
    open: int = 0
    refused: int = 0

    async def complete(self, request):
        body = await request.json()
        if self.open >= self.room:
            self.refused += 1
            return web.json_response({"error": {"message": "full"}}, status=429, headers={"Retry-After": "0"})
        self.bodies.append(body)
        self.open += 1
        try:
            await self.gate.wait()
            await asyncio.sleep(0.002)
        finally:
            self.open -= 1
        fault = (404 if body["model"] != "mock" else None) or (self.fault and self.fault(body))
        if fault == "drop":
            request.transport.close()
            return web.Response()
        if fault:
            return web.json_response({"error": {"message": "it went wrong"}}, status=fault)
        choice = {"text": str(body.get("prompt") or body["messages"]).upper()}
        usage = {"completion_tokens": body.get("max_tokens", 2)}
        return web.json_response({"id": "cmpl-1", "choices": [choice], "usage": usage})

    async def models(self, _):
        return web.json_response({"data": [{"id": "mock"}]})

    async def health(self, _):
        return web.json_response({"error": {"message": "no worker"}}, status=200 if self.healthy else 503)

    async def cluster(self, _):
        return web.json_response({"workers": [{"running": self.running}]})


@pytest.fixture
async def echo(monkeypatch):
    monkeypatch.setattr(job, "RETRY_S", 0.01)
    monkeypatch.setattr(job, "WATCH_INTERVAL_S", 0.01)
    server, app = Echo(), web.Application()
    server.gate.set()
    app.router.add_post("/v1/completions", server.complete)
    app.router.add_post("/v1/chat/completions", server.complete)
    app.router.add_get("/v1/models", server.models)
    app.router.add_get("/v1/cluster", server.cluster)
    app.router.add_get("/health", server.health)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield server
    await runner.cleanup()
