# Scrapes a vLLM server and loads the alert rules:
#   prometheus --config.file=configs/prometheus.yaml
# The admission_* metrics are on vLLM's own /metrics, so an existing job for
# vLLM needs only the rule file.

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - ../dashboards/alerts.yaml

scrape_configs:
  - job_name: vllm
    static_configs:
      - targets: ["localhost:8000"]
