"""Which faults a schedule has, and the network that most of them happen on."""

import random
from collections import Counter

from tailrace.errors import Unavailable
from tailrace.ports import Fenced

# The chance of each fault at each opportunity, in a schedule that has that fault at all.
RATES = {
    "crash": 0.02,
    "freeze": 0.02,
    "drain": 0.01,
    "runner without the agent": 0.3,
    "heartbeats lost": 0.3,
    "wake duplicated": 0.3,
    "wake delayed": 0.3,
    "ack lost": 0.3,
    "ack late": 0.3,
    "eviction lost": 0.7,
    "read lags": 0.2,
    **{
        f"{call} {mishap}": rate
        for call, rate in {"append": 0.04, "key read": 0.1, "swap": 0.15, "reserve": 0.04}.items()
        for mishap in ("dropped", "answer lost", "answer slow", "lands late")
    },
    "guardrail outage": 0.05,
    "ledger outage": 0.05,
    "guard blocks": 0.05,
    "model busy": 0.15,
    "model outage": 0.15,
    "model out of quota": 0.04,
    "model fails after billing": 0.1,
    "model hangs": 0.05,
    "model rejects": 0.04,
    "model omits usage": 0.1,
    "reply truncated": 0.04,
    "answer misfits": 0.4,
    "tool fails": 0.2,
    "tool asks for a retry": 0.3,
    "tool raises before acting": 0.3,
    "tool raises after acting": 0.3,
    "tool hangs after acting": 0.2,
    "tool request lands late": 0.3,
    "tool request lands too late": 0.2,
    "authorize refuses": 0.2,
    "authorize asks": 0.2,
    "timer late": 0.5,
    "gateway crash": 0.3,
    "operator fails the run": 0.03,
    "reconcile raises": 0.2,
    "cancel": 0.08,
    "move": 0.2,
    "person fails the run": 0.2,
}


class Dice(random.Random):
    """Each schedule has only some kinds of fault, and only so many, so that it comes to an end."""

    def choose_faults(self, rates):
        if rates is None:
            share = self.choice((0.15, 0.3, 0.6))
            rates = {name: rate for name, rate in RATES.items() if self.random() < share}
        self.rates = rates
        self.faults_left = self.choice((3, 8, 20))
        self.faults = Counter()

    def fault(self, name):
        if name not in self.rates or not self.faults_left or self.random() >= self.rates[name]:
            return False
        self.faults_left -= 1
        self.faults[name] += 1
        return True

    def a_while(self):
        """From less than a round trip to more than any deadline."""
        return self.choice((0.01, 0.5, 3.0, 8.0, 30.0)) * (0.5 + self.random())


class Network:
    def __init__(self, loop, dice):
        self._loop = loop
        self._dice = dice

    def latency(self):
        return 0.001 + 0.01 * self._dice.random()

    def trip(self, serve, *args, there=None, back=0.0):
        """The future answer of `serve`, which runs whether or not its caller is still there."""
        answer = self._loop.create_future()
        delay = self.latency() if there is None else there
        self._loop.outside(delay, self._arrive, answer, serve, args, back)
        return answer

    def call(self, name, serve, *args):
        """A trip to a store, with every way in which a caller can be left in doubt."""
        fault = self._dice.fault
        if fault(f"{name} dropped"):
            return self.trip(_time_out)
        if fault(f"{name} answer lost"):
            self.trip(serve, *args).cancel()
            return self.trip(_time_out, there=self._dice.a_while() + 0.011)
        if fault(f"{name} lands late"):
            self.trip(serve, *args, there=self._dice.a_while()).cancel()
            return self.trip(_time_out)
        if fault(f"{name} answer slow"):
            return self.trip(serve, *args, back=self._dice.a_while())
        return self.trip(serve, *args)

    def _arrive(self, answer, serve, args, back):
        try:
            outcome = answer.set_result, serve(*args)
        except (Fenced, Unavailable) as error:
            outcome = answer.set_exception, error
        if back:
            self._loop.outside(back, _answer, answer, *outcome)
        else:
            _answer(answer, *outcome)


def _answer(future, settle, value):
    if not future.cancelled():
        settle(value)


def _time_out():
    raise Unavailable("No answer came.")
