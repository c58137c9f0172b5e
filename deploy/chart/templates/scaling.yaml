{{- /* Takes the root, a stream, its consumer, and the lag that one replica should have. */}}
{{- define "tailrace.lagTrigger" -}}
{{- $root := first . -}}
- type: nats-jetstream
  metricType: AverageValue  # The default, but KEDA 2.17.0 refuses a fallback unless it is written.
  metadata:
    {{- /* Headless, since KEDA asks the consumer's leader, at POD.ENDPOINT. */}}
    natsServerMonitoringEndpoint: {{ $root.Values.nats.monitoring | default (printf "nats-headless.%s.svc:8222" $root.Release.Namespace) | quote }}
    account: CORE
    stream: {{ index . 1 | quote }}
    consumer: {{ index . 2 | quote }}
    lagThreshold: {{ index . 3 | int | quote }}
    activationLagThreshold: "0"
{{- end }}

{{- range $component, $w := include "tailrace.workloads" . | fromJson }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "tailrace.metadata" (list $ $component) | nindent 2 }}
  {{- if $.Values.stopped }}
  annotations: { autoscaling.keda.sh/paused-replicas: "0" }
  {{- end }}
spec:
  scaleTargetRef: { name: {{ $w.name }} }
  minReplicaCount: {{ int $w.replicas.min }}
  maxReplicaCount: {{ int $w.replicas.max }}
  {{- if $w.pool }}
  pollingInterval: 5
  cooldownPeriod: {{ int $w.cooldownSeconds }}
  # A pool whose lag cannot be read must not stay at zero.
  fallback: { failureThreshold: 6, replicas: {{ max 1 $w.replicas.min }}, behavior: currentReplicasIfHigher }
  {{- end }}
  triggers:
    - type: memory
      metricType: Utilization
      metadata:
        value: {{ int $w.memory.target | quote }}
        containerName: {{ $w.service }}
    {{- if $w.pool }}
    {{- /* Lag counts the runs in hand too, so a busy runner never looks idle. */}}
    {{- include "tailrace.lagTrigger" (list $ (print "WORK_" $w.pool) $w.pool (max 1 (div (mul $w.slots 3) 4))) | nindent 4 }}
    {{- else if eq $component "gateway" }}
    {{- range $tenant, $_ := $.Values.config.tenants }}
    {{- include "tailrace.lagTrigger" (list $ (print "INTAKE_" $tenant) "gateway" $w.lagThreshold) | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}
