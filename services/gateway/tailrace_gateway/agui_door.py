"""`/ag-ui`. A thread is a session, and its newest message is restated as a task."""

import re
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from typing import Any

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
from pydantic import ValidationError
from starlette.responses import Response, StreamingResponse

from tailrace.errors import Conflict, NotFound, RequestError, TailraceError
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.agui_events import Narration
from tailrace_gateway.approvals import may_decide
from tailrace_gateway.attaching import File, input_of
from tailrace_gateway.restating import agent_named, ask, respond, submit
from tailrace_gateway.routing import Call
from tailrace_gateway.stories import Story, following, story_of
from tailrace_schemas import names
from tailrace_schemas.approvals import Approval
from tailrace_schemas.cloudevent_json import decode

MAX_BODY_BYTES = 8 << 20
"""A front end sends the whole conversation each time."""
MAX_RESUMES = 100

_APPROVAL = "/v1/approvals/{id}"
_INTERRUPT = re.compile(r"(apr_\w{34,43})\.([0-9]{1,10})")
_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_ENCODER = EventEncoder()


async def answer(call: Call) -> Response:
    given = _parsed(await call.raw_body(MAX_BODY_BYTES))
    run, after = await _resume(call, given) if given.resume else (None, 0)
    if run is None or _has_moved_on(given, run):
        run, after = await _start(call, given), 0
    frames = _frames(call, await story_of(call, run), Narration(given, after))
    return StreamingResponse(frames, headers=_HEADERS, media_type=_ENCODER.get_content_type())


def _parsed(body: bytes) -> ui.RunAgentInput:
    try:
        return ui.RunAgentInput.model_validate(decode(body, "the request", envelopes=2))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:200] or "the body"
        raise RequestError(f"This is no RunAgentInput: {place}: {first['msg'][:300]}") from None


async def _start(call: Call, given: ui.RunAgentInput) -> str:
    agent = await agent_named(call, call.path("agent"))
    task = {
        "agent": agent.name,
        "input": input_of(*_newest(given), agent),
        "session": given.thread_id,
        "stream": True,
    }
    about = given.forwarded_props if isinstance(given.forwarded_props, dict) else {}
    task_id = names.digest(call.caller.user or "", given.thread_id, given.run_id)
    return await submit(call, f"/ag-ui/{agent.name}", task_id, task, about)


def _newest(given: ui.RunAgentInput) -> tuple[str, list[File]]:
    """The rest is ignored: a front end's account of what was said could be anything."""
    newest = given.messages[-1] if given.messages else None
    if not isinstance(newest, ui.UserMessage):
        raise RequestError("The last of `messages` must be the user's.")
    if isinstance(newest.content, str):
        return newest.content, []
    texts, files = [], []
    for part in newest.content:
        if isinstance(part, ui.TextPart):
            texts.append(part.text)
        elif isinstance(part.source, ui.DataSource):
            files.append(File(part.source.mime_type, part.source.value))
        else:
            raise RequestError("Send a file as `data`: the gateway fetches nothing.")
    return "\n".join(texts), files


def _has_moved_on(given: ui.RunAgentInput, run: str) -> bool:
    """Whether the user has written again since the run that is being resumed spoke."""
    has_spoken = any(message.id.startswith(run) for message in given.messages)
    return has_spoken and isinstance(given.messages[-1], ui.UserMessage)


async def _resume(call: Call, given: ui.RunAgentInput) -> tuple[str, int]:
    """Decide each interrupt. Return their run, and the ordinal up to which it has been shown."""
    entries = given.resume or []
    if len(entries) > MAX_RESUMES:
        raise RequestError(f"`resume` has {MAX_RESUMES} entries at most.")
    decisions, after = [], 0
    for entry in entries:
        if not (parts := _INTERRUPT.fullmatch(entry.interrupt_id)):
            raise NotFound(f"There is no interrupt {entry.interrupt_id[:80]!r}.")
        asked = await ask(call, Approval, _APPROVAL, parts[1])
        decisions.append((entry, asked, _decision(entry, asked)))
        after = max(after, int(parts[2]))
    root, *others = {asked.root for _, asked, _ in decisions}
    first = (await story_of(call, root)).first
    if others or first.agent != call.path("agent"):
        raise RequestError("`resume` must be for one run of this agent.")
    for entry, asked, decision in decisions:
        try:
            await respond(call, "POST", _APPROVAL, asked.id, body=decision)
        except Conflict:
            # Cancelling is the protocol's way past an interrupt that has closed meanwhile.
            if entry.status != "cancelled":
                raise
    return root, after


def _decision(entry: ui.ResumeEntry, asked: Approval) -> dict[str, Any]:
    if entry.status == "cancelled":
        return {"decision": "deny"}
    match asked.kind, entry.payload:
        case "question", str(answer) | {"answer": str(answer)}:
            return {"decision": "answer", "answer": answer}
        case "approval", {"approved": bool(is_approved), **rest}:
            if rest.keys() <= {"editedArgs", "reason"}:
                return {
                    "decision": "approve" if is_approved else "deny",
                    "arguments": rest.get("editedArgs"),
                    "reason": rest.get("reason") or "",
                }
    raise RequestError(f"The payload for {asked.id} does not fit its interrupt's responseSchema.")


async def _frames(call: Call, story: Story, narration: Narration) -> AsyncIterator[str]:
    def told(events: list[Any]) -> str:
        now = SYSTEM_CLOCK.now()
        theirs = [asked for asked in story.asked if may_decide(call.caller, asked, now)]
        return _encoded(narration.of(story, events, theirs)) or ": waiting\n\n"

    yield _encoded([narration.opening(story)]) + told(story.past)
    if narration.is_over:
        return
    try:
        async with aclosing(following(call, story)) as news:
            async for events in news:
                yield told(events)
                if narration.is_over:
                    return
    except TailraceError as error:
        yield _encoded([ui.RunErrorEvent(message=error.message, code=error.code.value)])


def _encoded(events: Iterable[ui.BaseEvent]) -> str:
    return "".join(map(_ENCODER.encode, events))
