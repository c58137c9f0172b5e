"""Testing an agent with no key, no server and no network."""

from tailrace.models.scripted import ScriptedModel, call
from tailrace.testing.cassettes import Cassette
from tailrace.testing.crashing import CrashReport, crash_test, crash_test_sync
from tailrace.testing.doubles import FakeTool, FunctionModel, make_context, with_fakes
from tailrace.testing.fake_memory import FakeMemory
from tailrace.testing.network import NetworkForbidden, forbid_network
from tailrace.testing.traces import Trace

__all__ = [
    "Cassette",
    "CrashReport",
    "FakeMemory",
    "FakeTool",
    "FunctionModel",
    "NetworkForbidden",
    "ScriptedModel",
    "Trace",
    "call",
    "crash_test",
    "crash_test_sync",
    "forbid_network",
    "make_context",
    "with_fakes",
]
