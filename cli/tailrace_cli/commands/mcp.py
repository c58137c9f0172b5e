"""`tailrace mcp` and `a2a`: pin servers and peers. `tailrace tools`: export tools' contracts."""

import difflib
import json
import sys
from collections.abc import Iterator
from typing import Any

import msgspec
from cyclopts import App

from tailrace.agent import Agent
from tailrace.config_loader import load_settings
from tailrace.errors import ConfigError, Conflict, NotFound
from tailrace.library import DEFAULT_TENANT
from tailrace.mcp.pins import Definition, pinning
from tailrace.portable import contract
from tailrace.project import project_root
from tailrace_cli.commands.terminal import Flag, count, err, out, plain, print_json
from tailrace_runner.app import load_agents

app = App(name="mcp", help="Pin the tools of MCP servers.")
a2a = App(name="a2a", help="Pin the cards of A2A peers.")


@a2a.command
@app.command
def pin(
    *servers: str, pool: str | None = None, tenant: str | None = None, check: Flag = False
) -> None:
    """Ask the agents' MCP servers and A2A peers what they offer, show the changes, and pin it.

    Args:
        servers: Only these; the others keep their pins.
        pool: Only this pool's agents.
        tenant: Whom to connect as. By default the project's tenant, if it has only one.
        check: Write nothing, and fail if anything has changed.
    """
    if tenant is None:
        tenants = list(load_settings().tenants)
        tenant = tenants[0] if len(tenants) == 1 else DEFAULT_TENANT
    with pinning(*servers, tenant=tenant, save=not check) as found:
        _agents(pool)
        if missing := [name for name in servers if name not in found.after]:
            raise NotFound(
                f"The agents' module makes no server or peer named {', '.join(missing)}."
            )
    for name, tools in found.after.items():
        before = found.before[name]
        for line in _differences(before, tools):
            out.print(plain(line, {"+": "green", "-": "red"}.get(line[0], "")), soft_wrap=True)
        state = "unchanged" if before == tools else "changed" if check else "pinned"
        out.print(plain(f"{name}: {count(len(tools), 'tool')}, {state}."))
    if not found.after:
        out.print("The agents use no MCP server and no A2A peer.")
    for warning in found.warnings:
        err.print(plain(f"warning: {warning}"), soft_wrap=True)
    if check and found.before != found.after:
        raise Conflict("The servers' tools are not as they were pinned. Run `tailrace mcp pin`.")


def contracts(agent: str | None = None, *, pool: str | None = None) -> None:
    """Print each tool's contract as JSON, by agent: its schemas, its effect and its errors.

    Args:
        agent: Only this agent's tools.
        pool: Only this pool's agents.
    """
    agents = _agents(pool)
    if agent is not None and agent not in agents:
        raise NotFound(f"There is no agent named {agent!r}. The agents are: {', '.join(agents)}.")
    print_json(
        {
            name: [
                contract(tool) for spec in each.spec.tools if (tool := each.tools.get(spec.name))
            ]
            for name, each in agents.items()
            if agent in (None, name)
        }
    )


def _agents(pool: str | None) -> dict[str, Agent[Any, Any]]:
    settings = load_settings()
    if not (pools := [pool] if pool else list(settings.all_pools)):
        raise ConfigError('There are no agents. Set app = "agents" in tailrace.toml.')
    sys.path.insert(0, str(project_root()))
    return {name: each for one in pools for name, each in load_agents(settings, one).items()}


def _differences(before: list[Definition], after: list[Definition]) -> Iterator[str]:
    old, new = ({each.name: each for each in some} for some in (before, after))
    for name in sorted(old.keys() | new.keys()):
        if name not in new:
            yield f"- {name!a}"
        elif name not in old:
            yield f"+ {name!a}: {new[name].description!a}"
        elif old[name] != new[name]:
            yield f"~ {name!a}"
            lines = difflib.unified_diff(_lines(old[name]), _lines(new[name]), lineterm="", n=1)
            yield from (line for line in list(lines)[2:] if not line.startswith("@@"))


def _lines(definition: Definition) -> list[str]:
    return json.dumps(msgspec.to_builtins(definition), indent=2).splitlines()
