# Each alert is checked just before it should fire, when it should, and after its
# cause has gone. Engine 1 is healthy or borderline throughout and must stay quiet.

rule_files:
  - alerts.yaml

evaluation_interval: 1m

tests:
  - name: a restart without the flag
    interval: 1m
    input_series:
      # With vLLM's own stats off.
      - {series: 'up{job="a", instance="same"}', values: 1x4 0x2 1x12}
      - series: admission_info{job="a", instance="same", model_name="m"}
        values: 1x4 stale _x9 1x4
      # A new pod takes the old one's place.
      - series: admission_info{job="b", instance="old", model_name="m"}
        values: 1x4 stale
      - series: vllm:num_requests_running{job="b", instance="new", model_name="m"}
        values: _x8 0x6 stale
      # Another model never had the plugin, and a third keeps it.
      - {series: 'up{job="b", instance="stock"}', values: 1x20}
      - series: vllm:num_requests_running{job="b", instance="stock", model_name="n"}
        values: 0x20
      - {series: 'up{job="b", instance="kept"}', values: 1x20}
      - series: admission_info{job="b", instance="kept", model_name="m"}
        values: 1x20
    alert_rule_test:
      - {alertname: AdmissionPluginLost, eval_time: 9m, exp_alerts: []}
      - alertname: AdmissionPluginLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: a, instance: same, severity: warning}
            exp_annotations: &lost
              summary: This vLLM server had vllm-admission on, and now runs without it.
              runbook: docs/runbook.md#admissionpluginlost
          - exp_labels: {job: b, instance: new, severity: warning}
            exp_annotations: *lost
      - {alertname: AdmissionPluginLost, eval_time: 16m, exp_alerts: []}

  - name: low headroom
    interval: 1m
    input_series:
      - series: admission_headroom_bytes{engine="0"}
        values: 1073741824x4 67108864x9 1073741824x5
      - series: admission_headroom_bytes{engine="1"}
        values: 134217728x4 0x2 134217728x12
    alert_rule_test:
      - {alertname: AdmissionLowHeadroom, eval_time: 9m, exp_alerts: []}
      - alertname: AdmissionLowHeadroom
        eval_time: 10m
        exp_alerts:
          - exp_labels: {engine: "0", severity: warning}
            exp_annotations:
              summary: Only 64MiB is free for sampling.
              runbook: docs/runbook.md#admissionlowheadroom
      - {alertname: AdmissionLowHeadroom, eval_time: 15m, exp_alerts: []}

  - name: a recovery
    interval: 1m
    input_series:
      - series: admission_oom_recoveries_total{engine="0"}
        values: 0x4 1x15
      - series: admission_oom_recoveries_total{engine="1"}
        values: 3x20
    alert_rule_test:
      - {alertname: AdmissionOutOfMemoryRecovered, eval_time: 4m, exp_alerts: []}
      - alertname: AdmissionOutOfMemoryRecovered
        eval_time: 5m
        exp_alerts:
          - exp_labels: {engine: "0", severity: warning}
            exp_annotations:
              summary: An allocation failed while scoring, and the engine recovered.
              runbook: docs/runbook.md#admissionoutofmemoryrecovered
      - {alertname: AdmissionOutOfMemoryRecovered, eval_time: 16m, exp_alerts: []}

  - name: refusals, but not in observe mode or for a bad parameter
    interval: 1m
    input_series:
      - series: admission_refusals_total{engine="0", mode="enforce", reason="wait_limit"}
        values: 0x4 2x15
      - series: admission_refusals_total{engine="1", mode="observe", reason="device_memory"}
        values: 0+5x20
      - series: admission_refusals_total{engine="1", mode="enforce", reason="parameter"}
        values: 0+5x20
    alert_rule_test:
      - {alertname: AdmissionRefusals, eval_time: 4m, exp_alerts: []}
      - alertname: AdmissionRefusals
        eval_time: 5m
        exp_alerts:
          - exp_labels: {engine: "0", mode: enforce, reason: wait_limit, severity: warning}
            exp_annotations:
              summary: Requests were refused for wait_limit.
              runbook: docs/runbook.md#admissionrefusals
      - {alertname: AdmissionRefusals, eval_time: 16m, exp_alerts: []}

  - name: long waits
    interval: 1m
    input_series:
      - series: admission_defer_seconds_bucket{engine="0", le="30.0"}
        values: 0x20
      - series: admission_defer_seconds_bucket{engine="0", le="60.0"}
        values: 0+10x8 80x11
      - series: admission_defer_seconds_bucket{engine="0", le="+Inf"}
        values: 0+10x8 80x11
      - series: admission_defer_seconds_bucket{engine="1", le="30.0"}
        values: 0+19x20
      - series: admission_defer_seconds_bucket{engine="1", le="60.0"}
        values: 0+20x20
      - series: admission_defer_seconds_bucket{engine="1", le="+Inf"}
        values: 0+20x20
    alert_rule_test:
      - {alertname: AdmissionLongWaits, eval_time: 5m, exp_alerts: []}
      - alertname: AdmissionLongWaits
        eval_time: 6m
        exp_alerts: &long_waits
          - exp_labels: {engine: "0", severity: warning}
            exp_annotations:
              summary: Deferred requests are waiting over 30 seconds for memory.
              runbook: docs/runbook.md#admissionlongwaits
      - {alertname: AdmissionLongWaits, eval_time: 15m, exp_alerts: []}

  - name: a wait that does not end
    interval: 1m
    input_series:
      - series: admission_deferred_requests{engine="0"}
        values: 0x4 1x9 0x5
      - series: admission_defer_seconds_count{engine="0"}
        values: 7x14 8x5
      - series: admission_deferred_requests{engine="1"}
        values: 4x20
      - series: admission_defer_seconds_count{engine="1"}
        values: 0+50x20
    alert_rule_test:
      - {alertname: AdmissionLongWaits, eval_time: 9m, exp_alerts: []}
      - {alertname: AdmissionLongWaits, eval_time: 10m, exp_alerts: *long_waits}
      - {alertname: AdmissionLongWaits, eval_time: 15m, exp_alerts: []}

  - name: calls that keep waiting
    interval: 1m
    input_series:
      - series: admission_waiting_calls{engine="0"}
        values: 0x4 3x14 0x5
      - series: admission_waiting_calls{engine="1"}
        values: 2x7 0 2x7 0 2x7
    alert_rule_test:
      - {alertname: AdmissionCallsWaiting, eval_time: 14m, exp_alerts: []}
      - alertname: AdmissionCallsWaiting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {engine: "0", severity: warning}
            exp_annotations:
              summary: Calls keep waiting for host memory in the API server.
              runbook: docs/runbook.md#admissioncallswaiting
      - {alertname: AdmissionCallsWaiting, eval_time: 20m, exp_alerts: []}

  - name: a target that cannot be met
    interval: 1m
    input_series:
      - series: admission_token_gap_out_of_reach{engine="0"}
        values: 0x9 1x9 0x9
      - series: admission_token_gap_out_of_reach{engine="1"}
        values: 0x9 1 1 0x17
    alert_rule_test:
      - {alertname: AdmissionTokenGapOutOfReach, eval_time: 13m, exp_alerts: []}
      - alertname: AdmissionTokenGapOutOfReach
        eval_time: 15m
        exp_alerts:
          - exp_labels: {engine: "0", severity: warning}
            exp_annotations:
              summary: latency.max_token_gap is missed even with the least prefill.
              runbook: docs/runbook.md#admissiontokengapoutofreach
      - {alertname: AdmissionTokenGapOutOfReach, eval_time: 23m, exp_alerts: []}

  - name: repeated underestimates
    interval: 1m
    input_series:
      - series: admission_underestimates_total{engine="0"}
        values: 0x15 1+1x5 6x20
      - series: admission_underestimates_total{engine="1"}
        values: 0x15 2x25
    alert_rule_test:
      - {alertname: AdmissionUnderestimates, eval_time: 19m, exp_alerts: []}
      - alertname: AdmissionUnderestimates
        eval_time: 21m
        exp_alerts:
          - exp_labels: {engine: "0", severity: info}
            exp_annotations:
              summary: Steps keep using more memory than was estimated.
              runbook: docs/runbook.md#admissionunderestimates
      - {alertname: AdmissionUnderestimates, eval_time: 35m, exp_alerts: []}

  - name: a policy file that stays broken
    interval: 1m
    input_series:
      - series: admission_policy_last_reload_successful{engine="0"}
        values: 1x4 0x59 1x5
      - series: admission_policy_last_reload_successful{engine="1"}
        values: 1x4 0 1x65
    alert_rule_test:
      - {alertname: AdmissionPolicyReloadFailed, eval_time: 6m, exp_alerts: []}
      - alertname: AdmissionPolicyReloadFailed
        eval_time: 7m
        exp_alerts: &reload_failed
          - exp_labels: {engine: "0", severity: warning}
            exp_annotations:
              summary: The policy file does not load, so the next restart will fail.
              runbook: docs/runbook.md#admissionpolicyreloadfailed
      - {alertname: AdmissionPolicyReloadFailed, eval_time: 60m, exp_alerts: *reload_failed}
      - {alertname: AdmissionPolicyReloadFailed, eval_time: 65m, exp_alerts: []}
