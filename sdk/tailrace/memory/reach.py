"""What a run's permit covers of its tenant's memory: all that `RunMemory` asks, and no more."""

from tailrace.bus.seals import Permit
from tailrace_schemas.remembering_calls import Forget, Question, Remember, SetProfile, SetWorking
from tailrace_schemas.retrieval_calls import Find, Scope


def is_own_scope(permit: Permit, scope: Scope) -> bool:
    """It names the run's user, agent or project, and nobody else's."""
    own = permit.bounds
    return (
        scope.tenant == permit.tenant
        and scope != Scope(permit.tenant)
        and scope.user in ("", own.user)
        and scope.agent in ("", own.agent)
        and scope.project in ("", own.project)
    )


def is_own_question(permit: Permit, question: Question) -> bool:
    return is_own_scope(permit, question.scope) and question.reader == permit.bounds.user


def is_own_write(permit: Permit, change: Remember | SetProfile | SetWorking | Forget) -> bool:
    write, own = change.write, permit.bounds
    return is_own_scope(permit, write.scope) and (write.user, write.agent) == (own.user, own.agent)


def forgets_its_own(permit: Permit, forget: Forget) -> bool:
    return is_own_write(permit, forget) and forget.only_own and bool(forget.write.person)


def searches_its_tenants(permit: Permit, find: Find) -> bool:
    return find.key.scope == Scope(permit.tenant)
