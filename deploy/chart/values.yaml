# docs/deploy.md explains these. No value is a secret: a "key" is a name in your secret store.

# The contents of tailrace.toml. The chart itself sets the pools, the URLs and [tls].
# A NATS pod starts with the accounts here, and learns what `tailrace tenant` changed a moment later.
config:
  storage:
    replicas: 3

# For every service and pool, unless it says otherwise. CPU cannot be set,
# though GKE Autopilot or a LimitRange would add its own.
defaults:
  image: ""  # tailrace:APP_VERSION if empty. A pool names its own.
  imagePullSecrets: []
  replicas: { min: 2, max: 6 }
  memory:
    request: 512Mi
    limit: 1Gi
    target: 80  # Percent of the request, above which replicas are added.
  noticeSeconds: 30  # From SIGTERM to SIGKILL. A runner's drain is 5 seconds less.
  env: {}  # VARIABLE: value
  secrets: {}  # VARIABLE: key
  serviceAccountAnnotations: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  internet: false  # May it reach public addresses on port 443?
  egress: []  # Further NetworkPolicy rules.

services:
  gateway:
    internet: true  # For webhooks, and identity providers' keys.
    # A NATS of one node forgets the intake's consumer when it restarts. Until a gateway has made it
    # again, KEDA takes every task ever sent for lag, and may add gateways for a while.
    lagThreshold: 1000  # One tenant's waiting NATS tasks, for each replica.
  guardrail: {}  # With a `ner_model` to download, it needs `internet` and more memory.
  ledger: {}
  memory:
    internet: true  # For embeddings: a provider, or the local model's download.
    memory: { request: 2Gi, limit: 4Gi }

poolDefaults:
  replicas: { min: 0, max: 10 }
  memory: { request: 1Gi, limit: 2Gi }
  slots: 128  # Runs that one runner holds. Another is added at three quarters of this.
  cooldownSeconds: 300  # How long a pool has no work before it goes to zero.
  internet: true

# NAME: { app: MODULE, image: IMAGE }, with `tenants`, `sandbox` and any key above if need be.
pools: {}

stopped: false  # Runs no service and no runner, as a restore needs.

backup:
  volumeClaim: ""  # Where backups go. Empty for none.
  schedule: "17 3 * * *"
  restore: ""  # The name of a folder there, to restore it.

externalSecrets:
  store: { kind: ClusterSecretStore, name: default }
  prefix: tailrace-  # Put before every key.
  refreshInterval: 5m
  extra: {}  # Further Secrets, such as the servers' certificates. NAME: { FILE: key }

# In each `tls`, `ca`, `cert` and `key` are keys of PEM files. Without `ca`, the system's are trusted.
# `peers` are NetworkPolicy peers.
nats:
  host: ""  # nats.NAMESPACE.svc if empty.
  port: 4222
  # KEDA asks a consumer's leader by name, so `monitoring` must be a headless Service, and each
  # server's name must be its pod's, as in NATS's chart.
  monitoring: ""  # What KEDA reads; nats-headless.NAMESPACE.svc:8222 if empty.
  tls: { enabled: false }
  peers:
    - podSelector: { matchLabels: { app.kubernetes.io/name: nats } }

postgres:
  # No transaction pooler, since leaders hold session locks.
  host: postgres-rw.postgres.svc
  port: 5432
  database: tailrace
  tls: { enabled: false }
  peers:
    - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: postgres } }

qdrant:
  enabled: true  # Turn it off for pgvector, or for an index in each memory replica.
  host: qdrant
  port: 6333
  tls: { enabled: false }
  peers:
    - podSelector: { matchLabels: { app.kubernetes.io/name: qdrant } }

tracing:
  endpoint: ""  # A collector's OTLP/HTTP address, with its port. Empty for no traces.
  peers:
    - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: monitoring } }

monitoring:
  enabled: false  # A PodMonitor, the alert rules and the dashboard. Needs the Prometheus Operator.
  labels: {}  # Those that your Prometheus selects by.
  peers:
    - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: monitoring } }

networkPolicy:
  products: []  # Who may reach the gateway and NATS: your products, and your ingress.
  keda:
    - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: keda } }
  dns:
    - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: kube-system } }
  apiServer: []  # For pools that have a sandbox.
  identity: []  # Egress rules for the cloud's workload identity, given to every service and pool.
