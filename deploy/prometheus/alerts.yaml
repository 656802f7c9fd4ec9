# Scrape /metrics as the job `evalsinks`, with a reader's token under `authorization`.
# In a cluster every process reports the same backlog, so the rules take its maximum.
groups:
  - name: evalsinks
    rules:
      - alert: EvalsinksDown
        expr: up{job="evalsinks"} == 0 or absent(up{job="evalsinks"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: An evalsinks process cannot be scraped.

      - alert: EvalsinksRefusing
        expr: evalsinks_ready == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The outbox or the queue is full or out of reach, and senders get 503.

      - alert: EvalsinksSinkStalled
        expr: >-
          min_over_time((max by (sink) (evalsinks_pending))[10m:1m]) > 0
          unless on (sink) sum by (sink) (increase(evalsinks_delivered_total[10m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.sink }} has a backlog and takes nothing. GET /v1/sinks says why."

      - alert: EvalsinksBacklogLarge
        expr: max by (sink) (evalsinks_backlog_bytes) > 2^30
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.sink }} is more than 1 GiB behind. When the queue is full, intake stops for every sink."

      - alert: EvalsinksDeadLetters
        expr: max by (sink) (evalsinks_dead) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.sink }} has refused payloads. Mend the cause, then POST /v1/sinks/retry."

      - alert: EvalsinksOverloaded
        expr: sum(rate(evalsinks_refused_total{reason="busy"}[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Senders keep getting 429. Add replicas, or raise service.limits.
