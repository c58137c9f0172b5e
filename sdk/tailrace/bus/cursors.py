"""Telling whether a follower of the journal has come to a given place."""

import asyncio
from collections.abc import Mapping

from tailrace.bus.connection import Bus
from tailrace_schemas import subjects


async def has_read(bus: Bus, cursors: Mapping[int, int], ends: Mapping[int, int]) -> bool:
    """Whether nothing is left between the cursors and the ends, whose records may be deleted."""

    async def partition_is_read(partition: int, end: int) -> bool:
        position = cursors.get(partition, 0)
        if position >= end:
            return True
        following = await bus.stored(
            subjects.journal_stream(partition),
            seq=position + 1,
            next_by_subj=subjects.journal(partition, "*", "*"),
        )
        return following is None or following.seq > end

    return all(await asyncio.gather(*(partition_is_read(*end) for end in ends.items())))
