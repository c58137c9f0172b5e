"""The memory service's memories, as a port that reaches them over the bus."""

from typing import Any

from tailrace.bus.calls import Method, own_tenant
from tailrace.memory import reach
from tailrace.memory.retrieval_remote import RemoteRetrieval
from tailrace_schemas.remembering import Forgotten, Graph, Recollections, Remembered, Terms, Values
from tailrace_schemas.remembering_calls import (
    Browse,
    Define,
    Erase,
    Erased,
    Explore,
    FindTerms,
    Forget,
    ListTerms,
    Question,
    Remember,
    SetProfile,
    SetWorking,
    Unquote,
)
from tailrace_schemas.retrieval_calls import Scope

REMEMBER = Method(
    "memory", "remember", Remember, Remembered, timeout=30, for_pools=reach.is_own_write
)
RECALL = Method(
    "memory", "recall", Question, Recollections, timeout=30, for_pools=reach.is_own_question
)
BROWSE = Method("memory", "browse", Browse, Recollections)
WALK = Method("memory", "walk", Explore, Graph)
FORGET = Method("memory", "forget", Forget, Forgotten, timeout=30, for_pools=reach.forgets_its_own)
PROFILE = Method("memory", "profile", Scope, Values, for_pools=reach.is_own_scope)
SET_PROFILE = Method("memory", "set_profile", SetProfile, Values, for_pools=reach.is_own_write)
WORKING = Method("memory", "working", Scope, Values, for_pools=reach.is_own_scope)
SET_WORKING = Method("memory", "set_working", SetWorking, Values, for_pools=reach.is_own_write)
DEFINE = Method("memory", "define", Define, Forgotten, timeout=30)
LOOK_UP = Method("memory", "look_up", FindTerms, Terms, for_pools=own_tenant)
VOCABULARY = Method("memory", "vocabulary", ListTerms, Terms)
ERASE = Method("memory", "erase", Erase, Erased, timeout=120)
UNQUOTE = Method("memory", "unquote", Unquote, list[Scope], timeout=120)
END_CALLS = Method("memory", "end_calls", Erase, list[str], timeout=30)
FORGET_CALLS = Method("memory", "forget_calls", list[str], int, timeout=30)
METHODS: tuple[Method[Any, Any], ...] = (
    *(REMEMBER, RECALL, BROWSE, WALK, FORGET, PROFILE, SET_PROFILE, WORKING, SET_WORKING),
    *(DEFINE, LOOK_UP, VOCABULARY, ERASE),
)


class RemoteMemories(RemoteRetrieval):
    """A Memories, and a Retrieval too."""

    async def remember(self, asked: Remember) -> Remembered:
        return await self._ask(REMEMBER, asked)

    async def recall(self, asked: Question) -> Recollections:
        return await self._ask(RECALL, asked)

    async def browse(self, asked: Browse) -> Recollections:
        return await self._ask(BROWSE, asked)

    async def walk(self, asked: Explore) -> Graph:
        return await self._ask(WALK, asked)

    async def forget(self, asked: Forget) -> Forgotten:
        return await self._ask(FORGET, asked)

    async def profile(self, scope: Scope) -> Values:
        return await self._ask(PROFILE, scope)

    async def set_profile(self, asked: SetProfile) -> Values:
        return await self._ask(SET_PROFILE, asked)

    async def working(self, scope: Scope) -> Values:
        return await self._ask(WORKING, scope)

    async def set_working(self, asked: SetWorking) -> Values:
        return await self._ask(SET_WORKING, asked)

    async def define(self, asked: Define) -> Forgotten:
        return await self._ask(DEFINE, asked)

    async def look_up(self, asked: FindTerms) -> Terms:
        return await self._ask(LOOK_UP, asked)

    async def vocabulary(self, asked: ListTerms) -> Terms:
        return await self._ask(VOCABULARY, asked)

    async def erase(self, asked: Erase) -> Erased:
        return await self._ask(ERASE, asked)
