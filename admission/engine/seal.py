"""Whether anything but vLLM's own code could touch an engine's model."""

import sys
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from admission.engine.settings import Settings
from admission.engine.worker import base_name

_OWN_PACKAGES = ("vllm", "admission")
# Any other program may have patched the model's classes, which an engine inherits by
# fork, or by importing that program again.
_KNOWN_PROGRAMS = ("vllm", "lm_eval", "lm-eval", "admission")

# Calls to the workers that vLLM makes by itself, and that only read the model.
HARMLESS_CALLS = (
    "compute_weight_checksums",
    "flush_aux_output",
    "get_model_inspection",  # from `repr(llm)`
    "has_incomplete_weight_update",
)


def is_known_program() -> bool:
    """Whether this process runs one, as a command or with `python -m`."""
    main = sys.modules["__main__"]
    if (spec := getattr(main, "__spec__", None)) and "." in spec.name:
        return spec.name.partition(".")[0] in _KNOWN_PROGRAMS
    return Path(getattr(main, "__file__", "")).name in _KNOWN_PROGRAMS


def why_open(config: VllmConfig, settings: Settings) -> str | None:
    """None if the engine starts sealed. A client's `collective_rpc` opens it later."""
    parallel, connector = config.parallel_config, config.kv_transfer_config
    plugins = [
        plugin.name
        for plugin in entry_points(group="vllm.general_plugins")
        if _is_foreign(plugin)
        and (envs.VLLM_PLUGINS is None or plugin.name in envs.VLLM_PLUGINS)
    ]
    causes = {
        "the engine runs in the caller's process": settings.core_is_in_process,
        "a script of your own has started the engine": not settings.is_known_program,
        "the worker class is not vLLM's": _is_foreign(base_name(parallel.worker_cls)),
        "there is a worker extension": parallel.worker_extension_cls,
        "the executor is not vLLM's": _is_foreign(
            parallel.distributed_executor_backend
        ),
        "there is a custom logits processor": config.model_config.logits_processors
        or entry_points(group="vllm.logits_processors"),
        "the KV connector is not vLLM's": connector
        and connector.kv_connector_module_path,
        f"the plugin {', '.join(plugins)} is installed": plugins,
        "weight transfer is on": config.weight_transfer_config,
        "the weights are in shared memory": config.load_config.load_format
        == "ipc_cache",
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _is_foreign(code: Any) -> bool:
    """For a class, an entry point or a dotted name. A bare name is one of vLLM's."""
    if isinstance(code, EntryPoint):
        code = f"{code.module}."
    elif isinstance(code, type):
        code = f"{code.__module__}."
    package, dot, _ = (code or "").partition(".")
    return bool(dot) and package not in _OWN_PACKAGES
