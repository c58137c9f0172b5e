"""`tailrace run` and `tailrace agents`."""

from typing import Annotated

from cyclopts import Parameter
from rich.console import RenderableType
from rich.text import Text

from tailrace.client import Client
from tailrace.errors import NotFound
from tailrace_cli.commands.arguments import input_for, outline, parse_json, read_text
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import out, table
from tailrace_cli.commands.watch import follow
from tailrace_schemas.api import AgentList, Submitted
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.errors import ErrorCode

SOURCE = "tailrace-cli"


async def run(
    agent: str,
    input: str,
    /,
    *,
    user: str | None = None,
    session: str | None = None,
    ask: Annotated[tuple[str, ...], Parameter(negative="", show_default=False)] = (),
    untrusted: Annotated[bool, Parameter(negative="")] = False,
    budget: str | None = None,
    context: str | None = None,
    timeout: float | None = None,
    id: str | None = None,
    no_stream: Flag = False,
    no_wait: Flag = False,
    common: Common = DEFAULTS,
) -> None:
    """Run an agent, and show its trace, output and cost. Exits with 1 unless the run completes.

    Args:
        agent: The agent's name.
        input: Text, or JSON if the agent needs more than one string. Also - for stdin, or @FILE.
        user: The user on whose behalf the agent acts.
        session: Continue the conversation of this name.
        ask: An alias to ask for a second opinion. May be repeated.
        untrusted: An outsider wrote the input, so writes need an authorize rule.
        budget: The most that this run may cost, in US dollars.
        context: JSON for the agent's code, which no model sees. Also - or @FILE.
        timeout: Seconds until the run's deadline.
        id: The task's id. The same id again gives the same run.
        no_stream: In a terminal, do not show the model's text as it is written.
        no_wait: Print the run's id and return.
    """
    text = read_text(input)
    given = None if context is None else parse_json(read_text(context), "--context takes JSON")
    async with common.connect() as client:
        run_id = await client.submit(
            agent,
            input_for(await find_agent(client, agent), text),
            id=id,
            source=SOURCE,
            user=user,
            session=session,
            models=ask,
            untrusted=untrusted,
            stream=out.is_terminal and not (no_stream or no_wait or common.json),
            budget=budget,
            context=given,
            timeout=timeout,
        )
        await attend(client, common, run_id, no_wait=no_wait)


async def attend(client: Client, common: Common, run_id: str, *, no_wait: bool) -> None:
    if no_wait:
        common.show(Submitted(run_id), lambda submitted: Text(submitted.run_id))
    else:
        await follow(client, common, run_id)


async def find_agent(client: Client, name: str) -> AgentSpec:
    specs = {spec.name: spec for spec in await client.agents()}
    if name not in specs:
        raise NotFound(
            f"There is no agent {name!r}. The agents are: {', '.join(specs) or 'none'}.",
            code=ErrorCode.UNKNOWN_AGENT,
        )
    return specs[name]


async def agents(*, common: Common = DEFAULTS) -> None:
    """List the agents that the tenant can use. --json includes their schemas."""
    async with common.connect() as client:
        common.show(AgentList(await client.agents()), _agent_table)


def _agent_table(found: AgentList) -> RenderableType:
    rows = (
        (
            spec.name,
            spec.version,
            outline(spec.input_schema),
            outline(spec.output_schema),
            ", ".join(f"{tool.name} ({tool.effect})" for tool in spec.tools),
        )
        for spec in found.agents
    )
    return table(("Agent", "Version", "Input", "Output", "Tools"), rows, empty="No agents.")
