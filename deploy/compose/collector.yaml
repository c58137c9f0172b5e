# Logs a line for each batch of spans. Add the exporter of your tracing backend.
receivers:
  otlp:
    protocols:
      http: { endpoint: "0.0.0.0:4318" }
exporters:
  debug: {}
extensions:
  health_check: { endpoint: "127.0.0.1:13133" }
service:
  extensions: [health_check]
  pipelines:
    traces: { receivers: [otlp], exporters: [debug] }
