"""Carries each scheduler's tally to the front end that serves /metrics.

A front end subscribes with a utility call. The core then sends updates as
utility outputs under a reserved call id, as vLLM does for its own notices.
Unlike `SchedulerStats`, these travel while the engine is idle or has its stats
off, and vLLM's loggers never see them. Each core sends to one API server;
Prometheus's multiprocess mode joins the servers.
"""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreOutputs, UtilityOutput, core_client
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.serial_utils import UtilityResult

from admission.engine.exporter import live_metrics, metrics_of
from admission.engine.patches import wrap
from admission.engine.settings import settings_of
from admission.metrics.tally import Tally, Update

# vLLM counts its own reserved ids down from -1, and real calls are positive.
UPDATES_CALL_ID = -0xAD

SUBSCRIBE = "admission_subscribe"


def export(vllm_config: Any, tally: Tally) -> None:
    """Drain a front end's own tally, under the first engine that it serves."""
    engine = vllm_config.parallel_config.data_parallel_index
    metrics_of(vllm_config).record(engine, tally.drain())


def read_metrics(llm: Any) -> dict[str, float]:
    """The current metrics of an offline `vllm.LLM`, by series name.

    Names are as on /metrics, less the `model_name` and `engine` labels:
    `admission_scored_rows_total{source="cache"}`.
    """
    vllm_config = llm.llm_engine.vllm_config
    if settings_of(vllm_config) is None:
        raise ValueError(
            "vllm-admission is off in this engine; "
            'build a generating model with scheduler_cls="admission.Scheduler"'
        )
    _subscribe_offline(llm.llm_engine.engine_core)
    return metrics_of(vllm_config).read()


def accept_subscriber(core: Any, client_index: int, instance_id: str) -> None:
    """Send updates to this client from now on, the first before the call returns."""
    output_queue, engine = core.output_queue, core.engine_index

    def send(updates: list[Update]) -> None:
        result = UtilityResult([instance_id, engine, updates])
        notice = UtilityOutput(UPDATES_CALL_ID, result=result)
        output_queue.put_nowait(
            (client_index, EngineCoreOutputs(utility_output=notice))
        )

    core.scheduler.reporter.send = send
    core.scheduler.reporter.report()


def install() -> None:
    wrap(core_client, "_process_utility_output")(receive_updates)
    wrap(AsyncLLM, "_run_output_handler")(subscribe_once_running)
    wrap(AsyncLLM, "scale_elastic_ep")(subscribe_to_new_engines)
    wrap(core_client.InprocClient, "__init__")(subscribe_once_built)
    wrap(core_client.SyncMPClient, "__init__")(subscribe_once_built)


def receive_updates(process: Callable[..., None], output: Any, futures: Any) -> None:
    if output.call_id != UPDATES_CALL_ID:
        return process(output, futures)
    instance_id, engine, updates = output.result.result
    if metrics := live_metrics.get(instance_id):
        metrics.record(engine, updates)


def subscribe_once_built(
    build: Callable[..., None], client: Any, *args: Any, **kwargs: Any
) -> None:
    build(client, *args, **kwargs)
    _subscribe_offline(client)


def subscribe_once_running(run: Callable[..., None], llm: Any) -> None:
    """This is the first place at which an `AsyncLLM` is sure to have an event loop."""
    if llm.output_handler is None:
        subscribing = _subscribe_online(llm.engine_core)
        llm.admission_subscription = asyncio.create_task(subscribing)
    run(llm)


async def subscribe_to_new_engines(
    scale: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any
) -> None:
    await scale(llm, *args, **kwargs)
    await _subscribe_online(llm.engine_core)


def _subscribe_offline(client: Any) -> None:
    """Have the core report to this process, starting with a report now."""
    is_in_process = isinstance(client, core_client.InprocClient)
    config = (client.engine_core if is_in_process else client).vllm_config
    if settings_of(config) is None:
        return
    record = metrics_of(config).record
    if is_in_process:
        reporter = client.engine_core.scheduler.reporter
        engine = config.parallel_config.data_parallel_index
        reporter.send = functools.partial(record, engine)
        reporter.report()
    else:
        client.call_utility(SUBSCRIBE, 0, config.instance_id)


async def _subscribe_online(client: Any) -> None:
    if settings_of(client.vllm_config) is not None:
        metrics_of(client.vllm_config)
        await client.call_utility_all_async(
            SUBSCRIBE, client.client_index, client.vllm_config.instance_id
        )
