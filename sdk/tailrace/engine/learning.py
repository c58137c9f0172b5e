"""The run that follows a completed one, to extract the facts that are worth remembering."""

from tailrace.engine.state import RunState
from tailrace_schemas import facts, names
from tailrace_schemas.money import to_nanos, to_usd

_QUOTED_CHARS = 20_000


def extraction_id(source: RunState) -> str:
    """With the time, since a task that is sent again after its run was removed is a new run."""
    return names.run_id("extraction", source.run, source.accepted_at.isoformat())


def extraction_of(source: RunState) -> tuple[RunState, facts.RunAccepted]:
    """Its empty state and first fact. It may spend what the source left of its ceiling."""
    assert source.result is not None and source.result.extraction is not None
    task, setup = source.accepted, source.started
    # As the model saw them: what a policy hid from one model is hidden from the next.
    exchange = setup.phrases.episode.format(
        request=setup.prompt[:_QUOTED_CHARS], outcome=(source.answer or "")[:_QUOTED_CHARS]
    )
    accepted = facts.RunAccepted(
        task_id=task.task_id,
        task_source=task.task_source,
        pool=task.pool,
        input=exchange,
        trusted=not source.has_read_outsiders,
        project=task.project,
        budget_usd=to_usd(max(0, to_nanos(setup.ceiling_usd) - source.spent)),
        principal=task.principal,
        scopes=task.scopes,
        root=source.run,
        parent=source.run,
        learns_from=source.accepted_at,
    )
    run = source.result.extraction
    state = RunState(source.tenant, source.user, run, source.agent, source.traceparent)
    state.agent_version = source.agent_version
    return state, accepted
