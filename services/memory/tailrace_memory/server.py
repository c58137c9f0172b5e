"""The memory service's binding to the bus."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from tailrace.bus import Bus
from tailrace.bus.calls import Method, each, serve
from tailrace.config import Settings
from tailrace.memory import memory_remote, retrieval_remote
from tailrace_memory.memory import Memory, open_memory

_METERING: tuple[Method[Any, Any], ...] = (memory_remote.END_CALLS, memory_remote.FORGET_CALLS)
_RETRIEVAL: tuple[Method[Any, Any], ...] = (
    retrieval_remote.STORE,
    retrieval_remote.AWAIT_VECTORS,
    retrieval_remote.SEARCH,
    retrieval_remote.COLLECTIONS,
    retrieval_remote.DOCUMENTS,
    retrieval_remote.FETCH,
    retrieval_remote.REMOVE,
    retrieval_remote.DROP,
)


@asynccontextmanager
async def running(settings: Settings, bus: Bus) -> AsyncIterator[Memory]:
    """One replica of the service, which is answering once this is entered."""
    async with open_memory(settings, bus) as memory, AsyncExitStack() as serving:
        for answerer, methods in (
            (memory, _RETRIEVAL),
            (memory.memories, (*memory_remote.METHODS, memory_remote.UNQUOTE)),
            (memory.meter, _METERING),
        ):
            for method in methods:
                answer = each(getattr(answerer, method.name))
                await serving.enter_async_context(serve(bus, method, answer))
        yield memory
