"""Finding a pool's agents, and making them ready to run."""

import importlib
import traceback
from typing import Any

from tailrace.agent import Agent
from tailrace.config import Settings
from tailrace.driver import Hosted
from tailrace.errors import ConfigError
from tailrace.hosting import hosting
from tailrace.residents import Residents


def load_agents(settings: Settings, pool: str) -> dict[str, Agent[Any, Any]]:
    """Every Agent at the top level of the pool's module, and those that they delegate to."""
    if pool not in settings.all_pools:
        known = ", ".join(settings.all_pools) or 'none; set app = "agents" in tailrace.toml'
        raise ConfigError(f"There is no pool named {pool!r}. The pools are: {known}.")
    app = settings.all_pools[pool].app
    try:
        module = importlib.import_module(app)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(_import_failure(app, error)) from error
    agents: dict[str, Agent[Any, Any]] = {}
    for value in vars(module).values():
        for agent in value.family() if isinstance(value, Agent) else ():
            if agents.setdefault(agent.name, agent) is not agent:
                raise ConfigError(f"Two agents in {app} are named {agent.name!r}. Rename one.")
    if not agents:
        raise ConfigError(f"The module {app} defines no Agent at its top level.")
    return agents


def _import_failure(app: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{app}.".startswith(f"{error.name}."):
        return (
            f"app = {app!r} names no module. Give the module's name without .py, and keep it "
            "beside tailrace.toml or install it."
        )
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames[1:] if "importlib" not in frame.filename]
    lines = [*traceback.format_list(users), *traceback.format_exception_only(error)]
    return f"Importing {app} failed:\n{''.join(lines).rstrip()}"


async def host(agent: Agent[Any, Any], settings: Settings, residents: Residents) -> Hosted:
    """A missing key or a failing lifespan stops the runner now, not a run later."""
    hosted = hosting(agent, agent.model, settings, residents)
    if agent.lifespan is not None:
        hosted.deps = await residents.entered(agent.lifespan)
    return hosted
