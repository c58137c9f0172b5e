"""A repository with an issue tracker, and models that follow a script."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from tailrace.config import Settings
from tailrace.factory import Factory, GitHub, Job
from tailrace.factory.board import Board
from tests.harness.project import Origin
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_github import TOKEN, FakeGitHub
from tests.support.fake_provider import Answer, call
from tests.support.waiting import eventually

BRANCH = "tailrace/issue-1"
CHECK = "grep world greeting.txt || { echo No world in it.; false; }"
FIX = "echo Hello, world. > greeting.txt"
YES = {"approved": True, "comments": "It greets the world."}
NO = {"approved": False, "comments": "It needs an exclamation mark."}


def factory_for(url, bare, **options):
    tracker = GitHub("acme/shop", api_url=url, clone_url=str(bare), secret=lambda ctx: TOKEN)
    return Factory("factory", tracker, **{"checks": [CHECK], "poll": 0.05, **options})


@dataclass
class Models:
    """Each list has an entry a turn, and its last one goes on. An entry may be a function."""

    work: list = field(default_factory=lambda: [FIX])
    """A shell command; None to change nothing; or a fake provider's own answer."""
    verdicts: list = field(default_factory=lambda: [YES])
    summary: object = "I changed the greeting."
    tasks: list = field(default_factory=list)
    reviews: list = field(default_factory=list)

    def __call__(self, conversation):
        if conversation.prompt.startswith("Review"):
            return _next(self.verdicts, self.reviews, conversation)
        if conversation.turn:
            return self.summary() if callable(self.summary) else self.summary
        work = _next(self.work, self.tasks, conversation) or Answer(self.summary)
        return call("shell", command=work) if isinstance(work, str) else work


def _next(entries, seen, conversation):
    entry = entries[min(len(seen), len(entries) - 1)]
    seen.append(conversation.prompt)
    return entry() if callable(entry) else entry


@dataclass
class Shop:
    origin: Origin
    github: FakeGitHub
    provider: FakeAnthropic
    models: Models
    harness: dict = field(default_factory=dict)
    runs: list = field(default_factory=list)

    @property
    def tables(self):
        others = {name: {"enabled": False} for name in ("claude-code", "codex", "opencode")}
        return {
            "models": {"smart": self.provider.config()},
            "sandbox": self.origin.tables(),
            "harness": {"programs": others, **self.harness},
            "egress": {"allow": ["127.0.0.1"]},
        }

    def factory(self, **options):
        return factory_for(self.github.url, self.origin.path, **options)

    def start(self, issue=1, *, approve=None, **options):
        """In a factory of its own, which shares nothing with others but the tracker."""
        deciding = {"approve": approve} if approve else {}
        run = self.factory(**options).run(
            Job(issue=issue), settings=Settings(**self.tables), **deciding
        )
        self.runs.append(asyncio.ensure_future(run))
        return self.runs[-1]

    async def outcome(self, issue=1, **options):
        return (await self.start(issue, **options)).output

    async def until(self, condition):
        def holds():
            if self.runs and self.runs[-1].done() and not condition():
                raise RuntimeError(f"The run has ended: {self.runs[-1].result().output}")
            return condition()

        return await eventually(holds, timeout=80)

    async def pull(self):
        return min(await self.until(lambda: self.github.pulls))

    async def still_waits(self):
        """The gate has ruled on all that has happened so far, and has come back to look again."""
        looks = self.github.requests.count("get_pull")
        await self.until(lambda: self.github.requests.count("get_pull") >= looks + 2)
        assert not any(each["merged_head"] for each in self.github.pulls.values())

    def approve_when_opened(self):
        async def approve():
            self.github.review(max(self.github.pulls))

        self.github.after.setdefault("create_pull", []).append(approve)

    @property
    def board(self):
        refs = self.github.git("for-each-ref", "--format=%(refname)", "refs/tailrace").split()
        latest = max(refs, key=lambda ref: int(ref.rpartition("/")[2]))
        return Board.model_validate_json(self.github.git("show", f"{latest}:board.json"))


@asynccontextmanager
async def opened(folder):
    origin, models = Origin(folder, {"greeting.txt": "Hello.\n"}), Models()
    # Small pages, so that every list has several.
    async with FakeGitHub(origin.path, page_size=2) as github, FakeAnthropic(models) as provider:
        github.open_issue("Greet the world", "It says only hello.")
        shop = Shop(origin, github, provider, models)
        try:
            yield shop
        finally:
            for run in shop.runs:
                run.cancel()
            await asyncio.gather(*shop.runs, return_exceptions=True)
        assert github.mistakes == provider.rejections == []
