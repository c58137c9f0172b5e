"""The memory service's binding to the bus."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tailrace.bus import Bus
from tailrace.bus.calls import each, serve
from tailrace.config import Settings
from tailrace.memory import remote
from tailrace_memory.memory import Memory, open_memory


@asynccontextmanager
async def running(settings: Settings, bus: Bus) -> AsyncIterator[Memory]:
    """One replica of the service, which is answering once this is entered."""
    async with (
        open_memory(settings, bus) as memory,
        serve(bus, remote.STORE, each(memory.store)),
        serve(bus, remote.AWAIT_VECTORS, each(memory.await_vectors)),
        serve(bus, remote.SEARCH, each(memory.search)),
        serve(bus, remote.COLLECTIONS, each(memory.collections)),
        serve(bus, remote.DOCUMENTS, each(memory.documents)),
        serve(bus, remote.FETCH, each(memory.fetch)),
        serve(bus, remote.REMOVE, each(memory.remove)),
        serve(bus, remote.DROP, each(memory.drop)),
    ):
        yield memory
