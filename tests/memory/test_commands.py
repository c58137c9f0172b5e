"""`tailrace collection`, on a real `tailrace dev`."""

import asyncio
import json
import os
import signal

import pytest

from tests.memory.fake_embeddings import KEY, PRICE
from tests.support.waiting import eventually

CONFIG = 'app = "tests.client.agents"\n[tenants.acme]\n'


def commands_of(deployment):
    async def collection(*arguments, check=True):
        return await asyncio.to_thread(deployment.cli, "collection", *arguments, check=check)

    return collection


async def test_a_folder_is_ingested_through_a_crash_and_kept_up_to_date(deployment, provider):
    deployment.write(
        f'{CONFIG}[memory.embeddings]\napi = "openai"\nmodel = "fake-small"\nprice = "{PRICE}"\n'
        f'base_url = "{provider.base_url}"\napi_key_env = "EMBEDDING_KEY"\n'
    ).dev(env={"EMBEDDING_KEY": KEY})
    collection, docs = commands_of(deployment), deployment.folder / "docs"
    docs.mkdir()
    (docs / "car.md").write_text("# Care\nThe car [bold]needs\x1b[2J oil.")
    (docs / "old.txt").write_text("Obsolete.")

    provider.allowed = 0
    ingesting = asyncio.create_task(collection("ingest", "notes", "docs"))
    await eventually(lambda: provider.held)
    os.kill(deployment.pids["memory"], signal.SIGKILL)
    provider.release()
    assert "2 added, 0 replaced" in (await ingesting).stdout
    shown = (await collection("search", "notes", "automobile", "-k", "1")).stdout
    assert "[docs/car.md#0-35]" in shown and "[bold]needs\\x1b[2J oil." in shown

    (docs / "old.txt").unlink()
    (docs / "bad.txt").write_bytes(b"caf\xe9")
    again = await collection("ingest", "notes", "docs", check=False)
    assert (again.returncode, again.stdout) == (1, "0 added, 0 replaced, 1 unchanged, 1 removed.\n")
    assert "docs/bad.txt: is not UTF-8" in again.stderr
    listed = json.loads((await collection("list", "notes", "--json")).stdout)
    assert [each["id"] for each in listed["documents"]] == ["docs/car.md"]
    assert "with 1 document." in (await collection("drop", "notes")).stdout


@pytest.mark.slow
async def test_the_default_model_finds_by_meaning(deployment):
    deployment.write(CONFIG).dev()
    collection = commands_of(deployment)
    (deployment.folder / "a.txt").write_text("Kittens purr when they are content.")
    (deployment.folder / "b.txt").write_text("Invoices are payable within thirty days.")
    await collection("ingest", "notes", "a.txt", "b.txt")

    for query, expected in [("happy cat", "a.txt"), ("bill deadline", "b.txt")]:
        hits = json.loads((await collection("search", "notes", query, "--json")).stdout)["hits"]
        assert hits[0]["document_id"] == expected


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_defaults_rank_scifact_well():
    from bench import retrieval

    if not retrieval.SCIFACT.exists():
        pytest.skip(f"There is no {retrieval.SCIFACT}.")
    with retrieval.deployment(["acme"]) as stack:
        assert asyncio.run(retrieval.quality(stack, retrieval.SCIFACT))["default"] >= 0.72
