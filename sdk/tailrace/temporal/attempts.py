"""One attempt at an activity: its heartbeats, its retries, and failures that quote nothing."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable
from datetime import timedelta

from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.workflow import ActivityConfig

from tailrace.errors import RequestError, RunError, TailraceError
from tailrace.logs import redacted
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.stepping import Position

log = logging.getLogger("tailrace.temporal")

OPTIONS = ActivityConfig(
    # The run has a deadline of its own, and it is the heartbeat that finds a lost worker.
    start_to_close_timeout=timedelta(days=3650),
    heartbeat_timeout=timedelta(seconds=10),
    retry_policy=RetryPolicy(backoff_coefficient=1.5, maximum_interval=timedelta(minutes=1)),
)

_BEATS_A_TIMEOUT = 5


async def attempt[Answer](work: Awaitable[Answer]) -> Answer:
    """Temporal stores a failure's message and its causes, so those go only to the worker's log."""
    beating = asyncio.create_task(_beat())
    try:
        return await work
    except Exception as error:
        failure = _without_content(error)
    finally:
        beating.cancel()
    raise failure  # Out here it has no `__context__`.


def not_yet(found: Position, again_in: timedelta | None = None) -> ApplicationError:
    return ApplicationError(
        f"{found.run_id} is still at: {found.state}.",
        type="not_yet",
        next_retry_delay=again_in,
        category=ApplicationErrorCategory.BENIGN,
    )


async def _beat() -> None:
    timeout = activity.info().heartbeat_timeout or timedelta(minutes=1)
    while True:
        await asyncio.sleep(timeout.total_seconds() / _BEATS_A_TIMEOUT)
        activity.heartbeat()


def _without_content(error: Exception) -> ApplicationError:
    info = activity.info()
    told = redacted("".join(traceback.format_exception(error)))
    log.warning("%s failed in %s\n%s", info.activity_type, info.workflow_id, told)
    if isinstance(error, TailraceError):
        # A credential that has expired is the worker's fault, and is mended there.
        is_final = isinstance(error, RequestError | RunError)
        is_final &= error.code is not ErrorCode.UNAUTHENTICATED
        kind, message = str(error.code), error.code.meaning
    elif isinstance(error, ApplicationError):  # From a task's maker.
        kind, message, is_final = error.type or "ApplicationError", "", error.non_retryable
    else:
        kind, message, is_final = type(error).__name__, "", False
    message = f"{message} The worker's log has the details.".strip()
    return ApplicationError(message, type=kind, non_retryable=is_final)
