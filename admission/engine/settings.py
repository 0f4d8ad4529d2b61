"""The plugin's part of an engine's config."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # every vLLM process loads this file, so it imports nothing heavy
    from admission.engine.messages import WorkerProfile
    from admission.policy.source import PolicySource

POLICY_VARIABLE = "ADMISSION_POLICY"


@dataclass
class Settings:
    policy_source: "PolicySource"
    # The scheduler that vLLM or the user chose; None is vLLM's default.
    base_scheduler_cls: str | type | None = None
    # Of the process that built the config.
    is_known_program: bool = False
    hooks: object = None  # see `plugin.Hooks`
    # Both are set in the engine core, before it builds the scheduler.
    profile: "WorkerProfile | None" = None
    core_is_in_process: bool = True


def policy_path() -> Path | None:
    text = os.environ.get(POLICY_VARIABLE)
    return Path(text).expanduser() if text else None


def attach_settings(vllm_config: Any, settings: Settings) -> None:
    # An undeclared attribute is pickled along but stays out of the compile hash.
    # `scheduler_config` is shared by the copies that vLLM makes of its config.
    vllm_config.scheduler_config.admission_settings = settings


def settings_of(vllm_config: Any) -> Settings | None:
    """None if this engine has the plugin off."""
    return getattr(vllm_config.scheduler_config, "admission_settings", None)
