"""The front end's end of the metrics: one `Metrics` for each engine config."""

import weakref
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry

from admission.metrics.series import Metrics

# By `VllmConfig.instance_id`, so that two engines in one process count apart.
live_metrics: dict[str, Metrics] = {}

_published: list[CollectorRegistry] = []


def metrics_of(vllm_config: Any) -> Metrics:
    instance_id = vllm_config.instance_id
    if instance_id not in live_metrics:
        registry = CollectorRegistry(auto_describe=True)
        model_name = vllm_config.model_config.served_model_name
        live_metrics[instance_id] = Metrics(registry, model_name)
        weakref.finalize(vllm_config, live_metrics.pop, instance_id)
        _publish(registry)
    return live_metrics[instance_id]


def _publish(registry: CollectorRegistry) -> None:
    # As with vLLM's own metrics, /metrics shows the process's newest engine.
    if _published:
        REGISTRY.unregister(_published.pop())
    REGISTRY.register(registry)
    _published.append(registry)
