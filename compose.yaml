# The whole stack on one machine, for the pool `default` and the tenant `acme`. See docs/deploy.md.
#
#     tailrace init ../shop
#     deploy/compose/prepare ../shop
#     docker compose up --build --wait
name: tailrace

x-tailrace: &tailrace
  image: tailrace:0.1.0
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  configs:
    - { source: tailrace, target: /app/tailrace.toml }

x-service: &service
  <<: *tailrace
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  networks: [default, stores]
  depends_on:
    nats: { condition: service_healthy }
    roles: { condition: service_completed_successfully }
  healthcheck:
    test: [CMD, python, -I, -S, -c, "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:9464/readyz')"]
    interval: 5s
    timeout: 5s
    start_period: 60s

x-tracing: &tracing
  OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318

services:
  gateway:
    <<: *service
    build: .
    command: serve gateway --ops-host 0.0.0.0 --ops-port 9464 --log-format json
    ports: ["127.0.0.1:8080:8080"]
    environment:
      <<: *tracing
      TAILRACE_GATEWAY__HOST: 0.0.0.0
      TAILRACE_GATEWAY__PORT: "8080"
      TAILRACE_PROXY__URL: http://gateway:8080
      TAILRACE_NATS_URL: nats://GATEWAY:${NATS_PASSWORD_GATEWAY:?}@nats:4222
      TAILRACE_POSTGRES_URL: postgresql://tailrace_gateway:${POSTGRES_PASSWORD_GATEWAY:?}@postgres/tailrace
      TAILRACE_OPERATOR_TOKEN: ${OPERATOR_TOKEN:?}
      TAILRACE_TENANTS__ACME__TOKEN: ${TOKEN_ACME:?}

  guardrail:
    <<: *service
    command: serve guardrail --ops-host 0.0.0.0 --ops-port 9464 --log-format json
    volumes: ["models:/data"]
    environment:
      <<: *tracing
      TAILRACE_NATS_URL: nats://GUARDRAIL:${NATS_PASSWORD_GUARDRAIL:?}@nats:4222
      TAILRACE_POSTGRES_URL: postgresql://tailrace_guardrail:${POSTGRES_PASSWORD_GUARDRAIL:?}@postgres/tailrace

  ledger:
    <<: *service
    command: serve ledger --ops-host 0.0.0.0 --ops-port 9464 --log-format json
    environment:
      <<: *tracing
      TAILRACE_NATS_URL: nats://LEDGER:${NATS_PASSWORD_LEDGER:?}@nats:4222
      TAILRACE_POSTGRES_URL: postgresql://tailrace_ledger:${POSTGRES_PASSWORD_LEDGER:?}@postgres/tailrace

  memory:
    <<: *service
    command: serve memory --ops-host 0.0.0.0 --ops-port 9464 --log-format json
    volumes: ["models:/data"]
    environment:
      <<: *tracing
      TAILRACE_NATS_URL: nats://MEMORY:${NATS_PASSWORD_MEMORY:?}@nats:4222
      TAILRACE_POSTGRES_URL: postgresql://tailrace_memory:${POSTGRES_PASSWORD_MEMORY:?}@postgres/tailrace
      TAILRACE_MEMORY__QDRANT_URL: http://qdrant:6333
      TAILRACE_MEMORY__QDRANT_API_KEY: ${QDRANT_API_KEY:?}

  runner:
    <<: *service
    image: tailrace-pool:0.1.0
    build:
      context: ${PROJECT:?run deploy/compose/prepare first}
      args: { BASE: base }
      additional_contexts: { base: "service:gateway" }
    command: serve runner --pool default --ops-host 0.0.0.0 --ops-port 9464 --log-format json
    networks: [default]
    tmpfs: [/tmp, "/data:uid=10001,gid=10001"]
    environment:
      <<: *tracing
      TAILRACE_NATS_URL: nats://POOL_default:${NATS_PASSWORD_POOL_default:?}@nats:4222
      ANTHROPIC_API_KEY:
      OPENAI_API_KEY:
      GEMINI_API_KEY:

  # For `backup` and `restore`, by `docker compose run`: see docs/backup.md.
  admin:
    <<: *service
    profiles: [admin]
    restart: "no"
    healthcheck: { disable: true }
    environment:
      TAILRACE_NATS_URL: nats://GATEWAY:${NATS_PASSWORD_GATEWAY:?}@nats:4222
      TAILRACE_POSTGRES_URL: postgresql://postgres:${POSTGRES_PASSWORD:?}@postgres/tailrace

  # Writes NATS's accounts and Postgres's roles, from the project's tailrace.toml.
  setup:
    <<: *tailrace
    network_mode: none
    entrypoint: [sh, -ec]
    command: ["tailrace setup accounts /data/accounts.conf; tailrace setup postgres >/data/roles.sql"]
    volumes: ["nats:/data"]

  nats:
    image: nats:2.15.1-alpine
    user: "10001:10001"
    restart: unless-stopped
    command: --config /etc/nats-config/nats.conf
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["nats:/data", "nats:/etc/nats-accounts:ro"]
    configs:
      - { source: nats, target: /etc/nats-config/nats.conf }
      - { source: jetstream, target: /etc/tailrace/nats.conf }
    environment:
      NATS_PASSWORD_GATEWAY: ${NATS_PASSWORD_GATEWAY:?}
      NATS_PASSWORD_GUARDRAIL: ${NATS_PASSWORD_GUARDRAIL:?}
      NATS_PASSWORD_LEDGER: ${NATS_PASSWORD_LEDGER:?}
      NATS_PASSWORD_MEMORY: ${NATS_PASSWORD_MEMORY:?}
      NATS_PASSWORD_POOL_default: ${NATS_PASSWORD_POOL_default:?}
      NATS_PASSWORD_acme: ${NATS_PASSWORD_acme:?}
    depends_on:
      setup: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      start_period: 60s

  # Gives NATS the tenants that `tailrace tenant` adds and changes.
  accounts:
    <<: *tailrace
    restart: unless-stopped
    pid: service:nats
    command: setup accounts /data/accounts.conf --pid-file /data/nats.pid
    volumes: ["nats:/data"]
    environment:
      TAILRACE_NATS_URL: nats://GATEWAY:${NATS_PASSWORD_GATEWAY:?}@nats:4222
    depends_on:
      nats: { condition: service_healthy, restart: true }

  postgres:
    image: postgres:17.12-alpine
    restart: unless-stopped
    networks: [stores]
    volumes: ["postgres:/var/lib/postgresql/data"]
    environment:
      POSTGRES_DB: tailrace
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    healthcheck:
      # By TCP, since the server that sets the database up listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      start_period: 60s

  roles:
    image: postgres:17.12-alpine
    user: "10001:10001"
    networks: [stores]
    volumes: ["nats:/data:ro"]
    command:
      - psql
      - --file=/data/roles.sql
      - --set=ON_ERROR_STOP=1
      - --set=gateway_password=${POSTGRES_PASSWORD_GATEWAY:?}
      - --set=guardrail_password=${POSTGRES_PASSWORD_GUARDRAIL:?}
      - --set=ledger_password=${POSTGRES_PASSWORD_LEDGER:?}
      - --set=memory_password=${POSTGRES_PASSWORD_MEMORY:?}
      - postgresql://postgres:${POSTGRES_PASSWORD:?}@postgres/tailrace
    depends_on:
      postgres: { condition: service_healthy }
      setup: { condition: service_completed_successfully }

  qdrant:
    image: qdrant/qdrant:v1.18.2
    restart: unless-stopped
    networks: [stores]
    volumes: ["qdrant:/qdrant/storage"]
    environment:
      QDRANT__SERVICE__API_KEY: ${QDRANT_API_KEY:?}
      QDRANT__TELEMETRY_DISABLED: "true"
    healthcheck:
      # The image has no HTTP client.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/6333 && printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' >&3 && head -1 <&3 | grep -q 200"]
      interval: 5s
      start_period: 60s

  collector:
    image: tailrace-collector:0.149.0
    pull_policy: never
    build: { context: deploy/compose, dockerfile: collector.Dockerfile }
    restart: unless-stopped
    configs:
      - { source: collector, target: /etc/otelcol/config.yaml }
    healthcheck:
      test: [CMD, /bin/busybox, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:13133/"]
      interval: 5s
      start_period: 60s

configs:
  tailrace: { file: "${PROJECT:?run deploy/compose/prepare first}/tailrace.toml" }
  nats: { file: deploy/compose/nats.conf }
  jetstream: { file: deploy/chart/files/nats.conf }
  collector: { file: deploy/compose/collector.yaml }

networks:
  stores: { internal: true }  # A runner is not on it.

volumes:
  models:
  nats:
  postgres:
  qdrant:
