"""A pool whose runs stay in a step until the test lets them go."""

import asyncio
import os
from pathlib import Path

from tailrace import Agent, ask_person, tool
from tailrace.models.scripted import ScriptedModel, call


@tool(effect="write", timeout=240)
async def work(job: str) -> str:
    """Do the job."""
    folder = Path(os.environ["JOBS"])
    with (folder / f"{job}.begun").open("a") as begun:
        print(os.getpid(), file=begun)
    while not (folder / f"{job}.go").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return "Done."


@work.authorize
def may_work(job: str) -> bool:
    return True


def script(request):
    return call("work", job=request.messages[0].text) if len(request.messages) == 1 else "Done."


worker = Agent("worker", model=ScriptedModel(script), tools=[work])
asker = Agent(
    "asker",
    model=ScriptedModel([call("ask_person", question="Now?"), "Done."]),
    tools=[ask_person()],
)
