{{- /* Takes `to` or `from`, peers, and ports. A rule with no peer would allow everyone, so it is left out. */}}
{{- define "tailrace.allow" }}
{{- if index . 1 }}
- {{ first . }}: {{ toJson (index . 1) }}
  ports:
    {{- range slice . 2 }}
    - port: {{ int . }}
    {{- end }}
{{- end }}
{{- end }}

{{- define "tailrace.allowDns" }}
- to: {{ toJson .Values.networkPolicy.dns }}
  ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
{{- end }}

{{- $policy := .Values.networkPolicy }}
{{- $ours := dict "app.kubernetes.io/name" "tailrace" "app.kubernetes.io/instance" .Release.Name }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tailrace.metadata" (list . "default-deny") | nindent 2 }}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]

{{- /* Runners call the gateway's model proxy, which answers them over NATS. */}}
{{- $gateway := list (dict "podSelector" (dict "matchLabels" (include "tailrace.selector" (list . "gateway") | fromYaml))) }}
{{- $runners := list }}
{{- range $pool, $_ := .Values.pools }}
  {{- $labels := include "tailrace.selector" (list $ (print "runner-" $pool)) | fromYaml }}
  {{- $runners = append $runners (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- end }}

{{- range $component, $w := include "tailrace.workloads" . | fromJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tailrace.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ toJson $ours }}
    matchExpressions:
      - key: app.kubernetes.io/component
        operator: In
        values: [{{ $component }}{{ with $w.pool }}, register-{{ . }}{{ end }}]
  policyTypes: [Ingress, Egress]
  {{- $ingress := include "tailrace.allow" (list "from" $.Values.monitoring.peers 9464) }}
  {{- if eq $component "gateway" }}
    {{- $ingress = print $ingress (include "tailrace.allow" (list "from" (concat $policy.products $runners) 8080)) }}
  {{- end }}
  ingress: {{ $ingress | default "[]" | indent 4 }}
  egress:
    {{- include "tailrace.allowDns" $ | indent 4 }}
    {{- include "tailrace.allow" (list "to" $.Values.nats.peers $.Values.nats.port) | indent 4 }}
    {{- if $w.pool }}
    {{- include "tailrace.allow" (list "to" $gateway 8080) | indent 4 }}
    {{- else }}
    {{- include "tailrace.allow" (list "to" $.Values.postgres.peers $.Values.postgres.port) | indent 4 }}
    {{- end }}
    {{- if and (eq $component "memory") $.Values.qdrant.enabled }}
    {{- include "tailrace.allow" (list "to" $.Values.qdrant.peers $.Values.qdrant.port) | indent 4 }}
    {{- end }}
    {{- with $.Values.tracing.endpoint }}
    {{- include "tailrace.allow" (list "to" $.Values.tracing.peers ((urlParse .).host | splitList ":" | last)) | indent 4 }}
    {{- end }}
    {{- if $w.sandbox }}
    {{- include "tailrace.allow" (list "to" $policy.apiServer 443 6443) | indent 4 }}
    {{- end }}
    {{- if $w.internet }}
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{ port: 443 }]
    {{- end }}
    {{- range concat $policy.identity $w.egress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- /* The servers, if their charts have put them in this namespace. */}}
{{- $nats := list (dict "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "nats"))) }}
{{- $clients := concat (list (dict "podSelector" (dict "matchLabels" $ours))) $policy.products }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tailrace.metadata" (list . "nats") | nindent 2 }}
spec:
  podSelector: {{ toJson (first $nats).podSelector }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- include "tailrace.allow" (list "from" $clients 4222) | indent 4 }}
    {{- include "tailrace.allow" (list "from" $nats 4222 6222) | indent 4 }}
    {{- /* The monitoring port asks for no credential, and names every tenant's streams. */}}
    {{- include "tailrace.allow" (list "from" $policy.keda 8222) | indent 4 }}
  egress:
    {{- include "tailrace.allowDns" . | indent 4 }}
    {{- include "tailrace.allow" (list "to" $nats 4222 6222) | indent 4 }}
{{- if .Values.qdrant.enabled }}
{{- $memory := list (dict "podSelector" (dict "matchLabels" (include "tailrace.selector" (list . "memory") | fromYaml))) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tailrace.metadata" (list . "qdrant") | nindent 2 }}
spec:
  podSelector: { matchLabels: { app.kubernetes.io/name: qdrant } }
  policyTypes: [Ingress]
  ingress:
    {{- include "tailrace.allow" (list "from" $memory 6333) | indent 4 }}
{{- end }}
