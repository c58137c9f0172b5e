{{- $secrets := dict }}
{{- $passwords := dict }}
{{- range $component, $w := include "tailrace.workloads" . | fromJson }}
  {{- $_ := set $secrets $component (include "tailrace.secrets" (list $ $w) | fromJson) }}
  {{- $_ := set $passwords $w.natsUser $w.natsKey }}
{{- end }}
{{- if .Values.backup.volumeClaim }}
  {{- $w := include "tailrace.backupWorkload" . | fromJson }}
  {{- $_ := set $secrets "backup" (include "tailrace.secrets" (list . $w) | fromJson) }}
{{- end }}
{{- range $tenant, $_ := .Values.config.tenants }}
  {{- $_ := set $passwords $tenant (print "nats-tenant-" $tenant) }}
{{- end }}
{{- $_ := set $secrets "nats-passwords" $passwords }}
{{- range $server := list "nats" "postgres" "qdrant" }}
  {{- $tls := (get $.Values $server).tls }}
  {{- $files := dict }}
  {{- range $part, $key := pick $tls "ca" "cert" "key" }}
    {{- $_ := set $files (print $part ".pem") $key }}
  {{- end }}
  {{- if and $tls.enabled $files }}
    {{- $_ := set $secrets (print "tls-" $server) $files }}
  {{- end }}
{{- end }}
{{- range $name, $files := .Values.externalSecrets.extra }}
  {{- if hasKey $secrets $name }}
    {{- fail (printf "externalSecrets.extra: the chart has a Secret named %s already" $name) }}
  {{- end }}
  {{- $_ := set $secrets $name $files }}
{{- end }}

{{- range $name, $entries := $secrets }}
---
apiVersion: external-secrets.io/v1
kind: ExternalSecret
metadata:
  {{- include "tailrace.metadata" (list $ $name) | nindent 2 }}
spec:
  secretStoreRef: {{ toJson $.Values.externalSecrets.store }}
  refreshInterval: {{ $.Values.externalSecrets.refreshInterval }}
  target:
    name: {{ $.Release.Name }}-{{ $name }}
  data:
    {{- range $entry, $key := $entries }}
    - secretKey: {{ quote $entry }}
      remoteRef: { key: {{ print $.Values.externalSecrets.prefix $key | quote }} }
    {{- end }}
{{- end }}
