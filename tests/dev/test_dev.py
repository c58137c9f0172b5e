"""`tailrace dev` and `tailrace serve`, as real processes."""

import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
from urllib.parse import urlsplit

import aiohttp
import nats
import psutil
import pytest

from tailrace_cli.dev.pids import end_leftovers
from tests.support.deployment import Deployment
from tests.support.waiting import eventually

MODEL = '[models.smart]\napi = "scripted"\nmodel = "agents:script"\n'
CONFIG = f'app = "agents"\n{MODEL}[tenants.acme]\n'
AGENTS = """
from tailrace import Agent

script = ["Hello."]
greeter = Agent("greeter", model="smart", instructions="Greet.")
"""


@pytest.fixture
def project(deployment):
    return deployment.write(CONFIG, agents=AGENTS)


async def call(project, method, path, **options):
    url = project.gateway + path
    async with aiohttp.request(method, url, headers=project.headers(), **options) as response:
        assert response.ok, await response.text()
        return await response.json()


async def submit(project, task_id, agent="greeter"):
    task = {
        "specversion": "1.0",
        "type": "tailrace.task.requested.v1",
        "source": "test",
        "id": task_id,
        "data": {"agent": agent, "input": "Hi."},
    }
    body = aiohttp.JsonPayload(task, content_type="application/cloudevents+json")
    return (await call(project, "POST", "/v1/tasks", data=body))["run_id"]


async def result(project, run_id):
    return await call(project, "GET", f"/v1/runs/{run_id}?wait=30")


def test_its_state_is_private_and_unseen_by_git(project):
    project.dev(initdb=True)
    assert stat.S_IMODE(project.state.stat().st_mode) == 0o700
    assert stat.S_IMODE((project.state / "connection.json").stat().st_mode) == 0o600
    assert project.pids.keys() == {
        "dev",
        "nats",
        "postgres",
        "services",
        "memory",
        "runner-default",
    }
    subprocess.run(["git", "init", "-q"], cwd=project.folder, check=True)
    assert b".tailrace" not in subprocess.check_output(["git", "status"], cwd=project.folder)


@pytest.fixture
def hangups_are_heard():
    """Under `nohup` a child would inherit that they are ignored. It inherits no handler."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


async def test_a_restart_keeps_state_and_no_ending_leaves_a_process(project, hangups_are_heard):
    dev = project.dev()
    connection = project.connection
    for ending in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        finished = await result(project, await submit(project, ending.name))
        assert finished["output"] == "Hello."
        usage = await eventually(lambda: settled_usage(project))

        dev.signal(ending)
        if ending == signal.SIGKILL:
            dev.wait()
            if sys.platform == "linux":
                await eventually(lambda: not project.survivors())
        else:
            assert dev.wait() == 0
            assert project.survivors() == []
            assert not (project.state / "connection.json").exists()
            assert "Traceback" not in dev.output()

        dev = project.dev()
        assert project.connection == connection
        assert await result(project, finished["run_id"]) == finished
        assert await settled_usage(project) == usage


async def settled_usage(project):
    usage = await call(project, "GET", "/v1/usage")
    assert float(usage["held_usd"]) == 0 < float(usage["spent_usd"])
    return usage["spent_usd"]


async def test_a_restart_after_everything_is_killed_follows_what_changed(project):
    project.dev()
    before = project.connection
    waiting = await submit(project, "1")
    for pid in project.pids.values():
        os.kill(pid, signal.SIGSTOP)  # So that none has time to tidy up when `dev` goes.
    for pid in reversed(project.pids.values()):
        os.kill(pid, signal.SIGKILL)
    await eventually(lambda: not project.survivors())

    project.write(CONFIG + "[tenants.globex]")
    with socket.create_server(("127.0.0.1", urlsplit(before["gateway"]).port)):
        project.dev()
    assert project.gateway != before["gateway"]
    assert project.connection["tenants"]["acme"] == before["tenants"]["acme"]
    assert (await result(project, waiting))["output"] == "Hello."
    globex = await nats.connect(project.nats_url("globex"), allow_reconnect=False)
    assert (await globex.jetstream().publish("tailrace.tasks", b"{}")).stream == "INTAKE_globex"
    await globex.close()


async def test_whatever_dies_is_started_again(project):
    dev = project.dev()
    for name in ("runner-default", "services", "postgres", "nats"):
        old = project.pids[name]
        os.kill(old, signal.SIGKILL)
        await eventually(lambda name=name, old=old: project.pids.get(name, old) != old)
        assert f"{name} was killed by signal 9" in dev.output()

    async def accepted():
        try:
            return await submit(project, "1")
        except aiohttp.ClientConnectionError:
            return None

    assert (await result(project, await eventually(accepted)))["output"] == "Hello."


async def test_without_a_runner_tasks_wait_for_one(project):
    pools = '[pools.a]\napp = "agents"\n[pools.b]\napp = "others"\n'
    project.write(f"{pools}{MODEL}[tenants.acme]", others=AGENTS.replace("greeter", "other"))
    project.dev(without=["runner"])
    assert project.pids.keys() == {"dev", "nats", "postgres", "services", "memory"}
    run_id = await submit(project, "1", agent="other")
    assert (await call(project, "GET", f"/v1/runs/{run_id}"))["status"] == "queued"

    assert "Give --pool one of: a, b" in project.cli("serve", "runner", check=False).stderr
    registered = json.loads(project.cli("register", "--pool", "b", "--json").stdout)
    assert [agent["name"] for agent in registered["agents"]] == ["other"]
    runner = project.serve("runner", pool="b")
    assert (await result(project, run_id))["output"] == "Hello."
    assert runner.stop() == 0


async def test_neither_a_second_dev_nor_one_in_a_copy_disturbs_the_first(project, tmp_path):
    project.dev()
    pids = project.pids
    second = project.cli("dev", check=False)
    assert second.returncode == 1
    assert "already running" in second.stderr

    data = shutil.ignore_patterns("nats", "postgres")
    with Deployment(shutil.copytree(project.folder, tmp_path / "copy", ignore=data)) as copy:
        copy.dev()
        assert copy.gateway != project.gateway
    assert (await result(project, await submit(project, "1")))["output"] == "Hello."
    assert project.pids == pids


def test_a_service_that_cannot_start_fails_dev_with_its_error(project):
    project.write(agents="import no_such_library")
    failed = project.cli("dev", check=False)
    assert failed.returncode == 1
    assert "runner-default could not start" in failed.stderr
    assert "no_such_library" in failed.stderr
    assert not (project.state / "connection.json").exists()
    assert project.survivors() == []


STUCK_AND_DEAF = """
import contextlib, pathlib, time

