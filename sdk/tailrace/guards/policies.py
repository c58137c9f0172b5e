"""The policies in force: those of the configuration, and those set while running."""

from collections.abc import Mapping
from hashlib import blake2b

import msgspec

from tailrace.config import GuardConfig, PolicyConfig, TenantConfig
from tailrace.errors import ConfigError
from tailrace.guards.builtin import BUILTIN, PRIVATE_STAGES
from tailrace.guards.compiled import CompiledPolicy, compile_policy
from tailrace.guards.custom import load_guard
from tailrace.guards.finders import Equipment
from tailrace.guards.ner import name_finder
from tailrace.guards.parsing import BadPolicy
from tailrace_schemas.policy import PersonalDataRule, Policy, PolicyKey

_NAMES_STAY_PRIVATE = Policy(
    rules=(
        PersonalDataRule(
            name="personal_data",
            action="redact",
            stages=tuple(PRIVATE_STAGES),
            kinds=("person", "place"),
        ),
    )
)


class Policies:
    def __init__(self, config: GuardConfig, tenants: Mapping[str, TenantConfig]) -> None:
        custom = {name: load_guard(name, target) for name, target in config.custom.items()}
        self.equipment = Equipment(custom, name_finder(config.ner_model))
        self._configured = {None: self._compiled("guards.policy", config.policy)} | {
            name: self._compiled(f"tenants.{name}.policy", tenant.policy)
            for name, tenant in tenants.items()
        }
        if self.equipment.names is not None:
            self._configured[None] += [compile_policy(BUILTIN, _NAMES_STAY_PRIVATE, self.equipment)]
        self._stored: dict[PolicyKey, CompiledPolicy] = {}
        self._arrange()

    def over(self, tenant: str) -> list[CompiledPolicy]:
        """The operator's first."""
        return self._by_tenant.get(tenant, self._by_tenant[None])

    def install(self, policies: Mapping[PolicyKey, CompiledPolicy]) -> None:
        self._stored |= policies
        self._arrange()

    def _arrange(self) -> None:
        def own(tenant: str | None) -> list[CompiledPolicy]:
            keys = PolicyKey(tenant, "operator"), PolicyKey(tenant, "tenant")
            stored = [self._stored[key] for key in keys if key in self._stored]
            return [*self._configured.get(tenant, ()), *stored]

        tenants = {*self._configured, *(key.tenant for key in self._stored)}
        self._by_tenant = {name: own(None) + (own(name) if name else []) for name in tenants}

    def _compiled(self, key: str, given: PolicyConfig | None) -> list[CompiledPolicy]:
        if given is None:
            return []
        policy = given.parsed()
        version = blake2b(msgspec.json.encode(policy, order="sorted"), digest_size=4).hexdigest()
        try:
            return [compile_policy(f"{key}@{version}", policy, self.equipment)]
        except BadPolicy as mistake:
            raise ConfigError(f"{key} is wrong: {mistake}.") from None
