"""`tailrace stop`, `resume` and `switches`."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter
from rich.console import Group, RenderableType
from rich.text import Text

from tailrace.errors import RequestError
from tailrace_cli.commands.shared import Common, Flag
from tailrace_cli.commands.terminal import table
from tailrace_schemas.api import Switch, SwitchList

_PATH = "/v1/switches"


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Scope:
    tenant: str | None = None
    """This tenant's runs."""
    agent: str | None = None
    """This agent's runs: in every tenant, unless --tenant names one."""
    everything: Annotated[Flag, Parameter(name="--all")] = False
    """Every agent's runs: in every tenant, unless --tenant names one."""

    def switch(self, reason: str = "") -> Switch:
        if self.everything and self.agent is not None:
            raise RequestError("Give --agent or --all, not both.")
        if "" in (self.tenant, self.agent):  # An unset shell variable must not widen the scope.
            raise RequestError("--tenant and --agent cannot be empty.")
        if not (self.everything or self.agent or self.tenant):
            raise RequestError("Say which runs: --tenant NAME, --agent NAME, both, or --all.")
        return Switch(self.tenant, self.agent, reason)


_UNSAID = Scope()


async def stop(*, scope: Scope = _UNSAID, reason: str | None = None, json: Flag = False) -> None:
    """Turn on a stop switch: runs finish the step in flight and wait, and new tasks queue.

    Args:
        reason: Why, for whoever finds the runs waiting.
        json: Print JSON.
    """
    switch = scope.switch(reason or "")
    common = Common(json=json)
    async with common.connect_as_operator() as client:
        now_on = await client.request("POST", _PATH, SwitchList, body=switch, repeatable=True)
    common.show(now_on, _switch_table)


async def resume(*, scope: Scope = _UNSAID, json: Flag = False) -> None:
    """Turn off the switch that `tailrace stop` turned on with the same options.

    Args:
        json: Print JSON.
    """
    switch = scope.switch()
    query = {"tenant": switch.tenant, "agent": switch.agent}
    common = Common(json=json)
    async with common.connect_as_operator() as client:
        still_on = await client.request("DELETE", _PATH, SwitchList, query=query)
    common.show(still_on, _remaining)


async def switches(*, tenant: str | None = None, json: Flag = False) -> None:
    """List the stop switches that are on.

    Args:
        tenant: Only those that stop this tenant's runs.
        json: Print JSON.
    """
    common = Common(json=json)
    async with common.connect_as_operator() as client:
        found = (await client.request("GET", _PATH, SwitchList)).switches
    shown = [each for each in found if tenant is None or each.tenant in (None, tenant)]
    common.show(SwitchList(shown), _switch_table)


def _remaining(found: SwitchList) -> RenderableType:
    warning = Text("Still stopped, until each is resumed with its own options:", "yellow")
    return Group(warning, _switch_table(found)) if found.switches else _switch_table(found)


def _switch_table(found: SwitchList) -> RenderableType:
    every = Text("(all)", "bold")
    rows = ((each.tenant or every, each.agent or every, each.reason) for each in found.switches)
    return table(("Stopped tenant", "Agent", "Reason"), rows, empty="Nothing is stopped.")
