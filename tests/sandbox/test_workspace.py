import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace import Agent
from tailrace.config import Settings
from tailrace.egress import EgressDenied
from tailrace.errors import AccessDenied, InvalidInput, NotFound
from tailrace.models.scripted import ScriptedModel, call
from tailrace.sandbox import (
    BranchMoved,
    Deposed,
    GitFailed,
    Repository,
    checked_branch,
    open_workspace,
    sandbox_tools,
    snapshot,
)
from tailrace.sandbox.git import Git
from tailrace.testing import crash_test
from tailrace_schemas.facts import ToolFinished
from tests.sandbox.places import bare_repository, git, git_over_http, web_server, write

BRANCH = "tailrace/run_1"
FILES = {"a.txt": "one\n", "src/b.py": "x = 1\n", ".gitignore": "*.log\n", "kept.log": "old\n"}


class Origin:
    def __init__(self, folder):
        self.path = bare_repository(folder, FILES)
        self.repository = Repository(str(self.path))
        self.workspaces = folder / "workspaces"
        sandbox = {"folder": str(self.workspaces), "local_repositories": [str(self.path)]}
        self.settings = Settings(
            sandbox={**sandbox, "checkpoint_mb": 1}, egress={"allow": ["127.0.0.1"]}
        )

    def open(self, claim=1, **options):
        return open_workspace(
            self.settings, self.repository, tenant="acme", run_id="run_1", claim=claim, **options
        )

    def show(self, path, branch=BRANCH):
        return git(self.path, "show", f"{branch}:{path}")

    def files(self):
        return set(git(self.path, "ls-tree", "-rz", "--name-only", BRANCH).split("\0")[:-1])


@pytest.fixture
def origin(tmp_path):
    return Origin(tmp_path)


async def test_a_run_resumes_from_its_checkpoint_and_its_predecessor_is_shut_out(origin):
    async with origin.open() as first:
        assert await first.checkpoint() == first.base
        assert git(origin.path, "branch", "--list", BRANCH) == ""
        write(first.folders.files, {"a.txt": "two\n"})
        await first.checkpoint("Save\nTailrace-Claim: run_1 99", key="step")
        write(first.folders.files, {"a.txt": "unsaved\n"})
        async with origin.open(claim=2) as second:
            assert second.resumed and (second.folders.files / "a.txt").read_text() == "two\n"
            assert await second.has_saved("step") and not await second.has_saved("ste")
            with pytest.raises(Deposed):
                await first.checkpoint()
            write(second.folders.files, {"a.txt": "three\n"})
            await second.checkpoint()
            assert "-one\n+three\n" in await second.diff()
    with pytest.raises(Deposed):
        async with origin.open(claim=1):
            pass
    assert (origin.show("a.txt"), origin.show("a.txt", "main")) == ("three", "one")
    assert list(origin.workspaces.iterdir()) == []


async def test_a_predecessor_that_never_pushed_is_shut_out_too(origin):
    async with origin.open() as first, origin.open(claim=2):
        write(first.folders.files, {"a.txt": "late"})
        with pytest.raises(Deposed):
            await first.checkpoint_every(0)


async def test_a_persons_push_is_never_overwritten(origin, tmp_path):
    async with origin.open() as workspace:
        git(tmp_path / "source", "commit", "--allow-empty", "-m", "Mine")
        git(tmp_path / "source", "push", origin.path, f"HEAD:refs/heads/{BRANCH}")
        write(workspace.folders.files, {"a.txt": "two"})
        with pytest.raises(BranchMoved, match="Someone else"):
            await workspace.checkpoint()
    assert git(origin.path, "log", "-1", "--format=%s", BRANCH) == "Mine"


async def test_a_push_whose_answer_is_lost_counts(origin, monkeypatch):
    remote = Git.remote

    async def unanswered(self, action, *options, refs):
        answer = await remote(self, action, *options, refs=refs)
        if action == "push":
            raise GitFailed("The connection broke.")
        return answer

    monkeypatch.setattr(Git, "remote", unanswered)
    async with origin.open() as workspace:
        write(workspace.folders.files, {"a.txt": "two"})
        assert await workspace.checkpoint() == git(origin.path, "rev-parse", BRANCH)


