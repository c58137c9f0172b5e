{{/* Each takes a list: the root, then a workload. */}}

{{- define "tailrace.env" -}}
{{- $root := first . }}
{{- $w := last . }}
{{- $env := dict "TAILRACE_NATS_URL" (include "tailrace.natsUrl" (list $root (print $w.natsUser ":$(NATS_PASSWORD)@"))) }}
{{- if $w.pool }}
  {{- $_ := set $env "TAILRACE_RUNNER__SLOTS" (int $w.slots) }}
  {{- $_ := set $env "TAILRACE_RUNNER__DRAIN" (sub $w.noticeSeconds 5) }}
{{- else }}
  {{- $_ := set $env "TAILRACE_POSTGRES_URL" (include "tailrace.postgresUrl" .) }}
{{- end }}
{{- if eq $w.service "gateway" }}
  {{- $_ := set $env "TAILRACE_GATEWAY__HOST" "0.0.0.0" }}
  {{- $_ := set $env "TAILRACE_GATEWAY__PORT" 8080 }}
  {{- $_ := set $env "TAILRACE_PROXY__URL" (printf "http://%s.%s.svc:8080" $w.name $root.Release.Namespace) }}
{{- end }}
{{- with $w.sandbox }}
  {{- $jobs := dict "image" .image "namespace" (print $w.name "-sandbox") "volume_claim" .volumeClaim "runtime_class" (dig "runtimeClass" "gvisor" .) }}
  {{- $_ := set $env "TAILRACE_SANDBOX__KUBERNETES" (toJson $jobs) }}
  {{- $_ := set $env "TAILRACE_SANDBOX__FOLDER" "/workspaces" }}
{{- end }}
{{- with $root.Values.tracing.endpoint }}
  {{- $_ := set $env "OTEL_EXPORTER_OTLP_ENDPOINT" . }}
{{- end }}
{{- /* Secrets first: $(NAME) is replaced only by a variable that stands above it. */}}
{{- range $variable, $_ := include "tailrace.secrets" . | fromJson }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: { name: {{ $w.name }}, key: {{ $variable }} }
{{- end }}
{{- range $variable, $value := mergeOverwrite $env $w.env }}
- name: {{ $variable }}
  value: {{ $value | quote }}
{{- end }}
{{- end }}

{{/* All of a pod's spec, ending inside its one container. */}}
{{- define "tailrace.pod" -}}
{{- $root := first . }}
{{- $w := last . }}
{{- $secured := include "tailrace.secured" . | fromJsonArray -}}
serviceAccountName: {{ $w.name }}
automountServiceAccountToken: {{ not (empty $w.sandbox) }}
# A Service named tailrace-gateway would set TAILRACE_GATEWAY_PORT and its like.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ int $w.noticeSeconds }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- range $field, $value := pick $w "imagePullSecrets" "nodeSelector" "tolerations" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
volumes:
  - name: config
    configMap: { name: {{ $root.Release.Name }}-config }
  - { name: tmp, emptyDir: {} }
  - { name: data, emptyDir: {} }
  {{- range $secured }}
  - name: tls-{{ . }}
    secret: { secretName: {{ $root.Release.Name }}-tls-{{ . }}, defaultMode: 288 }  # 0440
  {{- end }}
  {{- with $w.sandbox }}
  - name: workspaces
    persistentVolumeClaim: { claimName: {{ .volumeClaim | quote }} }
  {{- end }}
containers:
  - name: {{ $w.service }}
    image: {{ $w.image | default (print "tailrace:" $root.Chart.AppVersion) | quote }}
    command: [tailrace]
    workingDir: /app
    env:
      {{- include "tailrace.env" . | trim | nindent 6 }}
    resources:
      requests: { memory: {{ $w.memory.request }} }
      limits: { memory: {{ $w.memory.limit }} }
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: { drop: [ALL] }
    volumeMounts:
      # Beside a pool's modules and prompts, which are found from this file's folder.
      - { name: config, mountPath: /app/tailrace.toml, subPath: tailrace.toml, readOnly: true }
      - { name: tmp, mountPath: /tmp }
      - { name: data, mountPath: /data }
      {{- range $secured }}
      - { name: tls-{{ . }}, mountPath: /etc/tailrace-tls/{{ . }}, readOnly: true }
      {{- end }}
      {{- if $w.sandbox }}
      - { name: workspaces, mountPath: /workspaces }
      {{- end }}
{{- end }}
