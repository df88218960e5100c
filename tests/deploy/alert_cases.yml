# For `promtool test rules`. The job "baton" is in trouble, and "baton-calm" is just short of it.
rule_files: [../../deploy/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: one router of two is enough, and another job's targets are not ours
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1 0+0x5}
      - {series: 'up{job="baton-calm", instance="a"}', values: 1 0+0x5}
      - {series: 'up{job="baton-calm", instance="b"}', values: 1+0x6}
      - {series: 'up{job="node"}', values: 0+0x6}
    alert_rule_test:
      - {alertname: BatonUnreachable, eval_time: 1m}
      - alertname: BatonUnreachable
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: baton, severity: critical}
            exp_annotations: {summary: No router of baton answers.}

  - name: a restart of the control plane, or a pool that wakes, is no alarm
    interval: 1m
    input_series:
      - {series: 'baton_control_plane_up{job="baton"}', values: 0+0x11}
      - {series: 'baton_control_plane_up{job="baton-calm"}', values: 1+0x8 0 0}
      - {series: 'baton_held_requests{job="baton", role="decode"}', values: 3+0x11}
      - {series: 'baton_held_requests{job="baton-calm", role="decode"}', values: 0+0x7 3 3 3}
      - {series: 'baton_unplaced_workers{job="baton", role="prefill"}', values: 1+0x11}
      - {series: 'baton_unplaced_workers{job="baton-calm", role="prefill"}', values: 0+0x4 1+0x6}
    alert_rule_test:
      - alertname: BatonControlPlaneAway
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: baton, severity: warning}
            exp_annotations: {summary: "The control plane is away, so workers can neither join nor scale."}
      - alertname: BatonPoolCannotServe
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: baton, role: decode, severity: critical}
            exp_annotations: {summary: "Requests wait for the decode pool, which has no ready worker."}
      - alertname: BatonWorkersUnplaced
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: baton, role: prefill, severity: warning}
            exp_annotations: {summary: The prefill pool wants workers that Ray has no room for.}

  - name: shares of requests, with two routers that report the same totals
    interval: 1m
    input_series:
      - {series: 'baton_requests_total{job="baton", instance="a", outcome="finished"}', values: 0+880x12}
      - {series: 'baton_requests_total{job="baton", instance="b", outcome="finished"}', values: 0+880x12}
      - {series: 'baton_requests_total{job="baton", instance="a", outcome="failed"}', values: 0+20x12}
      - {series: 'baton_requests_total{job="baton", instance="b", outcome="failed"}', values: 0+20x12}
      - {series: 'baton_requests_total{job="baton", instance="a", outcome="refused"}', values: 0+100x12}
      - {series: 'baton_requests_total{job="baton", instance="b", outcome="refused"}', values: 0+100x12}
      - {series: 'baton_requests_total{job="baton-calm", outcome="finished"}', values: 0+951x12}
      - {series: 'baton_requests_total{job="baton-calm", outcome="failed"}', values: 0+9x12}
      - {series: 'baton_requests_total{job="baton-calm", outcome="refused"}', values: 0+40x12}
    alert_rule_test:
      - alertname: BatonRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: baton, severity: critical}
            exp_annotations: {summary: 2% of requests fail.}
      - alertname: BatonRequestsRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: baton, severity: warning}
            exp_annotations: {summary: 10% of requests find the queue full.}

  - name: latency
    interval: 1m
    input_series:
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton", le="5.0"}', values: 0+85x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton", le="10.0"}', values: 0+100x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton", le="+Inf"}', values: 0+100x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton-calm", le="5.0"}', values: 0+95x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton-calm", le="10.0"}', values: 0+100x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton-calm", le="+Inf"}', values: 0+100x20}
      - {series: 'baton_inter_token_seconds_bucket{job="baton", le="0.2"}', values: 0+85x20}
      - {series: 'baton_inter_token_seconds_bucket{job="baton", le="0.5"}', values: 0+100x20}
      - {series: 'baton_inter_token_seconds_bucket{job="baton", le="+Inf"}', values: 0+100x20}
      - {series: 'baton_inter_token_seconds_bucket{job="baton-calm", le="0.2"}', values: 0+95x20}
      - {series: 'baton_inter_token_seconds_bucket{job="baton-calm", le="0.5"}', values: 0+100x20}
      - {series: 'baton_inter_token_seconds_bucket{job="baton-calm", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: BatonSlowFirstTokens
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: baton, severity: warning}
            exp_annotations: {summary: One request in ten waits over 5 s for its first token.}
      - alertname: BatonSlowStreams
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: baton, severity: warning}
            exp_annotations: {summary: The p90 inter-token latency is over 200 ms.}

  - name: one lost worker or a rare preemption is no alarm
    interval: 1m
    input_series:
      - {series: 'baton_preemptions_total{job="baton", role="decode"}', values: 0+12x20}
      - {series: 'baton_preemptions_total{job="baton-calm", role="decode"}', values: 0+3x20}
      - {series: 'baton_request_migrations_total{job="baton"}', values: 0+1x20}
      - {series: 'baton_request_migrations_total{job="baton-calm"}', values: 0+0x17 200+0x2}
    alert_rule_test:
      - alertname: BatonKVExhausted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: baton, role: decode, severity: warning}
            exp_annotations:
              summary: The decode pool keeps running out of KV pages, and computes sequences twice.
      - alertname: BatonRequestsMigrating
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: baton, severity: warning}
            exp_annotations:
              summary: Requests keep moving between workers, so a worker or a KV channel may be failing.
