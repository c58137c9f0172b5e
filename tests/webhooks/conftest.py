import pytest

from tests.support.fake_trackers import API_TOKEN, SIGNING_SECRET, FakeTrackers


@pytest.fixture
def settings_overrides():
    return {"egress": {"allow": ["127.0.0.1"]}, "webhooks": {"retry_delays": [0.01, 0.01]}}


@pytest.fixture
async def trackers(monkeypatch):
    monkeypatch.setenv("TAILRACE_SECRET_ACME__HOOK", SIGNING_SECRET)
    monkeypatch.setenv("TAILRACE_SECRET_ACME__API", API_TOKEN)
    async with FakeTrackers().serving() as fake:
        yield fake
