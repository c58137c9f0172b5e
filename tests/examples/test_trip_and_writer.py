"""The trip and the writer, by the commands of their READMEs."""

import json
import shutil
import sqlite3
import textwrap
from contextlib import closing

from tests.support.deployment import REPOSITORY
from tests.support.waiting import eventually

LOSES_THE_ANSWER = textwrap.dedent("""
    from agency import Agency
    from agents import pay, trip

    def charge_then_drop(*arguments, charge=Agency.charge, **options):
        charge(*arguments, **options)
        raise ConnectionError

    Agency.charge, pay.timeout = charge_then_drop, 1
""")


def copy_of(example, deployment):
    ignored = shutil.ignore_patterns(".tailrace")
    source = REPOSITORY / "examples" / example
    shutil.copytree(source, deployment.folder, dirs_exist_ok=True, ignore=ignored)
    return deployment


def answer(deployment, *command):
    return json.loads(deployment.cli(*command, "--json").stdout)


async def test_a_trip_is_paid_once_if_approved_and_released_if_not(deployment):
    copy_of("trip", deployment).write(unlucky=LOSES_THE_ANSWER).dev(env={"TAILRACE_APP": "unlucky"})
    cities = "Lisbon", "Oslo", "Rome"
    runs = [deployment.cli("run", "trip", city, "--no-wait").stdout.strip() for city in cities]

    def all_asking():
        pending = answer(deployment, "approvals", "list")["approvals"]
        return len(pending) == 3 and {each["run_id"]: each["id"] for each in pending}

    asked = await eventually(all_asking)
    deployment.cli("approvals", "approve", asked[runs[0]])
    deployment.cli("approvals", "deny", asked[runs[1]])
    deployment.cli("runs", "cancel", runs[2], check=False)
    paid, denied = (deployment.cli("runs", "show", run, "--follow").stdout for run in runs[:2])

    assert "learnt by reconcile" in paid and "booked and paid for" in paid
    assert "cancelled both" in denied
    with closing(sqlite3.connect(deployment.state / "agency.db")) as agency:
        assert agency.execute("SELECT amount_usd FROM payments").fetchall() == [(600,)]
        assert dict(agency.execute("SELECT what, status FROM reservations")) == {
            f"{kind}, {city}": "held" if city == "Lisbon" else "cancelled"
            for kind in ("flight", "hotel")
            for city in cities
        }


def test_the_writer_revises_until_the_reviewer_approves(deployment):
    copy_of("writing", deployment).dev()
    result = answer(deployment, "run", "writer", "The shop opens on Sundays")
    assert result["output"] == {"text": "The shop opens on Sundays.", "drafts": 2}
    reviews = answer(deployment, "runs", "list", "--parent", result["run_id"])["runs"]
    assert [each["agent"] for each in reviews] == ["reviewer"] * 2
