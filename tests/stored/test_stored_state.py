"""Every release's stored state opens in this one. Never remake a file once it has been released."""

import hashlib
import json
import tarfile

import msgspec
import pytest

from tailrace import Client
from tailrace.bus import connect
from tailrace.bus.journal import JetStreamJournal
from tailrace.engine.fold import replay
from tailrace_cli.backup.tables import migrations_of
from tests.backup.kit import ledger_agrees, restore, resume
from tests.stored.project import AGENTS, EXPECTED, RELEASES, settings_overrides  # noqa: F401
from tests.support.waiting import eventually


def assert_kept(old, new, place):
    """A release may add fields, but must give each old one its old value."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            assert key in new, f"{place} has lost {key}"
            assert_kept(value, new[key], f"{place}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, pair in enumerate(zip(old, new, strict=True)):
            assert_kept(*pair, f"{place}[{number}]")
    else:
        assert old == new, place


@pytest.mark.no_replay("Its runs were begun by another release.")
@pytest.mark.parametrize("release", sorted(file.name for file in RELEASES.iterdir()))
@pytest.mark.unmigrated
async def test_it_opens_and_its_waiting_runs_go_on(release, stack, tmp_path):
    with tarfile.open(RELEASES / release) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / EXPECTED).read_text())
    for schema, digests in expected["migrations"].items():
        for name, digest in digests.items():
            script = migrations_of(schema)[name].read_bytes()
            assert hashlib.sha256(script).hexdigest() == digest, (
                f"{name} was released: add another."
            )

    assert not (await restore(stack, tmp_path)).unreadable_runs
    async with connect(stack.settings, "test") as bus:
        for run, old in expected["events"].items():
            entries = await JetStreamJournal(bus).read("acme", run)
            events = [event for entry in entries for event in entry.events]
            replay(events)
            assert_kept(old, json.loads(msgspec.json.encode(events[: len(old)])), run)

    await stack.up(*AGENTS)
    await stack.start("memory")
    for path, old in expected["answers"].items():
        assert_kept(old, await stack.ok("GET", path), path)
    assert (await ledger_agrees(stack))["entries"] == expected["entries"]
    assert (await stack.ok("GET", "/v1/schedules/digest"))["cron"] == "0 0 1 1 *"
    assert "ann" in [each["name"] for each in (await stack.ok("GET", "/v1/budgets"))["budgets"]]
    async with Client(stack.url, expected["token"]) as client:
        ann = client.memory(user="ann")
        assert "Oslo" in str(await ann.recall("Where does Ann live?"))
        assert await ann.profile() == {"diet": "vegan"}
        assert "a week" in str(await client.collection("handbook").search("refunds"))

    await resume(stack)
    await stack.ok("DELETE", "/v1/switches", who="operator", agent="chat")
    waiting = expected["waiting"]
    await stack.ok("POST", f"/v1/runs/{waiting['wirer']}/resolve", {"outcome": "happened"})

    async def asked():
        return (await stack.ok("GET", "/v1/approvals"))["approvals"]

    [approval] = await eventually(asked)
    await stack.ok("POST", f"/v1/approvals/{approval['id']}", {"decision": "approve"})
    outputs = {agent: (await stack.result(run))["output"] for agent, run in waiting.items()}
    assert outputs == {"signer": "Signed.", "wirer": "Wired.", "chat": "Message 3."}
    await ledger_agrees(stack)
