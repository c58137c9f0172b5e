"""The names of attributes. The GenAI conventions are not stable yet, so all are kept here."""

from tailrace.config import ModelConfig

OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
MODEL = "gen_ai.request.model"
FINISH_REASONS = "gen_ai.response.finish_reasons"
CONVERSATION = "gen_ai.conversation.id"
AGENT = "gen_ai.agent.name"
AGENT_VERSION = "gen_ai.agent.version"
TOOL = "gen_ai.tool.name"
TOOL_TYPE = "gen_ai.tool.type"
TOOL_CALL = "gen_ai.tool.call.id"
DATA_SOURCE = "gen_ai.data_source.id"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_creation.input_tokens"
USER = "user.id"

TENANT = "tailrace.tenant"
RUN = "tailrace.run.id"
STATUS = "tailrace.run.status"
TASK = "tailrace.task.id"
POOL = "tailrace.pool"
ROOM = "tailrace.room.id"
ORIGIN = "tailrace.run.origin"
FORK_STEP = "tailrace.fork.step"
APPROVAL = "tailrace.approval.id"
APPROVAL_STATUS = "tailrace.approval.status"
RUNNER = "tailrace.runner"
CLAIM = "tailrace.claim"
STEP = "tailrace.step"
ALIAS = "tailrace.model.alias"
PURPOSE = "tailrace.model.purpose"
PROMPT_VERSION = "tailrace.prompt.version"
FRAGMENTS = "tailrace.prompt.fragments"
LATENCY = "tailrace.latency_ms"
COST = "tailrace.cost"
CURRENCY = "tailrace.cost.currency"
ESTIMATED = "tailrace.cost.estimated"
CACHE = "tailrace.cache.status"
EFFECT = "tailrace.tool.effect"
OUTCOME = "tailrace.tool.outcome"
LEARNT_BY = "tailrace.tool.by"
STAGE = "tailrace.guard.stage"
ACTION = "tailrace.guard.action"
POLICY = "tailrace.guard.policy"
RULE = "tailrace.guard.rule"
FINDINGS = "tailrace.guard.findings"
HELD = "tailrace.hold.usd"
DECISION = "tailrace.hold.decision"
FOUND = "tailrace.memory.found"

_PROVIDERS = {
    "bedrock": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
    "foundry": "azure.ai.inference",
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "openai-chat": "openai",
    "openai-responses": "openai",
}


def provider_of(model: ModelConfig) -> str:
    return _PROVIDERS.get(model.cloud or model.api, model.api)
