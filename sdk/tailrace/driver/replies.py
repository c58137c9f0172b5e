"""Guarding a reply before it is journaled, since the journal is streamed to clients."""

import asyncio

from msgspec import structs

from tailrace.door import blocked
from tailrace.driver.answer import unfenced
from tailrace.driver.permission import policy_denial
from tailrace.driver.shift import Shift
from tailrace.driver.text_stream import TextStream
from tailrace_schemas import facts
from tailrace_schemas.checks import Check, Verdict
from tailrace_schemas.conversation import Reply, ToolCall


async def record_guarded(
    shift: Shift, replied: facts.ModelReplied, stream: TextStream | None
) -> None:
    if replied.reply.text:
        replied = await _with_text_guarded(shift, replied)
    reply = replied.reply
    checks = [_guarded_call(shift, call) for call in reply.calls]
    judged = await asyncio.gather(*checks) if len(checks) > 1 else [await each for each in checks]
    if (calls := tuple(call for call, _ in judged)) != reply.calls:
        reply = structs.replace(reply, calls=calls, native=None)
        replied = structs.replace(replied, reply=reply)
    if stream is not None:
        replied = await stream.finish(replied)
    shift.finished(replied)

    shift.judged = {}
    for call, (_, verdict) in zip(shift.state.calls, judged, strict=False):
        if verdict is None:
            continue
        if denial := policy_denial(shift, call.call.name, verdict):
            name, told, detail = call.call.name, denial.told, denial.detail
            shift.finished(
                facts.ToolFinished(call.index, name, "denied", told, True, detail=detail)
            )
        else:
            shift.judged[call.index] = verdict


async def _with_text_guarded(shift: Shift, replied: facts.ModelReplied) -> facts.ModelReplied:
    reply = replied.reply
    is_json = reply.stop == "end" and shift.state.started.output_schema is not None
    verdict = await shift.check("output", unfenced(reply.text) if is_json else reply.text, is_json)
    if verdict.action in ("block", "ask"):
        shift.recorder.record(structs.replace(replied, reply=Reply("refused")))
        raise blocked("output", verdict)
    if verdict.action == "allow":
        return replied
    reply = structs.replace(reply, text=verdict.text, native=None)
    return structs.replace(replied, reply=reply, redacted=verdict.findings)


async def _guarded_call(shift: Shift, call: ToolCall) -> tuple[ToolCall, Verdict | None]:
    """The call as it may be journaled; and the policy's verdict, if it is of an agent's tool."""
    tool, state = shift.agent.tools.get(call.name), shift.state
    verdict = await shift.check("tool_arguments", call.arguments, True, tool) if tool else None
    cleaning = verdict
    if cleaning is None or cleaning.action == "block":  # A refusal brings no redacted text.
        check = Check(state.tenant, state.agent, "telemetry", call.arguments, True)
        cleaning = await shift.verdict(check)
    arguments = "{}" if cleaning.action == "block" else cleaning.text
    return structs.replace(call, arguments=arguments) if arguments else call, verdict
