apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tailrace.metadata" (list . "config") | nindent 2 }}
data:
  tailrace.toml: |
    {{- include "tailrace.toml" . | nindent 4 }}
  nats.conf: |
    {{- .Files.Get "files/nats.conf" | nindent 4 }}
