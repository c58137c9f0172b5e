# For Qdrant's own chart, as the release `qdrant`, in the namespace of the release `tailrace`.
# One node: Postgres keeps every vector, and memory replicas fill an empty Qdrant when they restart.
replicaCount: 1
image: { tag: v1.18.2, useUnprivilegedImage: true }
podLabels: { app.kubernetes.io/name: qdrant }
persistence: { size: 32Gi }
resources:
  requests: { memory: 2Gi }
  limits: { memory: 4Gi }
config:
  cluster: { enabled: false }
  telemetry_disabled: true
# The chart's `apiKey` is copied when it renders, before External Secrets has made the Secret.
env:
  - name: QDRANT__SERVICE__API_KEY
    valueFrom:
      secretKeyRef: { name: tailrace-memory, key: TAILRACE_MEMORY__QDRANT_API_KEY }
# Its test pod would ask for CPU.
chartTests:
  dbInteraction: { resources: null }
