import pytest

from tests.factory.shop import opened


@pytest.fixture
async def shop(tmp_path):
    async with opened(tmp_path) as shop:
        yield shop
