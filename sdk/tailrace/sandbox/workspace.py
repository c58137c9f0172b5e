"""One run's copy of a repository, checkpointed to the run's branch.

The branch is fenced as the journal is. Every push names the commit that it expects to replace, and
a runner that takes a run over first pushes a commit of its own, which no predecessor expects.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

from tailrace.config import Settings
from tailrace.errors import AccessDenied, Conflict, InvalidInput, NotFound
from tailrace.sandbox import snapshot
from tailrace.sandbox.contract import Folders
from tailrace.sandbox.folders import private_folder
from tailrace.sandbox.git import Git, GitFailed
from tailrace.sandbox.repository import Repository, checked_branch

log = logging.getLogger("tailrace")

_WORD = re.compile(r"[\w:/-]{1,200}", re.ASCII)
_TAKEOVER_TRIES = 5


class BranchMoved(Conflict):
    """Someone else has pushed to the branch. Open the workspace again to go on from their work."""


class Deposed(BranchMoved):
    """A later claim of this run has the branch, so this runner must stop."""


@asynccontextmanager
async def open_workspace(
    settings: Settings,
    repository: Repository,
    *,
    tenant: str,
    run_id: str,
    claim: int,
    branch: str | None = None,
    writable: bool = True,
) -> AsyncIterator["Workspace"]:
    """The branch if it exists, or else the base. All that is not checkpointed ends with the block.

    `claim` is the number of this runner's claim on the run: `ctx.claim.number`.
    """
    branch = checked_branch(f"tailrace/{_word(run_id)}" if branch is None else branch)
    if writable and branch == repository.base:
        raise InvalidInput(f"A run writes to a branch of its own, and {branch} is its base.")
    async with private_folder(_root(settings)) as folder:
        git = Git(settings, tenant, repository, folder / "git")
        workspace = Workspace(settings, git, folder, branch, _word(run_id), claim, writable)
        await workspace.fill(repository.base)
        yield workspace


@asynccontextmanager
async def empty_folders(settings: Settings) -> AsyncIterator[Folders]:
    """For a command that needs no repository."""
    async with private_folder(_root(settings)) as folder:
        yield _folders_in(folder)


class Workspace:
    head: str
    """The commit that was checked out, or the latest checkpoint."""
    base: str
    """The base branch's commit, when the workspace was opened."""

    def __init__(
        self,
        settings: Settings,
        git: Git,
        folder: Path,
        branch: str,
        run_id: str,
        claim: int,
        writable: bool,
    ) -> None:
        self.branch = branch
        self.folders = _folders_in(folder)
        self.resumed = False
        """The branch existed already."""
        self._git, self._run_id, self._claim, self._writable = git, run_id, claim, writable
        self._limit_mb = settings.sandbox.checkpoint_mb
        self._ref = f"refs/heads/{branch}"
        self._pushed: str | None = None
        self._hashes: snapshot.Hashes = {}
        self._saving = asyncio.Lock()

    async def fill(self, base: str) -> None:
        await self._git.init()
        found = await self._fetch(f"refs/heads/{base}")
        if found is None:
            raise NotFound(f"The repository has no branch {base}.")
        self.base = found
        await self._take_branch()
        await self._git(
            f"--work-tree={self.folders.files}", "read-tree", "--reset", "-u", self.head
        )

    async def checkpoint(self, message: str = "Checkpoint", *, key: str = "") -> str:
        """Commit and push any changes, and return the head. A command may be running meanwhile.

        `key` names the step that made them, for `has_saved`. Raises BranchMoved or GitFailed, or
        InvalidInput if the files are past a limit.
        """
        if not self._writable:
            raise AccessDenied("This workspace was opened read-only.")
        async with self._saving:
            tracked = snapshot.entries_of(await self._git("ls-tree", "-r", "-l", "-z", self.head))
            changes = await asyncio.to_thread(
                snapshot.changes, self.folders.files, tracked, self._hashes, self._limit_mb
            )
            if changes:
                self.head = await self._commit(message, changes, key)
            if self.head != (self._pushed or self.base):
                await self._push()
            return self.head

    async def checkpoint_every(self, seconds: float, *, key: str = "") -> NoReturn:
        """For a task beside a long command. It ends only by BranchMoved, or by being cancelled."""
        while True:
            await asyncio.sleep(seconds)
            try:
                await self.checkpoint(key=key)
            except (GitFailed, InvalidInput) as error:
                log.warning("Run %s missed a checkpoint. %s", self._run_id, error)

    async def has_saved(self, key: str) -> bool:
        return await self._trailer("Step", _word(key), self.head) is not None

    async def diff(self) -> str:
        """What the branch changes, up to the latest checkpoint."""
        span = f"{self.base}...{self.head}"
        patch = await self._git("diff", "--no-ext-diff", "--no-textconv", span, "--")
        return patch.decode(errors="replace")

    async def _take_branch(self) -> None:
        for tries_left in reversed(range(_TAKEOVER_TRIES)):
            self._pushed = await self._fetch(self._ref)
            self.head, self.resumed = self._pushed or self.base, self._pushed is not None
            # A first claim has no predecessor to shut out.
            if not self._writable or self._claim == await self._holder(self.head):
                return
            self.head = await self._commit("Resume the run", b"")
            try:
                await self._push()
                return
            except BranchMoved:  # The predecessor got one more checkpoint in.
                if not tries_left:
                    raise

    async def _holder(self, commit: str) -> int:
        """The latest claim of this run to have pushed; or raise Deposed."""
        holder = int(await self._trailer("Claim", self._run_id, commit) or 1)
        if holder > self._claim:
            raise Deposed(f"Claim {holder} of run {self._run_id} has taken over {self.branch}.")
        return holder

    async def _trailer(self, name: str, word: str, commit: str) -> str | None:
        pattern = f"^Tailrace-{name}: {word}( ([0-9]{{1,9}}))?$"
        message = await self._git(
            "log", "-1", "--format=%B", "-E", f"--grep={pattern}", commit, "--"
        )
        found = re.search(pattern, message.decode(errors="replace"), re.MULTILINE)
        return (found[2] or "") if found else None

    async def _commit(self, message: str, changes: bytes, key: str = "") -> str:
        # A message may be a model's, and must not pass for a trailer.
        text = re.sub(r"(?m)^(?=Tailrace-)", " ", message.replace("\0", "").strip()[:10_000])
        text = f"{text or 'Checkpoint'}\n\nTailrace-Claim: {self._run_id} {self._claim}\n"
        body = (f"{text}Tailrace-Step: {_word(key)}\n" if key else text).encode(errors="replace")
        script = (
            b"commit refs/checkpoint\nmark :1\ncommitter Tailrace <agent@tailrace.invalid> now\n"
            b"data %d\n%s\nfrom %s\n%s\nget-mark :1\ndone\n"
        ) % (len(body), body, self.head.encode(), changes)
        options = "--quiet", "--force", "--done", "--date-format=now"
        return (await self._git("fast-import", *options, stdin=script)).decode().strip()

    async def _push(self) -> None:
        while self._pushed != self.head:
            lease = f"--force-with-lease={self._ref}:{self._pushed or ''}"
            try:
                await self._git.remote("push", "--quiet", lease, refs=[f"{self.head}:{self._ref}"])
                self._pushed = self.head
            except GitFailed:
                tip = await self._fetch(self._ref)
                if tip == self._pushed:
                    raise
                # It may be a push of this workspace's own, whose answer was lost.
                if tip is None or await self._git("rev-list", "-1", tip, f"^{self.head}", "--"):
                    await self._holder(tip or self.base)
                    raise BranchMoved(f"Someone else has changed {self.branch}.") from None
                self._pushed = tip

    async def _fetch(self, ref: str) -> str | None:
        listing = (await self._git.remote("ls-remote", refs=[ref])).decode(errors="replace")
        if ref not in listing.split():
            return None
        await self._git.remote("fetch", "--quiet", "--no-tags", refs=[f"+{ref}:{ref}"])
        return (await self._git("rev-parse", "--verify", ref)).decode().strip()


def _root(settings: Settings) -> Path:
    return Path(settings.sandbox.folder).resolve()


def _folders_in(folder: Path) -> Folders:
    folders = Folders(folder / "files", folder / "home")
    folders.files.mkdir()
    folders.home.mkdir()
    return folders


def _word(text: str) -> str:
    if not _WORD.fullmatch(text):
        raise InvalidInput(f"{text[:80]!r} is not an id: up to 200 letters, digits and _-:/.")
    return text