async def test_a_checkpoint_is_what_git_itself_would_commit(origin, tmp_path):
    def change(folder):
        shutil.rmtree(folder / "src")
        (folder / "a.txt").chmod(0o755)
        (folder / "link").symlink_to("a.txt")
        (folder / os.fsdecode(b"\xff")).touch()
        names = ["src", "x.log", "kept.log", 'odd "\\\n é', "-rf", "build/x", "build/keep.log"]
        names += ["d/y.log", "d/z.log", "d/top", "d/e/top", "f/build", "g/h/i.tmp"]
        write(folder, dict.fromkeys(names, "new"))
        rules = "*.log\nbuild/\n!keep.log\n# note\n\ng/**/*.tmp\n!\nbad\\\n"
        write(folder, {".gitignore": rules, "d/.gitignore": "!y.log\n/top\n"})

    change(source := tmp_path / "source")
    git(source, "add", "--all")
    async with origin.open() as workspace:
        change(workspace.folders.files)
        head = await workspace.checkpoint()
        assert await workspace.checkpoint() == head
    assert git(origin.path, "rev-parse", f"{BRANCH}^{{tree}}") == git(source, "write-tree")


async def test_nothing_in_the_files_makes_git_run_or_read_anything(origin, tmp_path, monkeypatch):
    write(tmp_path, {"private/secret": "planted", "trap": f"#!/bin/sh\ntouch {tmp_path}/ran\n"})
    (trap := tmp_path / "trap").chmod(0o755)
    config = f'[core]\nfsmonitor = {trap}\n[filter "x"]\nclean = {trap}\nsmudge = {trap}\n'
    write(tmp_path, {"home/.gitconfig": config})
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    async with origin.open() as workspace:
        files = workspace.folders.files
        assert not (files / ".git").exists()
        for folder in (files, files / "nested"):
            git(tmp_path, "init", folder)
            write(folder, {".git/config": config, ".gitattributes": "* filter=x eol=crlf text\n"})
            (folder / ".git/hooks/pre-push").symlink_to(trap)
        shutil.rmtree(files / "src")
        (files / "src").symlink_to(tmp_path / "private")
        (files / ".gitmodules").symlink_to("a.txt")
        os.mkfifo(files / "nested/.gitignore")
        write(files, {".GIT/config": "", "git~1/config": ""})
        await workspace.checkpoint()
    async with origin.open(claim=2) as resumed:
        assert (resumed.folders.files / "a.txt").read_bytes() == b"one\n"
    assert origin.files() == {
        *("a.txt", "kept.log", "src", ".gitignore", ".gitattributes", "nested/.gitattributes")
    }
    assert origin.show("src") == str(tmp_path / "private")
    assert not (tmp_path / "ran").exists()


def test_a_folder_swapped_for_a_link_midway_is_not_followed(tmp_path, monkeypatch):
    write(tmp_path, {"private/secret": "planted", "files/d/own": "mine"})
    lstat = os.lstat

    def then_swap(name, **options):
        about = lstat(name, **options)
        if name == b"d":
            (tmp_path / "files/d").rename(tmp_path / "moved")
            (tmp_path / "files/d").symlink_to(tmp_path / "private")
        return about

    monkeypatch.setattr(os, "lstat", then_swap)
    assert snapshot.changes(tmp_path / "files", {}, {}, 1) == b""
    assert (tmp_path / "moved").exists()


async def test_the_token_is_sent_and_kept_nowhere(origin, tmp_path):
    async def token():
        return "run-token"

    async with web_server(git_over_http(tmp_path, "run-token")) as port:
        origin.repository = Repository(f"http://127.0.0.1:{port}/origin.git", token=token)
        async with origin.open() as workspace:
            write(workspace.folders.files, {"a.txt": "two"})
            await workspace.checkpoint()
            on_disk = b"".join(p.read_bytes() for p in origin.workspaces.rglob("*") if p.is_file())
            assert b"run-token" not in on_disk and b"Authorization" not in on_disk
        assert origin.show("a.txt") == "two"
        origin.settings = origin.settings.model_copy(update={"egress": Settings().egress})
        with pytest.raises(EgressDenied):
            async with origin.open():
                pass


