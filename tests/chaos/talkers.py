"""A pool whose agents answer with the messages that they were to answer."""

import asyncio
import json

from tailrace import Agent
from tailrace.models.scripted import ScriptedModel
from tailrace_schemas.conversation import UserMessage


async def all_that_people_said(request):
    await asyncio.sleep(0.05)  # So that messages come while it is at work.
    said = [json.loads(each.text) for each in request.messages if isinstance(each, UserMessage)]
    return " ".join(each["text"] for each in said if "person" in each)


left, right = (Agent(name, model=ScriptedModel(all_that_people_said)) for name in ("left", "right"))
clerk = Agent("clerk", model=ScriptedModel(["Done."]))
