"""Sessions in library mode: a conversation is kept in memory, and its runs take turns."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from tailrace.engine.sessions import joining
from tailrace.engine.state import RunState
from tailrace_schemas.facts import SessionJoined

MAX_SESSIONS = 10_000

type _SessionKey = tuple[str, str, str | None]

_conversations: OrderedDict[_SessionKey, SessionJoined] = OrderedDict()
"""The one that was used longest ago is first, and is forgotten first."""
_turns: WeakValueDictionary[tuple[int, _SessionKey], asyncio.Lock] = WeakValueDictionary()


@asynccontextmanager
async def turn_in_session(state: RunState) -> AsyncIterator[SessionJoined]:
    key = state.tenant, state.user, state.accepted.session
    async with _turns.setdefault((id(asyncio.get_running_loop()), key), asyncio.Lock()):
        try:
            yield _conversations.get(key) or joining(None)
        finally:
            _conversations[key] = joining(state)
            _conversations.move_to_end(key)
            if len(_conversations) > MAX_SESSIONS:
                _conversations.popitem(last=False)
