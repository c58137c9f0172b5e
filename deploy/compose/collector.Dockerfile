# The collector's own image holds nothing to run a health check with.
FROM otel/opentelemetry-collector:0.149.0
COPY --from=busybox:1.37.0-musl /bin/busybox /bin/busybox
