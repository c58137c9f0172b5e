"""Memory that a trial can read and cannot change, so that no trial learns from another."""

from tailrace.memory.memory_ports import Memories
from tailrace_schemas import remembering_calls as calls
from tailrace_schemas.remembering import Forgotten, Recollections, Remembered, Terms, Values
from tailrace_schemas.retrieval import Hits
from tailrace_schemas.retrieval_calls import Find, Scope


class ShieldedMemory:
    """A `Memories`. With no real one behind it, it is empty."""

    def __init__(self, real: Memories | None) -> None:
        self._real = real

    async def recall(self, asked: calls.Question) -> Recollections:
        return await self._real.recall(asked) if self._real else Recollections([])

    async def search(self, asked: Find) -> Hits:
        return await self._real.search(asked) if self._real else Hits([])

    async def look_up(self, asked: calls.FindTerms) -> Terms:
        return await self._real.look_up(asked) if self._real else Terms([])

    async def profile(self, scope: Scope) -> Values:
        return await self._real.profile(scope) if self._real else Values({})

    async def working(self, scope: Scope) -> Values:
        return await self._real.working(scope) if self._real else Values({})

    async def remember(self, asked: calls.Remember) -> Remembered:
        return Remembered([f"mem_{place}" for place, _ in enumerate(asked.memories)])

    async def forget(self, asked: calls.Forget) -> Forgotten:
        return Forgotten(len(asked.ids or ()))

    async def set_profile(self, asked: calls.SetProfile) -> Values:
        return Values({})

    async def set_working(self, asked: calls.SetWorking) -> Values:
        return Values({})
