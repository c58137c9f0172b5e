"""Making an agent ready to run. What can be wrong with it is found here, and not in a run."""

from typing import Any

from tailrace.agent import Agent
from tailrace.config import Settings
from tailrace.driver import Hosted
from tailrace.ports import Model
from tailrace.registry import route, shortcoming, unfit
from tailrace.residents import Residents
from tailrace.secret_store import hide_configured


def hosting(
    agent: Agent[Any, Any], chosen: str | Model, settings: Settings, residents: Residents
) -> Hosted:
    """With no `deps` yet."""

    def model(alias: str) -> Model:
        if not isinstance(chosen, str) and alias == chosen.name:
            return chosen
        return residents.model(alias, settings)

    # A model that is given as an object has no class and no fallback, whatever its name.
    wanted, aliases = (chosen, settings.models) if isinstance(chosen, str) else (chosen.name, {})
    alias, *fallbacks = route(agent, wanted, aliases, model)
    for spec in agent.tools.specs():
        tool = agent.tools.get(spec.name)
        for other in tool.opinions_of if tool else ():
            if problem := shortcoming(agent, model(other)):
                raise unfit(agent, f"{other}, which it asks for opinions, {problem}")
    if agent.memory is not None and agent.memory.extract_with is not None:
        model(agent.memory.extract_with)
    hide_configured(settings)
    versions = {fragment.name: fragment.version(settings.pins) for fragment in agent.fragments}
    return Hosted(
        agent, alias, model, fallbacks=tuple(fallbacks), fragments=versions, settings=settings
    )
