"""The guardrail: what is built in, and the policies over it."""

from collections.abc import Mapping

from tailrace.config import GuardConfig, Settings, TenantConfig
from tailrace.guards.builtin import Builtin, sized
from tailrace.guards.policies import Policies
from tailrace.guards.streaming import Piece
from tailrace.guards.trial import Trial
from tailrace_schemas.checks import PLACEHOLDER_STAGES, Check, Verdict

_REMEMBERED = 16
_for_settings: dict[int, tuple[Settings, "DefaultGuardrail"]] = {}


class DefaultGuardrail:
    """Limits sizes, redacts secrets, and applies the policies of `config` and of `tenants`."""

    def __init__(
        self, config: GuardConfig | None = None, tenants: Mapping[str, TenantConfig] | None = None
    ) -> None:
        config = config or GuardConfig()
        self._builtin = Builtin(config)
        self._timeout = config.timeout
        self.policies = Policies(config, tenants or {})

    async def check(self, check: Check) -> Verdict:
        policies = self.policies.over(check.tenant)
        if not (policies or check.placeholders or check.partial):
            return await sized(self.judge, check)
        rules = [
            [step for step in policy.steps[check.stage] if step.covers(check)]
            for policy in policies
        ]
        if check.partial:
            return await Piece(self._builtin, check, self._timeout, rules).verdict()
        reversible = check.stage in PLACEHOLDER_STAGES and (
            bool(check.placeholders)
            or any(each.uses_placeholders(check.agent) for each in policies)
        )
        if not (reversible or any(rules)):
            return await sized(self.judge, check)
        return await Trial(self._builtin, check, self._timeout, reversible).verdict(rules)

    def judge(self, check: Check) -> Verdict:
        """The verdict of the built-in guards alone, under no policy."""
        return self._builtin.judge(check)


def guardrail_for(settings: Settings) -> DefaultGuardrail:
    """Built once for each Settings. Those are kept too, so that no other can take their id."""
    known = _for_settings.get(id(settings))
    if known is None:
        if len(_for_settings) >= _REMEMBERED:
            _for_settings.clear()
        known = settings, DefaultGuardrail(settings.guards, settings.tenants)
        _for_settings[id(settings)] = known
    return known[1]
