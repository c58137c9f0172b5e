"""The route of the run that extracts facts for `Memory(extract=True)`.

That run is itself Tailrace's own loop. So it needs no sandbox and no proxy, and can call any model.
"""

from collections.abc import Callable
from contextlib import suppress

from tailrace.config.harness import HarnessConfig
from tailrace.errors import ConfigError
from tailrace.harness.capabilities import Harness
from tailrace.harness.policy import wish_for
from tailrace.harness.probes import barred
from tailrace.harness.router import decide
from tailrace.ports import Model
from tailrace_schemas.routes import Availability, Routing

type _Finding = tuple[Availability, str]

_OWN: _Finding = "available", "built in"
_FOREIGN: _Finding = "blocked_by_policy", "Only Tailrace's own loop extracts for an agent's memory."


def route_extraction(
    policy: HarnessConfig, tenant: str, models: Callable[[str], Model], chosen: str | None, own: str
) -> Routing:
    """The route's alias comes first; then `extract_with`, the harness's class, and the agent's."""
    wish, registry = wish_for("memory", "fact_extraction", policy), {}
    for name, program in policy.all_programs.items():
        assert program.adapter is not None
        is_native, usable = program.adapter == "native", []
        wanted = (chosen,) if chosen else program.models.get(wish.model_class, (own,))
        named = wish.model if name == wish.harness else None
        for alias in ((named,) if named else wanted) if is_native else ():
            with suppress(ConfigError):
                models(alias)
                usable.append(alias)
        finding = barred(name, program, tenant) or (_OWN if is_native else _FOREIGN)
        by_class = {wish.model_class: usable[0]} if usable else {}
        registry[name] = Harness(
            program.adapter, *finding, program.profiles, tuple(usable), by_class
        )
    return decide("memory", "fact_extraction", registry, policy)
