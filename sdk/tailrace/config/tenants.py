"""The `[tenants.*]` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, model_validator

from tailrace.budget import Dollars
from tailrace.config.base import Count, SecretName, Section
from tailrace.config.egress import EgressLists
from tailrace.config.guards import PolicyConfig

SECRET_PREFIX = "TAILRACE_SECRET_"


class PeriodBudget(Section):
    usd: Dollars
    per: Literal["day", "month"] = "month"
    alerts: tuple[Annotated[int, Field(gt=0, le=100)], ...] = (50, 80, 100)
    """Percentages of the budget at which an alert is published."""


class Rate(Section):
    tasks: Count
    per: Literal["second", "minute", "hour"] = "second"


class SecretReference(Section):
    env: str | None = None
    file: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _names_one_place(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError('write { env = "VARIABLE" } or { file = "PATH" }')
        if self.env is not None and not self.env.isidentifier():
            raise ValueError("env names a variable, and is not the secret itself")
        if self.env is not None and self.env.startswith(SECRET_PREFIX):
            raise ValueError(f"other tenants could read a {SECRET_PREFIX} variable by its name")
        return self


class TenantConfig(Section):
    token: SecretStr | None = None
    """The product's bearer token. Give it by environment; `tailrace dev` makes one."""
    budget: PeriodBudget | None = None
    user_budget: PeriodBudget | None = None
    """Applies to each user separately."""
    agent_budgets: dict[str, PeriodBudget] = {}
    max_running: Count = 256
    """The tenant's share of each pool."""
    max_queued: Count = 100_000
    max_schedules: Count = 10_000
    max_user_schedules: Count = 100
    rate: Rate | None = None
    secrets: dict[SecretName, SecretReference] = {}
    egress: EgressLists = Field(default_factory=EgressLists)
    policy: PolicyConfig | None = None