while True:
    with contextlib.suppress(BaseException):
        pathlib.Path("stuck").touch()
        time.sleep(60)
"""


async def test_a_signal_during_the_start_stops_everything(project):
    project.write(agents=STUCK_AND_DEAF)
    dev = project.spawn("dev")
    await eventually((project.folder / "stuck").exists)
    dev.signal(signal.SIGINT)
    assert dev.wait(timeout=30) == 0
    assert project.survivors() == []


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, "There is no tailrace.toml"),
        ('app = "agents"', "there are no tenants"),
        ("[tenants.acme]", "app is missing"),
        ('nats_url = "nats://127.0.0.1:1"\n' + CONFIG, "runs its own servers, but nats_url is set"),
        (CONFIG + "budgte = 1", "Did you mean budget?"),
    ],
)
def test_dev_refuses_in_one_line_what_it_cannot_run(deployment, config, expected):
    failed = deployment.write(config).cli("dev", check=False)
    assert failed.returncode == 1
    [line] = failed.stderr.splitlines()
    assert expected in line
    assert not deployment.state.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_root_leaves_another_users_state_alone(project):
    project.state.mkdir()
    os.chown(project.state, 12345, 12345)
    assert "belongs to another user" in project.cli("dev", check=False).stderr
    assert list(project.state.iterdir()) == []


async def test_a_service_that_breaks_later_is_tried_until_it_is_mended(project):
    dev = project.dev()
    project.write(agents="import no_such_library")
    os.kill(project.pids["runner-default"], signal.SIGKILL)
    await eventually(lambda: "no_such_library" in dev.output())
    project.write(agents=AGENTS)
    assert (await result(project, await submit(project, "1")))["output"] == "Hello."


def test_an_error_is_json_when_json_is_asked_for(deployment):
    failed = deployment.cli("register", "--json", check=False)
    assert failed.returncode == 1
    assert json.loads(failed.stdout)["error"]["code"] == "misconfigured"


def test_help_imports_no_command(deployment):
    shown = deployment.cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"tailrace", "pydantic", "nats", "asyncio"}


def test_a_leftover_is_ended_only_if_it_is_the_recorded_process(tmp_path):
    idle = [sys.executable, "-c", "input()"]
    with (
        subprocess.Popen(idle, stdin=subprocess.PIPE) as leftover,
        subprocess.Popen(idle, stdin=subprocess.PIPE) as stranger,
    ):
        started = psutil.Process(leftover.pid).create_time()
        recorded = {
            "services": {"pid": leftover.pid, "started": started},
            "runner-default": {"pid": stranger.pid, "started": started - 60},
        }
        (tmp_path / "pids.json").write_text(json.dumps(recorded))
        end_leftovers(tmp_path / "pids.json")
        assert (leftover.poll(), stranger.poll()) == (-signal.SIGKILL, None)
