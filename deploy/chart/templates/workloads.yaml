{{- range $component, $w := include "tailrace.workloads" . | fromJson }}
{{- $named := list $ $component }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tailrace.metadata" $named | nindent 2 }}
  annotations: {{ toJson $w.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tailrace.metadata" $named | nindent 2 }}
spec:
  # KEDA owns `replicas`, and a sync must not undo its work.
  {{- if $.Values.stopped }}
  replicas: 0  # Or a new Deployment would run one until KEDA has seen it.
  {{- end }}
  selector:
    matchLabels:
      {{- include "tailrace.selector" $named | nindent 6 }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  template:
    metadata:
      labels:
        {{- include "tailrace.selector" $named | nindent 8 }}
      annotations: {{ toJson (set $w.podAnnotations "checksum/config" (include "tailrace.toml" $ | sha256sum)) }}
    spec:
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tailrace.selector" $named | nindent 14 }}
        {{- end }}
      {{- include "tailrace.pod" (list $ $w) | nindent 6 }}
          args:
            - serve
            - {{ $w.service }}
            {{- with $w.pool }}
            - --pool
            - {{ quote . }}
            {{- end }}
            - --ops-host
            - 0.0.0.0
            - --ops-port
            - "9464"
            - --log-format
            - json
          ports:
            - { name: ops, containerPort: 9464 }
            {{- if eq $component "gateway" }}
            - { name: http, containerPort: 8080 }
            {{- end }}
          # /healthz answers while a replica waits for NATS or migrates, so neither restarts it.
          startupProbe:
            httpGet: { path: /healthz, port: ops }
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: { path: /healthz, port: ops }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: ops }
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 3
          {{- if eq $component "gateway" }}
          lifecycle:
            preStop:
              sleep: { seconds: 5 }  # Requests still come until every node has dropped the endpoint.
          {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tailrace.metadata" $named | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tailrace.selector" $named | nindent 6 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tailrace.metadata" (list . "gateway") | nindent 2 }}
spec:
  selector:
    {{- include "tailrace.selector" (list . "gateway") | nindent 4 }}
  ports:
    - { name: http, port: 8080, targetPort: http }
