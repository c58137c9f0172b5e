"""A coding agent: a program that routes its task, has a change of harness confirmed, and works."""

import inspect
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypedDict, Unpack, overload

from pydantic import BaseModel

from tailrace.approvals import Waiting
from tailrace.budget import Budget
from tailrace.config import Settings
from tailrace.config.harness import LONGEST_TURN
from tailrace.context import Ask, ToolContext
from tailrace.errors import AccessDenied, ConfigError, InvalidOutput, RequestError, RunError
from tailrace.harness.briefing import Briefing
from tailrace.harness.policy import profile_of
from tailrace.harness.probes import probe
from tailrace.harness.router import decide, explained
from tailrace.harness.task import CodingOutcome, CodingTask
from tailrace.harness.turns import Report, take_turn
from tailrace.memory.declaration import Memory
from tailrace.program import Program
from tailrace.sandbox import Repository, checked_branch
from tailrace.shapes import Misfit, Shape
from tailrace.steps import StepFailed, Steps, step
from tailrace.tools import Tool
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.phrases import DEFAULT_PHRASES, Phrases
from tailrace_schemas.routes import Route, RouteDecided, Routing, TaskProfile, TaskRole

log = logging.getLogger("tailrace")

type Token = Callable[[ToolContext[Any], CodingTask], str | Awaitable[str]]

_MOST_ROUTINGS = 3
_PROBING_SECONDS = 300
_GIT_SECONDS = 1800
"""What a turn's call may take besides the harness: to clone and to push."""
_FENCED = re.compile(r"^```(?:json)?\n(.*?)\n```\s*\Z", re.DOTALL | re.MULTILINE)


class CodingOptions(TypedDict, total=False):
    role: TaskRole
    profile: TaskProfile
    instructions: str
    repositories: Sequence[str]
    """The only ones that a task may name. One that ends in / stands for all under it."""
    secret: str | Token
    """The name of git's token, or a function that makes one. It needs `repositories`."""
    phrases: Phrases
    description: str
    budget: Budget
    memory: Memory
    timeout: float
    scopes: Sequence[str]
    version: str
    waiting: Waiting


class Choice(BaseModel):
    routing: Routing
    reaches_out: bool
    """The harness is to have a repository or a network."""


