{{- /* The namespace is closed, so `tailrace backup` and `restore` need a pod that reaches both stores. */}}
{{- define "tailrace.backupWorkload" -}}
{{- $secrets := dict "POSTGRES_PASSWORD" "postgres-gateway" }}
{{- $env := dict "TAILRACE_POSTGRES_URL" (include "tailrace.postgresUrl" (list . (dict "service" "gateway"))) }}
{{- range $service, $_ := omit .Values.services "gateway" }}
  {{- $password := print "POSTGRES_PASSWORD_" (upper $service) }}
  {{- $url := include "tailrace.postgresUrl" (list $ (dict "service" $service)) | replace "POSTGRES_PASSWORD" $password }}
  {{- $_ := set $secrets $password (print "postgres-" $service) }}
  {{- $_ := set $env (printf "TAILRACE_SERVICES__%s__POSTGRES_URL" (upper $service)) $url }}
{{- end }}
{{- $facts := dict "service" "backup" "name" (print .Release.Name "-backup") "natsUser" "GATEWAY" "natsKey" "nats-gateway" "secrets" $secrets "env" $env }}
{{- toJson (mergeOverwrite (deepCopy .Values.defaults) $facts) }}
{{- end }}

{{- /* Takes the root, and the command's arguments. */}}
{{- define "tailrace.backupPod" -}}
{{- $root := first . }}
{{- $spec := include "tailrace.pod" (list $root (include "tailrace.backupWorkload" $root | fromJson)) | fromYaml }}
{{- $container := first $spec.containers }}
{{- $_ := set $spec "restartPolicy" "Never" }}
{{- $_ := set $spec "volumes" (append $spec.volumes (dict "name" "backups" "persistentVolumeClaim" (dict "claimName" $root.Values.backup.volumeClaim))) }}
{{- $_ := set $container "volumeMounts" (append $container.volumeMounts (dict "name" "backups" "mountPath" "/var/backups")) }}
{{- $_ := set $container "env" (append $container.env (dict "name" "POD" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.name")))) }}
{{- $_ := set $container "args" (rest .) }}
{{- toYaml (dict "metadata" (dict "labels" (include "tailrace.selector" (list $root "backup") | fromYaml)) "spec" $spec) }}
{{- end }}

{{- if and .Values.backup.restore (not (and .Values.stopped .Values.backup.volumeClaim)) }}
  {{- fail "backup.restore needs backup.volumeClaim, and stopped: true" }}
{{- end }}
{{- if .Values.backup.volumeClaim }}
{{- $named := list . "backup" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tailrace.metadata" $named | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tailrace.metadata" $named | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tailrace.selector" $named | nindent 6 }}
  policyTypes: [Egress]
  egress:
    {{- include "tailrace.allowDns" . | indent 4 }}
    {{- include "tailrace.allow" (list "to" .Values.nats.peers .Values.nats.port) | indent 4 }}
    {{- include "tailrace.allow" (list "to" .Values.postgres.peers .Values.postgres.port) | indent 4 }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "tailrace.metadata" $named | nindent 2 }}
spec:
  schedule: {{ quote .Values.backup.schedule }}
  suspend: {{ .Values.stopped }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        {{- include "tailrace.backupPod" (list . "backup" "/var/backups/$(POD)") | nindent 8 }}
{{- with .Values.backup.restore }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "tailrace.metadata" (list $ "restore") | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation  # Its log says what to do next.
spec:
  backoffLimit: 0
  template:
    {{- include "tailrace.backupPod" (list $ "restore" (print "/var/backups/" .)) | nindent 4 }}
{{- end }}
{{- end }}
