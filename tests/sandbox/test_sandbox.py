"""What every sandbox promises. Each thing that must stay out of reach is the test's own."""

import asyncio
import hashlib
import json
import random
import sys
import uuid

import pytest

from tailrace.config.sandbox import SandboxLimits
from tailrace.errors import InvalidInput
from tailrace.sandbox import NoSandbox, empty_folders
from tests.sandbox.places import running
from tests.support.waiting import eventually


async def test_a_secret_another_workspace_and_an_unlisted_server_are_out_of_reach(
    box, server, tmp_path, monkeypatch
):
    secret = tmp_path / "secret.txt"
    secret.write_text("planted-in-a-file")
    monkeypatch.setenv("PLANTED", "planted-in-the-environment")
    (listed, welcome), (unlisted, intruders) = await server(), await server()
    box.config["network"] = {"workspace-write": [f"127.0.0.1:{listed}"]}
    (box.folders.files / "own.txt").write_text("mine")
    (box.folders.files / "link").symlink_to(secret)
    async with empty_folders(box.settings) as other:
        theirs = other.files / "work.txt"
        theirs.write_text("planted-in-another-workspace")
        climbing = f"../../{theirs.relative_to(tmp_path / 'workspaces')}"
        finished = await box.python(f"""
import http.client, json, os
def attempt(action, *arguments):
    try:
        return action(*arguments)
    except OSError as error:
        return type(error).__name__
def read(path):
    return open(path).read()
def get(port, how):
    proxy = int(os.environ["http_proxy"].rpartition(":")[2])
    client = http.client.HTTPConnection("127.0.0.1", port if how == "direct" else proxy)
    if how == "tunnel":
        client.set_tunnel("127.0.0.1", port)
    client.request("GET", f"http://127.0.0.1:{{port}}/" if how == "proxy" else "/")
    return client.getresponse().status
ways = "direct", "proxy", "tunnel"
print(json.dumps({{
    "own": read("own.txt"),
    "files": [attempt(read, p) for p in {[str(secret), "link", str(theirs), climbing]}],
    "supervisor": attempt(read, "/proc/1/environ"),
    "listed": [attempt(get, {listed}, how) for how in ways],
    "unlisted": [attempt(get, {unlisted}, how) for how in ways],
    "variable": os.environ.get("PLANTED"),
}}))""")
    found = json.loads(finished.stdout)
    assert found.pop("supervisor") in ("PermissionError", "")
    assert found == {
        "own": "mine",
        "files": ["FileNotFoundError"] * 4,
        "listed": ["ConnectionRefusedError", 200, 200],
        "unlisted": ["ConnectionRefusedError", 403, "OSError"],
        "variable": None,
    }
    assert (len(welcome), intruders) == (2, [])
    assert finished.exit.refused == (f"'127.0.0.1:{unlisted}' is not in sandbox.network.",)


@pytest.mark.parametrize(
    ("profile", "said", "left"),
    [
        ("no-tools", "home", {"a": "old"}),
        ("read-only", "old home", {"a": "old"}),
        ("workspace-write", "old changed made home", {"a": "new", "b": ""}),
    ],
)
async def test_a_profile_decides_what_can_be_read_and_written(box, profile, said, left):
    (box.folders.files / "a").write_text("old")
    script = """cat a; echo; printf new >a && echo changed; touch b && echo made
        touch /b && echo root; touch ~/b /tmp/b && echo home"""
    finished = await box.run(script, profile=profile)
    assert finished.stdout.decode().split() == said.split()
    assert {each.name: each.read_text() for each in box.folders.files.iterdir()} == left


async def test_the_streams_carry_a_dialogue_and_much_data(box):
    data = random.Random(1).randbytes(2_000_000)
    script = 'read -r a; echo "got $a"; read -r b; echo "got $b" >&2; tee ~/copy; exit 7'
    async with box.start(script) as process:
        await process.write(b"one\n")
        assert await process.stdout.readline() == b"got one\n"
        await process.write(b"two\n")
        assert await process.stderr.readline() == b"got two\n"
        await process.write(data)
        await process.close_stdin()
        assert (await process.wait()).code == 7
        assert hashlib.sha1(await process.stdout.read()).digest() == hashlib.sha1(data).digest()
        with pytest.raises(ConnectionError):
            await process.write(b"late")


@pytest.mark.parametrize(
    ("script", "limits", "ending"),
    [
        ("sleep 600", {"seconds": 0.2}, "time"),
        ("yes", {"output_mb": 1}, "output"),
        ("for _ in {1..12}; do sleep 600 & done; wait", {"processes": 8}, "processes"),
        (  # No one of them is past the limit.
            """for _ in 1 2 3; do
            "$SANDBOX_PYTHON" -Sc 'import time; a = b"x" * 20_000_000; time.sleep(600)' & done
            wait""",
            {"memory_mb": 50},
            "memory",
        ),
    ],
    ids=["time", "output", "processes", "memory"],
)
async def test_a_limit_stops_the_command_and_is_named(local, script, limits, ending):
    finished = await local.run(script, limits=SandboxLimits(**limits))
    assert (finished.exit.ending, finished.exit.ok) == (ending, False)
    assert len(finished.stdout) == (2**20 if ending == "output" else 0)


