from datetime import UTC, datetime

from rich.console import Console

from tailrace.engine.fold import envelope
from tailrace.engine.state import RunState
from tailrace_cli.commands.draft import Draft
from tailrace_schemas import facts
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.spending import Charge, Held


def test_a_draft_fits_the_screen_and_is_gone_once_discarded():
    state, draft = RunState("acme", "", "run", "agent", ""), Draft("waiting")

    def shown_after(data):
        draft.read(envelope(state, "", data, "", datetime.now(UTC)))
        console = Console(width=20, height=6)
        with console.capture() as screen:
            console.print(draft)
        return screen.get().splitlines()

    assert shown_after(facts.ModelRequested(1, Held("h", "1", "model", "m"))) == ["waiting"]
    assert shown_after(facts.TextDelta(0, "\x1b[2J")) == ["waiting", r"\x1b[2J"]
    assert shown_after(facts.TextDelta(4, "\n1\n2\n3\n4")) == ["waiting", "2", "3", "4"]
    error = ErrorInfo(ErrorCode.MODEL_UNAVAILABLE, "Cut.")
    assert shown_after(facts.ModelFailed(error, Charge("h", "1", "model", "m"))) == ["waiting"]
