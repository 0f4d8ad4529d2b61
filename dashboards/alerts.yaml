# Prometheus alert rules. Test them with: promtool test rules dashboards/alerts-test.yaml

groups:
  - name: vllm-admission
    rules:
      # The same instance, or a new one that serves the same model in the same job.
      - alert: AdmissionPluginLost
        expr: |
          (
            group by (job, instance) (
              up == 1 and on (job, instance) present_over_time(admission_info[1d])
            )
            or
            group by (job, instance) (
              vllm:num_requests_running
                and on (job, model_name) present_over_time(admission_info[1d])
            )
          )
          unless on (job, instance) admission_info
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: This vLLM server had vllm-admission on, and now runs without it.
          runbook: docs/runbook.md#admissionpluginlost

      - alert: AdmissionLowHeadroom
        expr: admission_headroom_bytes < 128 * 2^20
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Only {{ $value | humanize1024 }}B is free for sampling.
          runbook: docs/runbook.md#admissionlowheadroom

      - alert: AdmissionOutOfMemoryRecovered
        expr: increase(admission_oom_recoveries_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: An allocation failed while scoring, and the engine recovered.
          runbook: docs/runbook.md#admissionoutofmemoryrecovered

      # A bad parameter is the client's to fix, and observe mode refuses nothing.
      - alert: AdmissionRefusals
        expr: increase(admission_refusals_total{mode="enforce", reason!="parameter"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Requests were refused for {{ $labels.reason }}.
          runbook: docs/runbook.md#admissionrefusals

      # A wait is recorded when it ends, so the second half catches one that does not.
      - alert: AdmissionLongWaits
        expr: |
          histogram_quantile(0.9, rate(admission_defer_seconds_bucket[5m])) > 30
          or
          (admission_deferred_requests > 0 and increase(admission_defer_seconds_count[5m]) == 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Deferred requests are waiting over 30 seconds for memory.
          runbook: docs/runbook.md#admissionlongwaits

      - alert: AdmissionCallsWaiting
        expr: admission_waiting_calls > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Calls keep waiting for host memory in the API server.
          runbook: docs/runbook.md#admissioncallswaiting

      # An average, since the gauge falls to 0 whenever nobody is decoding.
      - alert: AdmissionTokenGapOutOfReach
        expr: avg_over_time(admission_token_gap_out_of_reach[5m]) > 0.5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: latency.max_token_gap is missed even with the least prefill.
          runbook: docs/runbook.md#admissiontokengapoutofreach

      # The controller corrects itself after one underestimate, so a few are normal.
      - alert: AdmissionUnderestimates
        expr: increase(admission_underestimates_total[15m]) > 5
        labels:
          severity: info
        annotations:
          summary: Steps keep using more memory than was estimated.
          runbook: docs/runbook.md#admissionunderestimates

      - alert: AdmissionPolicyReloadFailed
        expr: admission_policy_last_reload_successful == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The policy file does not load, so the next restart will fail.
          runbook: docs/runbook.md#admissionpolicyreloadfailed
