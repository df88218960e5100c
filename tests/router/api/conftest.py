import pytest

from tests.router.api.harness import serving


@pytest.fixture
async def server():
    async with serving() as running:
        yield running
