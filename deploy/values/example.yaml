# A deployment's own values, here for the project that `tailrace init` writes. Copy and change it.
config:
  models:
    smart: { api: anthropic, model: claude-haiku-5-5, max_output_tokens: 2048 }
  tenants:
    acme:
      budget: { usd: "100", per: month }

pools:
  default:
    app: agents
    image: shop:1.0.0
    secrets: { ANTHROPIC_API_KEY: anthropic-api-key }

networkPolicy:
  products:
    - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: shop } }

tracing:
  endpoint: http://collector.monitoring.svc:4318

monitoring:
  enabled: true
