"""An event loop with virtual time, whose processes can be stopped at any await."""

import asyncio
import contextvars
import heapq
from collections import deque
from datetime import UTC, datetime, timedelta
from itertools import count

EPOCH = datetime(2030, 1, 1, tzinfo=UTC)

_PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    """Whatever descends from `spawn`. A crash is a stop that never ends, so nothing cleans up."""

    def __init__(self, loop):
        self.loop = loop
        self.stopped = False
        self._context = contextvars.Context()
        self._context.run(_PROCESS.set, self)
        self._held_back = []

    def before_step(self):
        """Called at each await from which the process is about to go on."""

    def spawn(self, work):
        return self.loop.create_task(work, context=self._context.copy())

    def soon(self, callback, *args):
        self.loop.call_soon(callback, *args, context=self._context)

    def resume(self):
        self.stopped = False
        self.loop.ready.extend(self._held_back)
        self._held_back = []


class _Handle:
    __slots__ = ("args", "callback", "context")

    def __init__(self, callback, args, context):
        self.callback = callback
        self.args = args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.callback = None


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self):
        self.ready = deque()
        self._timers = []
        self._order = count()
        self._time = 0.0
        self._now = EPOCH
        self._outside = contextvars.Context()
        self._tasks = []
        self.errors = []

    def time(self):
        return self._time

    def now(self):
        """The loop is also the product's Clock."""
        if self._now is None:
            self._now = EPOCH + timedelta(seconds=self._time)
        return self._now

    def call_soon(self, callback, *args, context=None):
        self.ready.append(handle := _Handle(callback, args, context))
        return handle

    def call_at(self, when, callback, *args, context=None):
        handle = _Handle(callback, args, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._time + delay, callback, *args, context=context)

    def outside(self, delay, callback, *args):
        """Schedule something that belongs to no process, and so outlives its caller."""
        return self.call_at(self._time + delay, callback, *args, context=self._outside)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        self._tasks.append(task := asyncio.Task(coro, loop=self, name=name, context=context))
        return task

    def is_running(self):
        return True

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        self.errors.append(context.get("exception") or RuntimeError(context["message"]))

    def run_until_quiet(self, most_steps):
        """False if there is still something to do after that many steps."""
        ready, timers = self.ready, self._timers
        asyncio._set_running_loop(self)
        try:
            for _ in range(most_steps):
                if ready:
                    handle = ready.popleft()
                elif timers:
                    when, _, handle = heapq.heappop(timers)
                    if when > self._time and handle.callback is not None:
                        self._time, self._now = when, None
                else:
                    return True
                if handle.callback is None:
                    continue
                if process := handle.context.get(_PROCESS):
                    if not process.stopped:
                        process.before_step()
                    if process.stopped:
                        process._held_back.append(handle)
                        continue
                handle.context.run(handle.callback, *handle.args)
            return False
        finally:
            asyncio._set_running_loop(None)

    def unwind(self, processes):
        """After the audit: end the tasks of dead processes, so that Python can free them."""
        for process in processes:
            process.resume()
        asyncio._set_running_loop(self)
        try:
            while unfinished := [task for task in self._tasks if not task.done()]:
                for task in unfinished:
                    task.cancel()
                while self.ready:
                    if (handle := self.ready.popleft()).callback is not None:
                        handle.context.run(handle.callback, *handle.args)
        finally:
            asyncio._set_running_loop(None)
