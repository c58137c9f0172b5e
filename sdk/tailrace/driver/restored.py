"""After a backup is restored, what a run did since that backup is unknown. So a person is asked."""

from dataclasses import replace

from tailrace.context import Ask
from tailrace.driver.attempt import Attempt
from tailrace.driver.permission import Denial

MAY_BE_A_REPEAT = (
    "A backup was restored, and this run may have made this call since that backup. "
    "Check the system that it writes to, and approve only if it has not."
)


def doubted(attempt: Attempt, denial: Denial | None) -> Denial | None:
    """What stands against the call, once the doubt is counted too."""
    shift = attempt.shift
    if not shift.state.predates_restore or attempt.tool.effect == "read":
        return denial
    if denial is None:
        told = shift.phrases.needs_approval.format(why="").rstrip()
        return Denial(told, "The run was asked for before a restore.", Ask(MAY_BE_A_REPEAT))
    if denial.ask is None:
        return denial
    # The run's own user may not be able to check.
    why = f"{MAY_BE_A_REPEAT} {denial.ask.why}"
    return denial._replace(ask=replace(denial.ask, why=why, by_user=False))
