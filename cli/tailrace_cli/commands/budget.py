"""`tailrace budget`."""

from dataclasses import dataclass
from types import NoneType
from typing import Annotated

from cyclopts import App, Parameter
from rich.console import RenderableType
from rich.text import Text

from tailrace.budget import Budget
from tailrace.errors import RequestError
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import table
from tailrace_cli.commands.usage import ONE_TENANT, Whose
from tailrace_schemas.ledger import BudgetList, BudgetStatus, NewBudget, Period, Scope

app = App(name="budget", help="The most that a tenant, an agent, a user or a run may spend.")

_PATH = "/v1/budgets"


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Payer:
    agent: str | None = None
    """This agent's budget, instead of the tenant's."""
    user: str | None = None
    """This user's budget."""
    each_user: Flag = False
    """The budget of each user who has none of their own."""
    run: str | None = None
    """This run's ceiling."""

    def identify(self) -> tuple[Scope, str]:
        named: dict[Scope, str | None] = {"agent": self.agent, "user": self.user, "run": self.run}
        if "" in named.values():  # An unset shell variable must not widen the scope.
            raise RequestError("--agent, --user and --run cannot be empty.")
        chosen = [(scope, name) for scope, name in named.items() if name]
        if self.each_user:
            chosen.append(("user", ""))
        if len(chosen) > 1:
            raise RequestError("Give only one of --agent, --user, --each-user and --run.")
        return chosen[0] if chosen else ("tenant", "")


_TENANT = Payer()


@app.command(name="list", sort_key=1)
async def list_budgets(*, whose: Whose = ONE_TENANT) -> None:
    """List the budgets in force, and what each has used of its current period."""
    async with whose.reader() as client:
        found = await client.request("GET", _PATH, BudgetList)
    whose.show(found, lambda _: _budget_table(found.budgets))


@app.command(name="set", sort_key=2)
async def set_budget(
    usd: str,
    /,
    *,
    payer: Payer = _TENANT,
    per: Period | None = None,
    alerts: Annotated[
        list[int] | None, Parameter(consume_multiple=True, negative="--no-alerts")
    ] = None,
    common: Common = DEFAULTS,
) -> None:
    """Set a budget now. It overrides the configured one until it is removed.

    Args:
        usd: Dollars, such as 100 or 0.50.
        per: The period, in UTC; a month if not given.
        alerts: Percentages at which to publish an alert; 50 80 100 if not given.
    """
    scope, name = payer.identify()
    new = NewBudget(scope, Budget(usd).usd, name, per, None if alerts is None else tuple(alerts))
    async with common.connect(operator=scope != "user") as client:
        status = await client.request("PUT", _PATH, BudgetStatus, body=new)
    common.show(status, lambda _: _budget_table([status]))


@app.command(sort_key=3)
async def remove(*, payer: Payer = _TENANT, common: Common = DEFAULTS) -> None:
    """Remove a budget that `set` made. The configured one, if any, applies again."""
    scope, name = payer.identify()
    which = {"scope": scope, "name": name}
    async with common.connect(operator=scope != "user") as client:
        await client.request("DELETE", _PATH, NoneType, query=which)
    common.show({"removed": which}, lambda _: f"Removed the {scope} budget.")


def _budget_table(budgets: list[BudgetStatus]) -> RenderableType:
    rows = (
        (
            each.tenant,
            each.scope,
            each.name or Text("(each)" if each.scope == "user" else "", "bold"),
            f"${each.usd}" + (f" a {each.per}" if each.per else ""),
            *(f"${usd}" if usd else "" for usd in (each.spent_usd, each.held_usd)),
            " ".join(f"{percent}%" for percent in each.alerts),
            each.source,
        )
        for each in budgets
    )
    headings = ("Tenant", "Scope", "Name", "Budget", "Spent", "Held", "Alerts", "Set by")
    return table(headings, rows, empty="No budgets: only each run's own ceiling applies.")
