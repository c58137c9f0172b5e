groups:
  - name: tailrace
    rules:
      - alert: TailraceServiceAway
        expr: |
          absent(up{job="tailrace", component="gateway"} == 1)
          or absent(up{job="tailrace", component="guardrail"} == 1)
          or absent(up{job="tailrace", component="ledger"} == 1)
          or absent(up{job="tailrace", component="memory"} == 1)
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: The gateway, guardrail, ledger or memory has no live replica, so runs pause.
      - alert: TailraceRunsStopped
        expr: |
          sum(rate(tailrace_http_seconds_count{route="/v1/tasks", status="202"}[5m])) > 0
          unless sum(rate(tailrace_tasks_total[5m])) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Tasks are accepted, but no gateway leads and begins them. Check Postgres.
      - alert: TailraceGatewayErrors
        expr: |
          sum(rate(tailrace_http_seconds_count{status=~"5.."}[5m]))
          / sum(rate(tailrace_http_seconds_count[5m])) > 0.02
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 2% of requests get a 5xx. A dependency is away, or a stream is full.
      - alert: TailracePoolHasNoRunner
        expr: |
          sum by (pool) (tailrace_queue_depth{waiting_for="runner"}) > 0
          unless on (pool) tailrace_runner_slots
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The pool {{ $labels.pool }} has work and no runner. Check its pods and KEDA."
      - alert: TailracePoolFull
        expr: |
          sum by (pool) (tailrace_queue_depth{waiting_for="runner"}) > 0
          and sum by (pool) (tailrace_runner_slots{state="free"}) == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Every slot of {{ $labels.pool }} is taken. Raise its replicas.max or slots."
      - alert: TailraceOutcomeUnknown
        expr: sum by (tenant) (tailrace_open_runs{status="outcome_unknown"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A run of {{ $labels.tenant }} waits for `tailrace runs resolve`."
      - alert: TailraceRunsFailing
        expr: |
          sum by (agent) (rate(tailrace_runs_total{status="failed"}[15m]))
          / sum by (agent) (rate(tailrace_runs_total[15m])) > 0.1
          and sum by (agent) (increase(tailrace_runs_total[15m])) >= 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 10% of the runs of {{ $labels.agent }} fail."
      - alert: TailraceModelErrors
        expr: sum by (model, code) (increase(tailrace_model_errors_total[10m])) > 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Calls to {{ $labels.model }} keep failing with {{ $labels.code }}."
      - alert: TailraceRunPathSlow
        expr: |
          histogram_quantile(0.99, sum by (le, service) (
            rate(tailrace_call_seconds_bucket{method=~"check|reserve"}[5m]))) > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Each step of a run waits for the {{ $labels.service }}, whose p99 is over 0.5 s."
      - alert: TailraceSpansLost
        expr: sum(rate(tailrace_spans_total{outcome!="sent"}[10m])) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: Spans do not reach the collector.
