{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "tailrace.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tailrace
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: ops
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: component
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tailrace.metadata" (list . "alerts") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tailrace.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  tailrace.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