class CodingAgent[Answer](Program[CodingTask, CodingOutcome[Answer]]):
    def __init__(self, name: str, answer: type[Answer] | None, options: CodingOptions) -> None:
        if unknown := options.keys() - CodingOptions.__optional_keys__:
            raise ConfigError(f"coding_agent {name!r}: there is no option {min(unknown)}.")
        rest: dict[str, Any] = dict(options)
        self.role: TaskRole = rest.pop("role", "implementation")
        self.profile = profile_of(self.role, rest.pop("profile", None))
        self._repositories: Sequence[str] | None = rest.pop("repositories", None)
        self._secret: str | Token | None = rest.pop("secret", None)
        self._briefing = Briefing(
            rest.pop("instructions", ""),
            Shape(answer, f"The answer of {name}") if answer else None,
            rest.pop("phrases", DEFAULT_PHRASES),
        )
        self._require_options_fit(name)
        generic: Any = CodingOutcome
        self._outcome: type[CodingOutcome[Answer]] = generic[answer] if answer else generic

        self._choose = Tool(
            self._choose_route,
            name="choose_route",
            effect="read",
            trusted=True,
            timeout=_PROBING_SECONDS,
        )
        self._confirm = Tool(_change_harness, name="change_harness", effect="read", trusted=True)
        self._confirm.authorize(_ask_a_person)
        # One function, under what is true of it with each route.
        seconds = LONGEST_TURN + _GIT_SECONDS
        self._write = Tool(self._work, name="write", effect="idempotent", timeout=seconds)
        self._read = Tool(self._work, name="read", effect="read", sends=True, timeout=seconds)
        self._think = Tool(self._work, name="think", effect="read", timeout=seconds)
        for each in (self._write, self._read):
            each.handle, each.made_by = "AGENT", f"AGENT = coding_agent({name!r}, ...)"
        tools = [self._choose, self._confirm, self._write, self._read, self._think]
        super().__init__(
            name, self._steps, input=CodingTask, output=self._outcome, tools=tools, **rest
        )

    def authorize[Rule: Callable[..., Any]](self, rule: Rule) -> Rule:
        """Decide in code each task that has a repository or a network. It may take `task`."""
        self._write.authorize(rule)
        return self._read.authorize(rule)

    def _fingerprint(self, shapes: object, pins: Any) -> str:
        return super()._fingerprint(
            (shapes, self.profile, self._briefing.own, self._briefing.phrases), pins
        )

    def _require_options_fit(self, name: str) -> None:
        listed, answer = self._repositories, self._briefing.answer
        mistakes = [
            (not isinstance(self._briefing.own, str), "instructions is text"),
            (answer is not None and answer.is_text, "answer is a type other than str"),
            (isinstance(listed, str), 'repositories is a list, like ["https://github.com/acme/"]'),
            (
                self._secret is not None and listed is None,
                "secret needs repositories=[...], or a task could have it sent to any server",
            ),
        ]
        for wrong, rule in mistakes:
            if wrong:
                raise ConfigError(f"coding_agent {name!r}: {rule}.")

    def _steps(self, task: CodingTask) -> Steps[CodingOutcome[Answer]]:
        try:
            self._repository(task)  # Before anything is probed, or anyone is asked.
            return (yield from self._routed(task))
        except RequestError as error:
            raise RunError(error.message, code=error.code) from None
        except StepFailed as failure:
            raise RunError(f"{failure.tool}: {failure.told[:2000]}") from None

    def _routed(self, task: CodingTask) -> Steps[CodingOutcome[Answer]]:
        """A route can go stale while a person decides, or when the run moves to another machine."""
        earlier: Route | None = None
        for _ in range(_MOST_ROUTINGS):
            choice = yield from step(self._choose, repository=task.repository, branch=task.branch)
            routing, route = choice.routing, choice.routing.route
            if route is None:
                if routing.action == "skip":
                    return self._outcome(summary=explained(routing), route=None)
                raise RunError(explained(routing), code=ErrorCode.MISCONFIGURED)
            if why := _to_confirm(routing, route, earlier):
                yield from step(self._confirm, harness=route.harness, why=why)
            tool, earlier = self._tool_for(choice), route
            report = yield from step(tool, task=task, route=route)
            if not report.is_stale:
                return self._concluded(report, route)
        raise RunError(f"The route changed {_MOST_ROUTINGS} times before the work could start.")

    def _tool_for(self, choice: Choice) -> Tool[..., Awaitable[Report]]:
        if not choice.reaches_out:
            return self._think
        return self._write if choice.routing.permissions == "workspace-write" else self._read

    def _concluded(self, report: Report, route: Route) -> CodingOutcome[Answer]:
        if report.error is not None:
            raise RunError(report.text, code=report.error)
        answer = None
        if shape := self._briefing.answer:
            fenced = _FENCED.search(report.text)
            try:
                answer = shape.parse_json(fenced[1] if fenced else report.text)
            except Misfit as misfit:
                raise InvalidOutput(
                    f"The answer of {route.harness} does not fit: {misfit}"
                ) from None
        where = report.model_dump(include={"branch", "commit", "changed"})
        return self._outcome(summary=report.text, answer=answer, route=route, **where)

    async def _routing(self, ctx: ToolContext[Any]) -> Routing:
        settings = ctx.settings or Settings()
        return decide(self.role, self.profile, await probe(settings, ctx.tenant), settings.harness)

    async def _choose_route(
        self, ctx: ToolContext[Any], repository: str | None, branch: str | None
    ) -> Choice:
        assert ctx.recorder is not None
        routing = await self._routing(ctx)
        ctx.recorder.record(RouteDecided(routing, repository, branch))
        if routing.action == "skip":
            log.warning("Run %s skipped its task. %s", ctx.run_id, explained(routing))
        hosts = (ctx.settings or Settings()).sandbox.network.get(routing.permissions)
        return Choice(routing=routing, reaches_out=bool(repository or hosts))

    async def _work(self, ctx: ToolContext[Any], task: CodingTask, route: Route) -> Report:
        routing = await self._routing(ctx)
        if routing.route is None or _essence(routing.route) != _essence(route):
            return Report(text="", is_stale=True)
        repository = self._repository(task, ctx)
        return await take_turn(ctx, task, repository, route, routing.timeout, self._briefing)

    def _repository(
        self, task: CodingTask, ctx: ToolContext[Any] | None = None
    ) -> Repository | None:
        """Or raise RequestError. It has a token only if it is given a context."""
        url, listed, secret = task.repository, self._repositories, self._secret
        if url is None:
            return None

        async def token() -> str:
            assert ctx is not None
            assert secret is not None
            made = ctx.secret(secret) if isinstance(secret, str) else secret(ctx, task)
            return await made if inspect.isawaitable(made) else made

        repository = Repository(url, task.base or "main", token if ctx and secret else None)
        if task.branch is not None:
            checked_branch(task.branch)
        if listed is not None and not any(
            url.startswith(each) if each.endswith("/") else url == each for each in listed
        ):
            raise AccessDenied(f"{url} is not among the repositories of {self.name}.")
        return repository


async def _change_harness(harness: str, why: str) -> None:
    """All that it does is to need an approval."""


def _ask_a_person(why: str) -> Ask:
    return Ask(why)


def _to_confirm(routing: Routing, route: Route, earlier: Route | None) -> str | None:
    question = f"May {route.harness} do it instead? It can change the workspace."
    if earlier is not None and earlier.harness == route.harness:
        if earlier.permission_profile == route.permission_profile:
            return None
    elif earlier is not None and route.permission_profile == "workspace-write":
        return f"The task was given to {earlier.harness}, which is no longer its route. {question}"
    return f"{explained(routing)} {question}" if routing.action == "confirm" else None


def _essence(route: Route) -> tuple[str, ...]:
    return route.harness, route.adapter, route.model, route.permission_profile


@overload
def coding_agent(name: str, **options: Unpack[CodingOptions]) -> CodingAgent[None]: ...
@overload
def coding_agent[Answer](
    name: str, *, answer: type[Answer], **options: Unpack[CodingOptions]
) -> CodingAgent[Answer]: ...
def coding_agent(
    name: str, *, answer: type[Any] | None = None, **options: Unpack[CodingOptions]
) -> CodingAgent[Any]:
    """An agent whose each run is one turn of the harness that policy gives to its role."""
    return CodingAgent(name, answer, options)
