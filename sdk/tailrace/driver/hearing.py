"""A run in a room fetches what was said there. Nobody appends to its journal, so no call is lost.

The journal says how far it has heard, so after a crash it hears nothing twice and misses nothing.
"""

from tailrace.driver.shift import Shift
from tailrace.engine import decide as engine
from tailrace.engine.rooms import attributed
from tailrace.program import Program
from tailrace.tasks import until_available
from tailrace_schemas.facts import MessageAdded
from tailrace_schemas.rooms import Listening, Said


async def hears_more(shift: Shift, command: engine.Command) -> bool:
    """True if the conversation has grown, so that `command` no longer stands."""
    state, hear = shift.state, shift.host.hear
    if hear is None or not _is_time_to_listen(shift, command):
        return False
    asked = Listening(state.tenant, state.run, state.heard_to, earlier=state.setup is None)
    news = await until_available(lambda: hear(asked), shift.recorder.rng)
    for said in news:
        text = await _guarded(shift, said)
        shift.finished(MessageAdded(text, said.name, seq=said.seq, trusted=said.trusted))
    return bool(news)


def _is_time_to_listen(shift: Shift, command: engine.Command) -> bool:
    state = shift.state
    if isinstance(shift.agent, Program):  # Its steps depend on its input alone.
        return False
    if isinstance(command, engine.CheckAnswer):
        # With no step left the answer stands, and the message begins the next turn.
        return state.steps - state.steps_before_setup < state.started.limits.max_steps
    if isinstance(command, engine.SetUp):
        return state.setup is None
    return isinstance(command, engine.AskModel)


async def _guarded(shift: Shift, said: Said) -> str:
    """A message that is blocked is withheld: it must not fail another person's run."""
    line = attributed(said.speaker, said.name, said.text)
    verdict = await shift.check("input", line, is_json=True)
    if verdict.action in ("block", "ask"):
        return shift.agent.phrases.message_withheld
    return verdict.text if verdict.action == "redact" else line