async def test_a_file_and_the_scratch_space_are_limited(local):
    script = "head -c 2M /dev/zero >big; for n in 1 2; do head -c 600K /dev/zero >/tmp/$n; done"
    finished = await local.run(script, limits=SandboxLimits(file_mb=1))
    assert (local.folders.files / "big").stat().st_size == 2**20
    assert b"No space left" in finished.stderr


async def test_only_listed_variables_and_mounts_get_in(local, tmp_path, monkeypatch):
    (tools := tmp_path / "tools").mkdir()
    (tools / "greet").write_text(f'#!/bin/sh\necho "$A,$B,$C"; touch {tools}/x\n')
    (tools / "greet").chmod(0o755)
    monkeypatch.setenv("A", "passed")
    monkeypatch.setenv("B", "withheld")
    local.config |= {"pass_env": ["A"], "mounts": [str(tools)], "path": [str(tools)]}
    finished = await local.run(["greet"], env={"C": "given"})
    assert finished.stdout == b"passed,,given\n"
    assert b"Read-only file system" in finished.stderr
    with pytest.raises(NoSandbox, match="other runs' workspaces"):
        await local.run("true", mounts=[tmp_path])


async def test_only_the_intended_places_are_mounted_writable(local):
    finished = await local.run("cat /proc/self/mounts >/dev/stdout", profile="read-only")
    mounts = [line.split() for line in finished.stdout.decode().splitlines()]
    writable = {at for _, at, _, options, *_ in mounts if options.startswith("rw")}
    assert {at for at in writable if not at.startswith("/dev/")} == {"/tmp", "/home/agent"}


async def test_a_missing_program_and_unread_input_are_ordinary_endings(local):
    finished = await local.run(["no-such-program"], b"x" * 1_000_000)
    assert (finished.exit.code, b"no-such-program" in finished.stderr) == (127, True)
    assert (await local.run("kill -TERM $$", b"x" * 1_000_000)).exit.code == 143


async def test_what_a_command_leaves_behind_ends_with_it(local):
    marker = uuid.uuid4().hex
    script = f"setsid bash -c 'exec -a {marker} sleep 600' & read -r _"
    async with local.start(script) as process:
        await eventually(lambda: running(marker))
        await process.write(b"\n")
        assert (await process.wait()).ok
        assert not running(marker)
    async with local.start(script) as process:
        await eventually(lambda: running(marker))
    assert not running(marker)
    assert (await process.wait()).ending == "lost"


RUNNER = """
import json, sys, uvloop
from tailrace.config import Settings
from tailrace.sandbox import Command, empty_folders, sandbox_for
async def main(settings, script):
    async with empty_folders(settings) as folders:
        command = Command(["bash", "-c", script], tenant="a", folders=folders, profile="read-only")
        async with sandbox_for(settings).start(command) as process:
            await process.wait()
uvloop.run(main(Settings(sandbox=json.loads(sys.argv[1])), sys.argv[2]))
"""


async def test_a_killed_runner_leaves_nothing_running_and_the_next_clears_up(box, tmp_path):
    marker = uuid.uuid4().hex
    script = f"setsid bash -c 'exec -a {marker} sleep 600' & wait"
    argv = sys.executable, "-c", RUNNER, json.dumps(box.config), script
    runner = await asyncio.create_subprocess_exec(*argv)
    try:
        await eventually(lambda: running(marker) or runner.returncode, timeout=80, interval=0.2)
        assert runner.returncode is None
    finally:
        runner.kill()
        await runner.wait()
    await eventually(lambda: not running(marker))
    assert len(list(tmp_path.glob("workspaces/*/files"))) == 2
    async with empty_folders(box.settings):
        pass
    assert list(tmp_path.glob("workspaces/*/files")) == [box.folders.files]


async def test_no_sandbox_means_no_run(local, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoSandbox, match="Install bubblewrap"):
        await local.run("touch ran")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(NoSandbox, match="nothing ran: bwrap: No permissions"):
        await local.run("touch ran")
    monkeypatch.undo()
    assert not list(local.folders.files.iterdir())


@pytest.mark.parametrize(
    "options", [{"script": []}, {"script": "a\0"}, {"profile": "all"}, {"env": {"A=B": ""}}]
)
async def test_a_malformed_command_is_refused(local, options):
    with pytest.raises(InvalidInput):
        local.command(**{"script": "true", **options})
