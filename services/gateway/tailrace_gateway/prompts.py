"""What a run sent to its model at some step, found again from the journal up to there."""

from collections.abc import Sequence

from tailrace.driver.asking import request_of
from tailrace.engine.fold import replay
from tailrace.errors import NotFound
from tailrace.ports import Entry
from tailrace_schemas.api import Prompt
from tailrace_schemas.facts import ModelRequested


def prompt_at(entries: Sequence[Entry], step: int, number: int | None) -> Prompt:
    """The step's request with this number, from 1; or else its last."""
    events = [event for entry in entries for event in entry.events]
    run = events[0].run
    asked = [(e.ordinal, e.data) for e in events if isinstance(e.data, ModelRequested)]
    of_step = [(ordinal, fact) for ordinal, fact in asked if fact.step == step]
    if not of_step:
        steps = f"steps {asked[0][1].step} to {asked[-1][1].step}" if asked else "no step so far"
        raise NotFound(f"{run} made no request at step {step}; it has {steps}.")
    number = number or len(of_step)
    if number > len(of_step):
        raise NotFound(f"Step {step} of {run} has no request {number}; it has {len(of_step)}.")
    ordinal, fact = of_step[number - 1]
    state = replay(events[:ordinal])
    request = request_of(state, fact.aside)
    return Prompt(
        run_id=run,
        step=step,
        request=number,
        requests=len(of_step),
        purpose=fact.aside.purpose if fact.aside else "turn",
        alias=state.models[0],
        model=fact.held.item,
        checksum=fact.checksum,
        streamed=state.accepted.stream and fact.aside is None,
        tenant=request.tenant,
        instructions=request.instructions,
        messages=tuple(request.messages),
        tools=tuple(request.tools),
        output_schema=request.output_schema,
        max_output_tokens=request.max_output_tokens,
        phrases=request.phrases,
    )
