"""Child runs: what a parent asks for, how each begins, and what comes back."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from tailrace.engine.state import RunState
from tailrace_schemas import facts, names
from tailrace_schemas.facts import Child, Fact, Opinion
from tailrace_schemas.money import to_usd
from tailrace_schemas.spending import Share


def child_id(state: RunState, call: int | None, place: int) -> str:
    return names.run_id("child", state.run, str(state.steps), str(call), str(place))


def delegation(state: RunState, children: Sequence[Child], kept: int = 0) -> list[Fact]:
    """The parent spends nothing while it waits, so its children share all but what it keeps."""
    left = max(0, state.left - kept)
    return [
        facts.ChildrenRequested(tuple(children), Share(children[0].run, to_usd(left))),
        waiting(children),
    ]


def waiting(children: Sequence[Child]) -> facts.RunReleased:
    return facts.RunReleased("children", None, f"Waiting for {len(children)} child runs.")


def beginning(parent: RunState, child: Child, pool: str) -> tuple[RunState, list[Fact]]:
    """A child's empty state and first facts. It has its parent's rights and taint."""
    assert parent.share is not None
    accepted = structs.replace(
        parent.accepted,
        pool=pool,
        input=child.input,
        trusted=parent.untrusted_source is None,
        budget_usd=parent.share.ceiling_usd,
        deadline=child.deadline or parent.accepted.deadline,
        redacted=(),
        # A question in plain text is the model's own, and has its placeholders already.
        masked=not child.as_text and (parent.accepted.masked or bool(parent.placeholders)),
        dry_run=(),
        scopes=parent.started.scopes,
        root=parent.accepted.root or parent.run,
        parent=parent.run,
        origin=None,
        stream=False,
        models=(),
        model=child.model,
        as_text=child.as_text,
        shares=(*parent.accepted.shares, parent.share),
    )
    # A second opinion on the task gets the conversation that the task came in.
    before = parent.joined if child.call is None and parent.joined else facts.SessionJoined()
    first: list[Fact] = [accepted]
    if before.messages or parent.placeholders:
        first.append(structs.replace(before, placeholders=parent.placeholders))
    return RunState(parent.tenant, parent.user, child.run, child.agent, parent.traceparent), first


def opinions(state: RunState, children: Iterable[Child]) -> tuple[Opinion, ...]:
    return tuple(
        Opinion(child.model, child.run, result.status, result.output, result.error, result.cost_usd)
        for child in children
        if child.model is not None and (result := state.child_results.get(child.run))
    )
