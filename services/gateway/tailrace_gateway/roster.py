"""The one set of tenants: those in the configuration, and what the API has changed."""

from collections.abc import Iterator, Mapping

from tailrace.bus import Bus
from tailrace.bus.control import tenant_records
from tailrace.config import TenantConfig
from tailrace.errors import NotFound
from tailrace_schemas.tenants import Tenant


class Roster(Mapping[str, TenantConfig]):
    """As a mapping, the active tenants. One that the API made has the default settings."""

    def __init__(self, bus: Bus) -> None:
        self.records = tenant_records(bus)
        self._configured = bus.settings.tenants
        self._default = TenantConfig()
        self._known: dict[str, Tenant] = {}
        self._revision = -1

    @property
    def known(self) -> Mapping[str, Tenant]:
        """The disabled ones too."""
        if self._revision != self.records.revision:
            self._revision = self.records.revision
            known = {name: Tenant(name, "active", "file") for name in self._configured}
            for record in self.records.items:
                if record.name in known:
                    known[record.name] = Tenant(record.name, record.state, "file")
                elif record.source == "api":
                    known[record.name] = Tenant(record.name, record.state, "api")
            self._known = {name: each for name, each in known.items() if each.state != "removed"}
        return self._known

    def named(self, name: str) -> Tenant:
        if name not in self.known:
            raise NotFound(f"There is no tenant named {name[:64]!r}.")
        return self.known[name]

    def __getitem__(self, name: str) -> TenantConfig:
        if self.known[name].state != "active":
            raise KeyError(name)
        return self._configured.get(name, self._default)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.known if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
