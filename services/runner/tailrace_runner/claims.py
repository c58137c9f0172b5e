"""Answering one wake: who may take a run, and when the wake is spent."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from tailrace.driver import Host, Hosted, claim, drive
from tailrace.engine.state import RunState
from tailrace.ports import Fenced
from tailrace.recorder import Recorder


@dataclass(slots=True)
class Delivery:
    """A wake as the queue delivered it. `count` rises if it is delivered here again."""

    ordinal: int
    sequence: int
    count: int
    restored_at: datetime | None = None


def standing(
    state: RunState, delivery: Delivery
) -> Literal["mine", "stale", "superseded", "early"]:
    if state.ordinal < delivery.ordinal and state.result is None:
        return "early"  # The read lags the journal, as a deposed leader's can.
    if state.runnable_since != delivery.ordinal:
        return "stale"
    if state.claim is None:
        return "mine"
    if state.claim.wake != delivery.sequence:
        return "stale"  # A duplicate wake evicts nobody.
    return "mine" if delivery.count > state.claim.delivery else "superseded"


async def answer_wake(
    host: Host,
    agents: Mapping[str, Hosted],
    runner: str,
    delivery: Delivery,
    read_run: Callable[[], Awaitable[Recorder | None]],
) -> bool:
    """Drive the run if this delivery may. Return whether to acknowledge the wake.

    Only a wake that is spent may be acknowledged. One that lost the run to a later delivery is
    still its successor's message, and one that came early is still the run's only way back.
    """
    while (recorder := await read_run()) is not None:
        if (mine := standing(recorder.state, delivery)) != "mine":
            return mine == "stale"
        hosted = agents.get(recorder.state.agent)
        claim(recorder, hosted, runner, delivery.sequence, delivery.count, delivery.restored_at)
        try:
            # A first claim rides with the first request. A later one is stored before any of the
            # agent's code runs, so that a run which kills its runner is counted.
            if delivery.count > 1:
                await recorder.commit()
            await drive(host, hosted, recorder)
        except Fenced:
            continue
        finally:
            recorder.on_commit = None  # Or the run's state would wait for the cycle collector.
        break
    return True
