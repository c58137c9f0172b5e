"""Counting a provider's embeddings against the run that asks for them.

The memory service holds and pays for each request under the tenant's, user's and agent's budgets.
It embeds what is remembered later and in batches, so a run can never learn its true part. The run
counts the bound instead, before it asks.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from tailrace.budget import run_ceiling
from tailrace.config import Price
from tailrace.driver.holds import ask_ledger, held_by_tools
from tailrace.errors import BudgetExceeded
from tailrace.memory.of_run import RunMemory
from tailrace.models.pricing import Rates
from tailrace_schemas import remembering_calls as calls
from tailrace_schemas.facts import EmbeddingCounted
from tailrace_schemas.money import to_usd
from tailrace_schemas.retrieval_calls import Find

if TYPE_CHECKING:
    from tailrace.driver.shift import Shift

_HIDDEN_TOKENS = 16


class PaidMemory(RunMemory):
    def __init__(self, shift: "Shift", price: str) -> None:
        agent, port = shift.agent, shift.host.memory
        assert agent.memory is not None and port is not None
        super().__init__(agent.memory, port, shift.recorder, agent.phrases)
        self._shift = shift
        self._rates = Rates.of(Price(input=price, output="0"))

    async def _ask[Asked, Answer](
        self, method: Callable[[Asked], Awaitable[Answer]], asked: Asked
    ) -> Answer:
        # No tokenizer makes more than a token of a byte.
        tokens = sum(len(text.encode()) + _HIDDEN_TOKENS for text in _embedded_for(asked) if text)
        if bound := self._rates.bound(tokens, 0):
            await self._count(bound)
        return await super()._ask(method, asked)

    async def _count(self, bound: int) -> None:
        shift, state, recorder = self._shift, self._state, self._recorder
        ceiling = run_ceiling(state.accepted.budget_usd, shift.agent.budget)
        if state.setup:
            ceiling = state.setup.ceiling_usd
        async with shift.reserving:
            # A hold of nothing. The ledger judges, as it may have another ceiling for the run.
            name = f"{state.run}.{recorder.writer}.at-{state.ordinal}"
            grant = await ask_ledger(shift, name, 0, held_by_tools(state) + bound, ceiling)
            if grant.decision == "refused":
                raise BudgetExceeded(
                    f"Embedding could cost ${to_usd(bound)}, for which there is no budget. "
                    f"The run has spent ${to_usd(state.spent)}."
                )
            recorder.record(EmbeddingCounted(to_usd(bound)))
        await recorder.commit()


def _embedded_for(asked: object) -> list[str]:
    match asked:
        case calls.Question():
            return [asked.recall.query]
        case Find():
            return [asked.search.query]
        case calls.Remember():
            return [memory.text for memory in asked.memories]
    return []
