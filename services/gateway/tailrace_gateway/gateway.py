"""The gateway's parts, put together. Every door calls these, and none has logic of its own."""

from tailrace.bus import Bus
from tailrace.bus.control import stop_switches
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.remote import RemoteGuardrail
from tailrace.postgres import Pool
from tailrace.tasks import Spawned
from tailrace_gateway.approvals import Approvals
from tailrace_gateway.audit import Audit
from tailrace_gateway.authentication import Identities
from tailrace_gateway.capacity import Capacity
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.control import RunControl
from tailrace_gateway.deliveries import Deliveries
from tailrace_gateway.erasures import Erasures
from tailrace_gateway.fleet import Fleet
from tailrace_gateway.identity import Caller
from tailrace_gateway.intake import Intake
from tailrace_gateway.keyring import Keyring
from tailrace_gateway.keys import Keys
from tailrace_gateway.provisioning import Provisioning
from tailrace_gateway.proxy_door import ProxyDoor
from tailrace_gateway.rooms.application import Rooms
from tailrace_gateway.roster import Roster
from tailrace_gateway.schedules import Schedules
from tailrace_gateway.shredder import Shredder
from tailrace_gateway.successors import Successors
from tailrace_gateway.tenants import Consumers
from tailrace_gateway.verdicts import Doorkeeper
from tailrace_gateway.watching import Watcher, no_such_run


class Gateway:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self.bus = bus
        self.pool = pool
        self.spawned = Spawned()
        self.roster = Roster(bus)
        keyring = Keyring(bus, pool)
        self.identities = Identities(bus, self.roster, keyring, self.spawned)
        self.keys = Keys(pool, keyring, bus.settings.identity)
        self.provisioning = Provisioning(bus, pool, self.roster, self.keys)
        self.audit = Audit(bus, pool)
        self.catalogue = Catalogue(bus)
        self.switches = stop_switches(bus)
        self.erasures = Erasures(bus, pool)
        self.deliveries = Deliveries(pool)
        self.shredder = Shredder(bus, pool)
        self.consumers = Consumers(bus)
        self.proxy = ProxyDoor(bus)
        self.watcher = Watcher(bus, self.switches)
        self.fleet = Fleet(bus, pool, self.catalogue, self.switches)
        guardrail, capacity = RemoteGuardrail(bus), Capacity(bus, self.roster, pool, self.spawned)
        doorkeeper = Doorkeeper(guardrail, pool)
        self.intake = Intake(
            JetStreamJournal(bus), self.catalogue, doorkeeper, capacity, self.erasures
        )
        self.schedules = Schedules(
            pool, self.roster, self.identities, self.catalogue, guardrail, self.erasures
        )
        self.control = RunControl(bus, guardrail, self.catalogue)
        self.successors = Successors(
            JetStreamJournal(bus), guardrail, self.catalogue, capacity, self.erasures
        )
        self.rooms = Rooms(
            bus,
            pool,
            self.schedules.makers,
            self.catalogue,
            guardrail,
            self.erasures,
            self.control,
            self.watcher,
        )
        self.approvals = Approvals(bus, pool, guardrail, self.rooms.seats)

    async def require_run(self, caller: Caller, run: str) -> None:
        """To a user's credential, another user's run is the same as none."""
        if caller.user is None:
            return
        if not caller.may_see((await self.watcher.last_event(caller.tenant, run)).user):
            raise no_such_run(run)
