{{/* Every Deployment's settings, by its component: `gateway`, `runner-POOL` and so on. */}}
{{- define "tailrace.workloads" -}}
{{- $all := dict }}
{{- range $service, $own := .Values.services }}
  {{- $facts := dict "service" $service "natsUser" (upper $service) }}
  {{- $_ := set $all $service (mergeOverwrite (deepCopy $.Values.defaults) (deepCopy $own) $facts) }}
{{- end }}
{{- range $pool, $own := .Values.pools }}
  {{- $facts := dict "service" "runner" "pool" $pool "natsUser" (print "POOL_" $pool) }}
  {{- $merged := mergeOverwrite (deepCopy $.Values.defaults) (deepCopy $.Values.poolDefaults) (deepCopy $own) $facts }}
  {{- $_ := set $all (print "runner-" $pool) $merged }}
{{- end }}
{{- range $component, $w := $all }}
  {{- $_ := set $w "component" $component }}
  {{- $_ := set $w "name" (print $.Release.Name "-" $component) }}
  {{- $_ := set $w "natsKey" (print "nats-" (lower $w.natsUser | replace "_" "-")) }}
  {{- if gt (int $w.replicas.min) (int $w.replicas.max) }}
    {{- fail (printf "%s: replicas.min is above replicas.max" $component) }}
  {{- end }}
  {{- if and (not $w.pool) (lt (int $w.replicas.min) 1) }}
    {{- fail (printf "%s: only a pool can go to zero, since nothing would wake a service" $component) }}
  {{- end }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{/* These take a list: the root, then a component or a workload. */}}
{{- define "tailrace.selector" -}}
app.kubernetes.io/name: tailrace
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tailrace.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "tailrace.selector" . | nindent 2 }}
{{- end }}

{{/* Whose certificates the workload is given. */}}
{{- define "tailrace.secured" -}}
{{- $values := (first .).Values }}
{{- $w := last . }}
{{- $reaches := dict "nats" true "postgres" (not $w.pool) "qdrant" (and (eq $w.service "memory") $values.qdrant.enabled) }}
{{- $secured := list }}
{{- range $server, $reached := $reaches }}
  {{- $tls := (get $values $server).tls }}
  {{- if and $reached $tls.enabled (or $tls.ca $tls.cert) }}
    {{- $secured = append $secured $server }}
  {{- end }}
{{- end }}
{{- toJson $secured }}
{{- end }}

{{/* Where a server's PEM files are mounted. Takes the root and the server's name. */}}
{{- define "tailrace.tlsFiles" -}}
{{- $files := dict }}
{{- range $part, $_ := pick (get (first .).Values (last .)).tls "ca" "cert" "key" }}
  {{- $_ := set $files $part (printf "/etc/tailrace-tls/%s/%s.pem" (last $) $part) }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{/* Takes the root, and what stands before the host. */}}
{{- define "tailrace.natsUrl" -}}
{{- $root := first . }}
{{- with $root.Values.nats }}
{{- ternary "tls" "nats" .tls.enabled }}://{{ last $ }}{{ .host | default (printf "nats.%s.svc" $root.Release.Namespace) }}:{{ int .port }}
{{- end }}
{{- end }}

{{- define "tailrace.postgresUrl" -}}
{{- $root := first . }}
{{- with $root.Values.postgres }}
{{- $query := "sslmode=prefer" }}
{{- if .tls.enabled }}
  {{- $files := include "tailrace.tlsFiles" (list $root "postgres") | fromJson }}
  {{- $query = print "sslmode=verify-full&sslrootcert=" ($files.ca | default "/etc/ssl/certs/ca-certificates.crt") }}
  {{- if $files.cert }}
    {{- $query = printf "%s&sslcert=%s&sslkey=%s" $query $files.cert $files.key }}
  {{- end }}
{{- end -}}
postgresql://tailrace_{{ (last $).service }}:$(POSTGRES_PASSWORD)@{{ .host }}:{{ int .port }}/{{ .database }}?{{ $query }}
{{- end }}
{{- end }}

{{/* The workload's secret variables, and their keys in the store. */}}
{{- define "tailrace.secrets" -}}
{{- $w := last . }}
{{- $secrets := dict "NATS_PASSWORD" $w.natsKey }}
{{- if not $w.pool }}
  {{- $_ := set $secrets "POSTGRES_PASSWORD" (print "postgres-" $w.service) }}
{{- end }}
{{- if eq $w.service "gateway" }}
  {{- $_ := set $secrets "TAILRACE_OPERATOR_TOKEN" "operator-token" }}
{{- end }}
{{- if and (eq $w.service "memory") (first .).Values.qdrant.enabled }}
  {{- $_ := set $secrets "TAILRACE_MEMORY__QDRANT_API_KEY" "qdrant-api-key" }}
{{- end }}
{{- toJson (mergeOverwrite $secrets $w.secrets) }}
{{- end }}

{{- define "tailrace.toml" -}}
{{- $config := deepCopy .Values.config }}
{{- $pools := dict }}
{{- range $name, $pool := .Values.pools }}
  {{- $_ := set $pools $name (pick $pool "app" "tenants") }}
{{- end }}
{{- $tls := dict }}
{{- range $server := list "nats" "qdrant" }}
  {{- if (get $.Values $server).tls.enabled }}
    {{- $_ := set $tls $server (include "tailrace.tlsFiles" (list $ $server) | fromJson) }}
  {{- end }}
{{- end }}
{{- /* Services get their own URL by environment. This one is for `tailrace setup accounts`. */}}
{{- $config = mergeOverwrite $config (dict "pools" $pools "tls" $tls "nats_url" (include "tailrace.natsUrl" (list . ""))) }}
{{- with .Values.qdrant }}
  {{- if .enabled }}
    {{- $url := printf "%s://%s:%d" (ternary "https" "http" .tls.enabled) .host (int .port) }}
    {{- $config = mergeOverwrite $config (dict "memory" (dict "qdrant_url" $url)) }}
  {{- end }}
{{- end }}
{{- /* Helm reads every number as a float. */}}
{{- regexReplaceAll `(?m)^(\s*\S+ = \d+)\.0$` (toToml $config) "${1}" }}
{{- end }}