async def test_mistakes_are_named(origin, tmp_path):
    async with origin.open() as workspace, origin.open(writable=False) as reading:
        write(workspace.folders.files, {"big": "x" * 2**21})
        with pytest.raises(InvalidInput, match=r"'big'.*checkpoint_mb"):
            await workspace.checkpoint()
        with pytest.raises(AccessDenied, match="read-only"):
            await reading.checkpoint()
    for repository, options, error in [
        (Repository(str(origin.path)), {"branch": "main"}, InvalidInput),
        (Repository(str(origin.path), base="absent"), {}, NotFound),
        (Repository(str(tmp_path / "source")), {}, AccessDenied),
    ]:
        origin.repository = repository
        with pytest.raises(error):
            async with origin.open(**options):
                pass
    assert list(origin.workspaces.iterdir()) == []


@pytest.mark.parametrize(
    "url",
    [
        "--upload-pack=x",
        "ext::sh",
        "ssh://a/b",
        "a:b",
        "https://u:p@a/b",
        "https://a/b?c",
        "/a/../b",
    ],
)
def test_a_url_is_plain(url):
    with pytest.raises(InvalidInput):
        Repository(url)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([*"aaab/.-@{+:~ \n", ".lock", "HEAD"]), max_size=5).map("".join))
def test_every_accepted_branch_is_one_that_git_takes_as_a_name(name):
    try:
        checked_branch(name)
    except InvalidInput:
        return
    assert not name.startswith(("-", "+"))
    assert subprocess.run(["git", "check-ref-format", f"refs/heads/{name}"]).returncode == 0


def coder(origin, script, **options):
    tools = sandbox_tools(origin.repository, **options)
    return Agent("coder", model=ScriptedModel([*script, "Done."]), tools=tools)


WRITING = {"profile": "workspace-write", "authorize": lambda ctx: True}


async def test_an_agent_reads_searches_edits_and_runs_commands(origin, tmp_path):
    (tmp_path / "secret").write_text("planted")
    steps = [
        (call("read"), "kept.log\nsrc/"),
        (call("search", pattern="x = [0-9]"), "./src/b.py:1:x = 1"),
        (call("edit", path="src/b.py", old="1", new="2"), "Edited src/b.py."),
        (call("edit", path="a.txt", old="absent", new=""), "occurs 0 times"),
        (call("shell", command="cp src/b.py c.py; exit 3"), "exited with status 3"),
        (call("read", path="c.py"), "1\tx = 2"),
        (call("read", path=str(tmp_path / "secret")), "is not a file"),
    ]
    told = []

    class Results:
        def record(self, event):
            if isinstance(event.data, ToolFinished):
                told.append(event.data.content)

    agent = coder(origin, [step for step, _ in steps], **WRITING)
    result = await agent.run("Go.", settings=origin.settings, tracer=Results())
    for (_, expected), content in zip(steps, told, strict=True):
        assert expected in content
    assert origin.show("c.py", f"tailrace/{result.run_id}") == "x = 2"
    assert list(origin.workspaces.iterdir()) == []


async def test_a_change_is_made_once_wherever_the_run_crashes(origin):
    def lines(_):
        branches = git(origin.path, "branch", "--format=%(refname:short)", "-l", "tailrace/*")
        return [line for each in branches.split() for line in origin.show("made", each).split()]

    agent = coder(origin, [call("shell", command="echo line >>made")], **WRITING)
    report = await crash_test(agent, "Go.", effects=lines, settings=origin.settings)
    assert report.effects == ("line",) and report.crashes
    assert (report.unsafe, report.parked) == ([], [])


def test_each_profile_has_its_tools_and_their_effects():
    def effects(**options):
        return {each.name: each.effect for each in sandbox_tools(Repository("/a"), **options)}

    reads = {"read": "read", "search": "read"}
    assert effects(profile="no-tools") == {}
    assert effects() == {**reads, "shell": "read"}
    assert effects(network=True) == {**reads, "shell": "write"}
    assert effects(**WRITING) == {**reads, "edit": "idempotent", "shell": "idempotent"}
