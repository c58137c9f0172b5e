"""`tailrace dev` follows edits."""

import shutil
import threading

from tailrace_cli.dev.edits import folders_of, is_source, watching_edits
from tests.dev.test_dev import CONFIG, result, submit
from tests.support.waiting import eventually

AGENTS = '''
import asyncio
from pathlib import Path

from tailrace import Agent, tool
from tailrace.models.scripted import call


@tool(timeout=60)
async def pay() -> str:
    """Pay, once the file `go` exists."""
    with open("paid", "a") as paid:
        paid.write("x")
    while not Path("go").exists():
        await asyncio.sleep(0.02)
    return "Paid."


def script(request):
    return call("pay") if len(request.messages) == 1 else "VERSION"


greeter = Agent("greeter", model="smart", tools=[pay])
'''


async def test_edits_good_and_bad_lose_no_run_and_repeat_no_write(deployment):
    project = deployment.write(CONFIG, agents=AGENTS.replace("VERSION", "First."))
    dev, paid = project.dev(without=["memory"]), project.folder / "paid"
    before = project.pids
    run = await submit(project, "in flight")
    await eventually(paid.exists)

    project.write(agents="def broken(")
    await eventually(lambda: "could not reload" in dev.output())
    assert "SyntaxError" in dev.output()
    await eventually(lambda: project.pids == before)

    project.write(agents="import time\nopen('hanging', 'w')\ntime.sleep(600)")
    await eventually((project.folder / "hanging").exists)
    project.write(agents=AGENTS.replace("VERSION", "The second."))
    await eventually(lambda: "has reloaded" in dev.output() and "Draining: 1" in dev.output())
    (project.folder / "go").touch()

    assert (await result(project, run))["output"] == "The second."
    assert paid.read_text() == "x"
    await eventually(lambda: project.pids.keys() == before.keys())
    assert {name for name, pid in project.pids.items() if pid != before[name]} == {"runner-default"}
    assert dev.stop() == 0 and project.survivors() == []


def test_only_the_projects_own_sources_count(tmp_path):
    config = tmp_path / "tailrace.toml"
    for folder in ("shop/prompts", ".tailrace/nats", "env/lib", "shop/__pycache__"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "env/pyvenv.cfg").touch()
    assert set(folders_of(tmp_path)) == {tmp_path, tmp_path / "shop", tmp_path / "shop/prompts"}

    sources = ["tailrace.toml", "shop/tools.py", "shop/prompts/tone/2.md"]
    others = ["test_agents.py", ".#agents.py", "agents.py~", "report.md", "prompts/.tone.md.swp"]
    assert [name for name in sources + others if is_source(tmp_path / name, config)] == sources


async def test_a_folder_is_watched_from_when_it_comes(tmp_path):
    edited = threading.Event()

    async def noticed(path):
        edited.clear()
        # Again and again, since nothing says when a watch has begun.
        await eventually(lambda: path.write_text("x = 1") and edited.is_set(), interval=0.2)

    with watching_edits(tmp_path / "tailrace.toml", edited.set):
        await noticed(tmp_path / "agents.py")
        for _ in range(2):
            shutil.rmtree(tmp_path / "shop", ignore_errors=True)
            (tmp_path / "shop/inner").mkdir(parents=True)
            await noticed(tmp_path / "shop/inner/tools.py")
