"""What is true of a run however its model, its tools and its runners behave."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from tailrace.engine import decide
from tailrace.engine.endings import loose_ends
from tailrace.engine.fold import replay
from tailrace_schemas import facts
from tailrace_schemas.conversation import Reply, ToolResult
from tailrace_schemas.events import Event, opened
from tests.engine.runs import EFFECTS, HELD, NOW, Run, setup


@st.composite
def histories(draw):
    """A run that obeys `decide`, and the keys of the writes that really happened."""
    chance = draw(st.randoms(use_true_random=True))
    run, happened = Run.begun(setup(max_calls=3)), set()
    for _ in range(chance.randrange(40)):
        match run.next():
            case decide.AskModel() if chance.random() < 0.15:
                run.ask().claim()
            case decide.AskModel():
                run.calls(*chance.choices([*EFFECTS, "absent"], k=chance.randint(1, 4)))
            case decide.Tell(finished):
                run.add(finished)
            case decide.Recover(call):
                outcome = "ok" if call.intent.idempotency_key in happened else "retryable"
                again = NOW if outcome != "ok" and chance.random() < 0.5 else None
                run.finish(call.index, outcome, by="reconcile", retry_at=again)
            case decide.RunCalls(calls):
                _try(run, chance.choice(calls), happened, chance)
    return run, happened


def _try(run, call, happened, chance):
    run.start(call.index, held=chance.choice((None, HELD)))
    key, effect = call.intent.idempotency_key, call.intent.effect
    outcome = chance.choice(("ok", "failed", "retryable", "crash"))
    if effect != "read" and (outcome == "ok" or (outcome == "crash" and chance.random() < 0.5)):
        assert key not in happened or effect == "idempotent"
        happened.add(key)
    if outcome == "crash":
        run.claim()
    else:
        again = NOW if outcome == "retryable" else None
        run.finish(call.index, outcome, trusted=chance.random() < 0.8, retry_at=again)


@given(histories())
def test_effects_hide_nothing_and_invent_nothing(history):
    run, happened = history
    done = {key for key, effect in run.state.effects.items() if effect.status == "done"}
    assert done <= happened <= run.state.effects.keys()


@given(histories())
def test_the_journal_as_stored_replays_to_the_live_state(history):
    run, _ = history
    stored = msgspec.json.decode(msgspec.json.encode(run.events), type=list[Event[msgspec.Raw]])
    assert replay(map(opened, stored)) == run.state


@given(histories())
def test_every_call_is_answered_in_order_or_still_open(history):
    state = history[0].state
    asked = [call.id for each in state.messages if isinstance(each, Reply) for call in each.calls]
    answered = [each.call_id for each in state.messages if isinstance(each, ToolResult)]
    assert asked == answered + [call.call.id for call in state.calls]


@given(histories(), st.data())
def test_loose_ends_close_whatever_a_crash_after_any_event_leaves_open(history, data):
    events = history[0].events
    kept = events[1 : data.draw(st.integers(1, len(events)))]
    run = Run().add(*(event.data for event in kept))
    state = run.add(*loose_ends(run.state, NOW)).state
    assert state.request is None and all(call.phase != "running" for call in state.calls)


@given(histories())
def test_a_continuation_knows_all_that_happened_and_owes_none_of_it(history):
    run, _ = history
    old, continued = run.state, run.continued()
    new = continued.state
    assert (new.messages, new.effects, new.tainted_by) == (
        old.messages,
        old.effects,
        old.tainted_by,
    )
    assert [(c.phase, c.in_doubt) for c in new.calls] == [(c.phase, c.in_doubt) for c in old.calls]
    assert not any(facts.held_in(e.data) or facts.charge_in(e.data) for e in continued.events)
