"""A program, for a project's folder: every run of its deployment must replay identically."""

import asyncio
import gc
import sys
from contextlib import suppress

from tailrace import Client, ConfigError, NotFound
from tailrace.replay import Recording, replay
from tailrace_cli.commands.replay import project


async def replay_deployment(url, tokens):
    """Those of its runs that were made by the agents as they now are in this folder."""
    try:
        settings, _, agents = project(None)
    except ConfigError:
        return  # The test left the project broken.
    versions = {(agent.name, agent.spec_under(settings.pins).version) for agent in agents}
    replayed = 0
    for token in tokens:
        async with Client(url, token) as client:
            async for events in _journals(client):
                made_by = {(each.agent, each.agentversion) for each in events if each.claim}
                if made_by and made_by <= versions:
                    alone, options = Recording.of(events), {"settings": settings, "hooks": False}
                    (await replay(alone, *agents, **options)).assert_identical()
                    replayed += 1
    print(f"{replayed} runs were replayed identically.")


async def _journals(client):
    page = await client.runs(children=True, limit=1000)
    while True:
        for run in page.runs:
            with suppress(NotFound):  # It was reaped meanwhile.
                yield (await client.export(run.run_id)).events
        if page.next is None:
            return
        page = await client.runs(children=True, limit=1000, after=page.next)


if __name__ == "__main__":
    gc.freeze()  # Or the exit takes as long as the replays.
    asyncio.run(replay_deployment(sys.argv[1], sys.argv[2:]))
