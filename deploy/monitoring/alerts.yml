# Every router reports the whole cluster, so these take the maximum over instances, never the sum.
# The two latency limits suit a GPU deployment: set them to your own objectives.
groups:
  - name: baton
    rules:
      - alert: BatonUnreachable
        expr: max by (job) (up{job=~"baton.*"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No router of {{ $labels.job }} answers.

      - alert: BatonControlPlaneAway
        expr: min by (job) (baton_control_plane_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The control plane is away, so workers can neither join nor scale.

      - alert: BatonPoolCannotServe
        expr: max by (job, role) (baton_held_requests) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests wait for the {{ $labels.role }} pool, which has no ready worker.

      - alert: BatonRequestsFailing
        expr: >-
          max by (job) (rate(baton_requests_total{outcome="failed"}[5m]))
          / sum by (job) (max by (job, outcome) (rate(baton_requests_total{outcome!="invalid"}[5m]))) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."

      - alert: BatonRequestsRefused
        expr: >-
          max by (job) (rate(baton_requests_total{outcome="refused"}[5m]))
          / sum by (job) (max by (job, outcome) (rate(baton_requests_total{outcome!="invalid"}[5m]))) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests find the queue full."

      - alert: BatonSlowFirstTokens
        expr: >-
          histogram_quantile(0.9, max by (job, le) (rate(baton_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in ten waits over 5 s for its first token.

      - alert: BatonSlowStreams
        expr: histogram_quantile(0.9, max by (job, le) (rate(baton_inter_token_seconds_bucket[5m]))) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p90 inter-token latency is over 200 ms.

      - alert: BatonKVExhausted
        expr: max by (job, role) (rate(baton_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} pool keeps running out of KV pages, and computes sequences twice.

      - alert: BatonRequestsMigrating
        expr: max by (job) (rate(baton_request_migrations_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep moving between workers, so a worker or a KV channel may be failing.

      - alert: BatonWorkersUnplaced
        expr: max by (job, role) (baton_unplaced_workers) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} pool wants workers that Ray has no room for.
