"""The `[harness]` section: the programs that run agent loops, and the policy for choosing one."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tailrace.config.base import Section, TenantName
from tailrace_schemas.routes import (
    PROFILES_OF,
    AdapterName,
    ModelClass,
    Permissions,
    TaskProfile,
    TaskRole,
)

LONGEST_TURN = 4 * 3600

type Remedy = Literal["fail", "skip", "fall-back", "fall-back-if-read-only"]

HarnessName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{0,31}$")]
TurnSeconds = Annotated[float, Field(gt=0, le=LONGEST_TURN)]


class ProgramConfig(Section):
    """One harness. For a built-in one, whatever is left out keeps its built-in value."""

    adapter: AdapterName | None = None
    command: tuple[Annotated[str, Field(pattern=r"^[^\x00]+$")], ...] = ()
    enabled: bool = True
    tenants: tuple[TenantName, ...] | None = None
    """Who may use it; every tenant if absent."""
    profiles: tuple[TaskProfile, ...] | None = None
    """What it may be used for. Behind ACP, that is what it has been verified for."""
    models: dict[ModelClass, tuple[str, ...]] = {}
    """The aliases to try for each class, in order."""


class RouteConfig(Section):
    harness: HarnessName | None = None
    model: str | None = None
    """An alias, in place of the class."""
    model_class: ModelClass | None = None
    permissions: Permissions | None = None
    timeout: TurnSeconds | None = None
    if_unavailable: Remedy | None = None


class RoleConfig(RouteConfig):
    profiles: dict[TaskProfile, RouteConfig] = {}


BUILT_IN = {
    "claude-code": ProgramConfig(adapter="claude-code", command=("claude",)),
    "codex": ProgramConfig(adapter="codex", command=("codex",)),
    "opencode": ProgramConfig(
        adapter="acp",
        command=("opencode", "acp"),
        profiles=("implementation", "repo_exploration", "small_shell_task"),
    ),
    "native": ProgramConfig(adapter="native"),
}


class HarnessConfig(Section):
    primary: HarnessName = "native"
    fallbacks: tuple[HarnessName, ...] = tuple(BUILT_IN)
    """In order. A harness that is not among them runs only where a route names it."""
    stall: TurnSeconds = 300
    """How long a harness may show no sign of work."""
    preferences: str = ""
    """The operator's, which every harness is told. So too the rules."""
    rules: str = ""
    projects: dict[str, str] = {}
    """What is said of the scope of each project."""
    programs: dict[HarnessName, ProgramConfig] = {}
    routes: dict[TaskRole, RoleConfig] = {}

    @property
    def all_programs(self) -> dict[str, ProgramConfig]:
        """By name, in alphabetical order."""
        programs = dict(BUILT_IN)
        for name, given in self.programs.items():
            changes = given.model_dump(exclude_unset=True)
            programs[name] = programs.get(name, given).model_copy(update=changes)
        return dict(sorted(programs.items()))

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        programs, named = self.all_programs, [self.primary, *self.fallbacks]
        for name, program in programs.items():
            if program.adapter is None:
                raise ValueError(f'programs.{name} needs an adapter, such as adapter = "acp"')
            if (program.adapter == "native") == bool(program.command):
                raise ValueError(f"programs.{name}: every adapter but native needs a command")
        for role, route in self.routes.items():
            if stray := route.profiles.keys() - PROFILES_OF[role]:
                own = ", ".join(PROFILES_OF[role])
                raise ValueError(f"{min(stray)} is not a profile of {role}, which has {own}")
            named += [each.harness for each in (route, *route.profiles.values()) if each.harness]
        if unknown := set(named) - programs.keys():
            raise ValueError(f"{min(unknown)} is not a harness; there are {', '.join(programs)}")
        return self
