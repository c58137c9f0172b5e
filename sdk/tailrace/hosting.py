"""Making an agent ready to run. What can be wrong with it is found here, and not in a run."""

from typing import Any

from tailrace.agent import Agent
from tailrace.config import Settings
from tailrace.driver import Hosted
from tailrace.ports import Model
from tailrace.prompts import Fragment
from tailrace.registry import route, shortcoming, unfit
from tailrace.residents import Residents


def hosting(
    agent: Agent[Any, Any], chosen: str | Model, settings: Settings, residents: Residents
) -> Hosted:
    """With no `deps` yet."""
    wanted = chosen if isinstance(chosen, str) else chosen.name

    def model(alias: str) -> Model:
        return residents.model(chosen if alias == wanted else alias, settings)

    alias, *fallbacks = route(agent, wanted, settings, model)
    for spec in agent.tools.specs():
        tool = agent.tools.get(spec.name)
        for other in tool.opinions_of if tool else ():
            if problem := shortcoming(agent, model(other)):
                raise unfit(agent, f"{other}, which it asks for opinions, {problem}")
    fragments = [part for part in agent.instructions if isinstance(part, Fragment)]
    versions = {fragment.name: fragment.version(settings.pins) for fragment in fragments}
    return Hosted(agent, alias, model, fallbacks=tuple(fallbacks), fragments=versions)
