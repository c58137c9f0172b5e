"""Child runs: what a parent asks for, how each begins, and what comes back."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

from msgspec import structs

from tailrace.engine.state import RunState
from tailrace_schemas import facts, names
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.facts import Child, Fact, Opinion, RunResult
from tailrace_schemas.money import to_nanos, to_usd
from tailrace_schemas.spending import Share

MOST_CHILDREN_A_CALL = 64
MOST_DEPTH = 16

_CLOCKS_APART = timedelta(days=1)
_FAR_OFF = datetime(9000, 1, 1, tzinfo=UTC)

_END_THE_TREE = ErrorCode.BUDGET_EXCEEDED, ErrorCode.DEPTH_LIMIT
"""A parent that was only told of these would try again, at every level."""


def child_id(state: RunState, call: int | None, place: int) -> str:
    return names.run_id("child", state.run, str(state.steps), str(call), str(place))


def undoer_id(state: RunState, child: str) -> str:
    return names.run_id("undoes", state.run, child)


def is_own(parent: RunState, child: Child) -> bool:
    """False for one in a past that was copied, and for any that a runner made up."""
    if child.undoes is not None:
        return child.run == undoer_id(parent, child.undoes)
    places = range(MOST_CHILDREN_A_CALL)
    return any(child.run == child_id(parent, child.call, place) for place in places)


def is_proper(parent: RunState, child: Child) -> bool:
    """Whether an honest runner could have asked for it. The gateway signs what it begins."""
    owner, _, first = parent.share.id.partition(".") if parent.share else ("", "", "")
    is_opinion, limit = child.model is not None, parent.accepted.deadline
    is_in_time = child.deadline is None or (
        child.deadline.tzinfo is not None
        and parent.accepted_at - _CLOCKS_APART <= child.deadline <= (limit or _FAR_OFF)
    )
    return (
        is_own(parent, child)
        and owner == parent.run
        and names.RUN.fullmatch(first) is not None
        and is_in_time
        # Only an opinion is spared its agent's input type and input policy.
        and (child.agent == parent.agent if is_opinion else not child.as_text)
    )


def levels_below(state: RunState) -> int:
    """How deep the tree may still grow: the strictest cap of the run and those above it."""
    above = state.accepted.levels_below
    return min(state.started.limits.max_depth, MOST_DEPTH if above is None else above)


def delegation(state: RunState, children: Sequence[Child], kept: int = 0) -> list[Fact]:
    """The parent spends nothing while it waits, so its children share all but what it keeps."""
    left = max(0, state.left - kept)
    share = Share(f"{state.run}.{children[0].run}", to_usd(left))
    return [facts.ChildrenRequested(tuple(children), share), waiting(children)]


def waiting(children: Sequence[Child]) -> facts.RunReleased:
    return facts.RunReleased("children", None, f"Waiting for {len(children)} child runs.")


def beginning(parent: RunState, child: Child, pool: str) -> tuple[RunState, list[Fact]]:
    """A child's empty state and first facts. It has its parent's rights and taint."""
    assert parent.share is not None
    is_opinion = child.model is not None
    # A question in plain text is the model's own, and has its placeholders already.
    has_real_values = not child.as_text and (parent.accepted.masked or bool(parent.placeholders))
    ceilings = [parent.share.ceiling_usd, *([child.budget.usd] if child.budget else [])]
    accepted = structs.replace(
        parent.accepted,
        pool=pool,
        input=child.input,
        trusted=parent.untrusted_source is None,
        budget_usd=min(ceilings, key=to_nanos),
        deadline=None if child.undoes else child.deadline or parent.accepted.deadline,
        redacted=(),
        masked=has_real_values or not is_opinion,  # Another agent may have a policy of its own.
        dry_run=(),
        scopes=parent.started.scopes,
        root=parent.accepted.root or parent.run,
        parent=parent.run,
        asked_at=parent.asked_at,
        origin=child.origin,
        stream=False,
        models=(),
        model=child.model,
        as_text=child.as_text,
        shares=(*parent.accepted.shares, parent.share),
        levels_below=levels_below(parent) - 1,
    )
    # A second opinion on the task gets the conversation that the task came in.
    before = parent.joined if child.call is None and parent.joined else facts.SessionJoined()
    first: list[Fact] = [accepted]
    if is_opinion and (before.messages or parent.placeholders):
        first.append(structs.replace(before, placeholders=parent.placeholders))
    return RunState(parent.tenant, parent.user, child.run, child.agent, parent.traceparent), first


def fatal_to_parent(parent: RunState, result: RunResult) -> ErrorInfo | None:
    child, error = parent.children[result.run_id], result.error
    if error is None or child.model is not None or child.undoes or not is_own(parent, child):
        return None
    if error.code in _END_THE_TREE:
        return error
    message = f"The child run {child.run} of {child.agent} ended with {error.code}: {error.message}"
    return ErrorInfo(ErrorCode.CHILD_FAILED, message) if child.vital else None


def opinions(state: RunState, children: Iterable[Child]) -> tuple[Opinion, ...]:
    return tuple(
        Opinion(child.model, child.run, result.status, result.output, result.error, result.cost_usd)
        for child in children
        if child.model is not None and (result := state.child_results.get(child.run))
    )
