"""What every section of the configuration is made of."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tailrace_schemas import identity, names

SECRET_NAME = r"(?=.{1,128}$)[A-Za-z0-9]+([_-][A-Za-z0-9]+)*"


def _secret_name(name: str) -> str:
    if not re.fullmatch(SECRET_NAME, name):
        raise ValueError("a secret's name is letters and digits, joined by one - or _")
    return name


def _scope(scope: str) -> str:
    if not identity.SCOPE.fullmatch(scope):
        raise ValueError(
            "a scope is up to 100 ASCII characters, with no space and * only at the end"
        )
    return scope


TenantName = Annotated[str, Field(pattern=f"^{names.TENANT.pattern}$")]
PoolName = Annotated[str, Field(pattern=f"^{names.POOL.pattern}$")]
AgentName = Annotated[str, Field(pattern=f"^{names.AGENT.pattern}$")]
SecretName = Annotated[str, AfterValidator(_secret_name)]
Scopes = tuple[Annotated[str, AfterValidator(_scope)], ...]
Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
