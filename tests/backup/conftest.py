import pytest

from tests.backup.kit import embedding, empty_stack
from tests.support.fake_trackers import SIGNING_SECRET
from tests.webhooks.kit import sender_tables


@pytest.fixture
async def settings_overrides(monkeypatch):
    monkeypatch.setenv("TAILRACE_SECRET_ACME__HOOK", SIGNING_SECRET)
    tickets = sender_tables("", agent="payer")["standard"]
    async with embedding(monkeypatch) as memory:
        yield {"memory": memory, "webhooks": {"senders": {"tickets": tickets}}}


@pytest.fixture
async def second(make_settings, postgres_server, tmp_path, monkeypatch):
    async with empty_stack(make_settings, postgres_server, tmp_path / "nats", monkeypatch) as stack:
        yield stack


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "backup"
