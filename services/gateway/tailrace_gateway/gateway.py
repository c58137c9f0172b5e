"""The gateway's parts, put together. Every door calls these, and none has logic of its own."""

from tailrace.bus import Bus
from tailrace.bus.control import stop_switches
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.remote import RemoteGuardrail
from tailrace.postgres import Pool
from tailrace.tasks import Spawned
from tailrace_gateway.capacity import Capacity
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.control import RunControl
from tailrace_gateway.identity import Identities
from tailrace_gateway.intake import Intake
from tailrace_gateway.tenants import Consumers
from tailrace_gateway.watching import Watcher


class Gateway:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self.bus = bus
        self.pool = pool
        self.spawned = Spawned()
        self.identities = Identities(bus.settings)
        self.catalogue = Catalogue(bus)
        self.switches = stop_switches(bus)
        self.consumers = Consumers(bus)
        self.watcher = Watcher(bus)
        guardrail, capacity = RemoteGuardrail(bus), Capacity(bus, pool, self.spawned)
        self.intake = Intake(JetStreamJournal(bus), self.catalogue, guardrail, capacity)
        self.control = RunControl(bus, guardrail, self.catalogue, capacity)
