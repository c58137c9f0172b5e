"""Tailrace's own loop. Like any harness it has the sandbox for tools and the proxy for a model."""

from contextlib import aclosing
from typing import Any

import msgspec
from yarl import URL

from tailrace.agent import Agent
from tailrace.config import Price
from tailrace.errors import RunError
from tailrace.harness.contract import HarnessFailed, Turn
from tailrace.harness.scratch import Scratch
from tailrace.models.endpoint import JSON_HEADERS, Endpoint
from tailrace.models.http_model import HttpModel
from tailrace.proxy.apis import APIS
from tailrace.residents import residents_here
from tailrace.sandbox import Command, sandbox_for, sandbox_tools
from tailrace.sandbox import run as run_command

_MOST_STEPS = 500


class _Signs:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    def record(self, event: object) -> None:
        self._turn.signs += 1


async def run(turn: Turn) -> str:
    settings, profile = turn.settings, turn.route.permission_profile
    if profile != "no-tools":  # Or the model would be paid to find that no tool works.
        nothing = Command(["true"], tenant=turn.tenant, folders=turn.folders, profile=profile)
        await run_command(sandbox_for(settings), nothing)
    tools = sandbox_tools(
        Scratch(turn.folders),  # The turn makes the checkpoints, as it does for any harness.
        profile=profile,
        network=bool(settings.sandbox.network.get(profile)),
        authorize=lambda: True,  # The turn as a whole has been authorized.
        seconds=settings.harness.stall * 0.9,
    )
    async with aclosing(_through_proxy(turn)) as model:
        agent: Agent[str, Any] = Agent(
            "native",
            model=model,
            instructions=turn.instructions,
            tools=tools,
            output=turn.answer.kind if turn.answer else None,
            max_steps=_MOST_STEPS,
        )
        try:
            result = await agent.run(
                turn.prompt, tenant=turn.tenant, settings=settings, tracer=_Signs(turn)
            )
        except RunError as error:
            raise HarnessFailed(f"{turn.route.harness}: {error.message}", code=error.code) from None
    if turn.answer is None:
        return str(result.output)
    return msgspec.json.encode(turn.answer.dump(result.output)).decode()


def _through_proxy(turn: Turn) -> HttpModel:
    """It is free to this loop, since the proxy charges each call to the run."""
    alias, token = turn.route.model, turn.access.token
    real = residents_here().model(alias, turn.settings)
    assert isinstance(real, HttpModel)
    url = URL(turn.access.url + APIS[real.config.api].path)
    endpoint = Endpoint("", url, {**JSON_HEADERS, "authorization": f"Bearer {token}"}, token)
    config = real.config.model_copy(update={"price": Price(input="0", output="0")})
    model = HttpModel(alias, config, endpoint, real.dialect)
    model.capabilities = real.capabilities
    return model
