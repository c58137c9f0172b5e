"""What every section of the configuration is made of."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from tailrace_schemas import names

TenantName = Annotated[str, Field(pattern=f"^{names.TENANT.pattern}$")]
PoolName = Annotated[str, Field(pattern=f"^{names.POOL.pattern}$")]
AgentName = Annotated[str, Field(pattern=f"^{names.AGENT.pattern}$")]
Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
