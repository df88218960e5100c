import asyncio
from types import SimpleNamespace

import pytest

from tests.router.api.harness import serving


@pytest.fixture(autouse=True)
def quick_polling(monkeypatch):
    """uvicorn sleeps 0.1 s twice as it stops, which is longer than most of these tests take."""
    hurried = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 20)})
    monkeypatch.setattr("uvicorn.server.asyncio", hurried)
    monkeypatch.setattr("router.api.grpc.health.HEALTH_WATCH_INTERVAL_S", 0.01)


@pytest.fixture
async def server():
    async with serving() as running:
        yield running
