"""What the plugin keeps for one engine's front end."""

import asyncio
import copy
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from vllm.outputs import RequestError
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.engine.llm_engine import LLMEngine

from admission import headroom
from admission.controller.host_gate import HostGate
from admission.engine import stats
from admission.engine.frontend.token_text import TokenText
from admission.engine.patches import wrap
from admission.engine.settings import settings_of
from admission.metrics.tally import Tally
from admission.policy import Policy
from admission.policy.source import PolicySource


class FrontEnd:
    def __init__(self, engine: Any, policy_source: PolicySource) -> None:
        self.vllm_config = engine.vllm_config
        self.vocab_size = engine.model_config.get_vocab_size()
        self.max_model_len = engine.model_config.max_model_len
        self.renderer = engine.renderer
        # From then on, even what looks like a hash of an image may be one of its name.
        self.has_seen_media_names = False
        wrap(self.renderer, "_process_mm_uuids")(self._note_media_names)
        self.offline = isinstance(engine, LLMEngine)
        self.remote_core = not isinstance(engine.engine_core, InprocClient)
        # A copy, since a poll would take the reload from an in-process scheduler.
        self.policy_source = copy.copy(policy_source)
        self.mode = policy_source.policy.mode
        self.enforcing = self.mode == "enforce"
        self.tally = Tally()
        # Offline requests that the plugin has failed, until their output is out.
        self.failures: dict[str, RequestError] = {}
        tokenizer = engine.output_processor.tokenizer
        self.token_text = None if tokenizer is None else TokenText(tokenizer)
        # Runs while any call waits at the gate.
        self.reviewer: asyncio.Task[None] | None = None
        self.gate = HostGate(
            policy_source.policy,
            headroom.free_host_bytes,
            self.tally,
            servers=self.vllm_config.parallel_config._api_process_count,
        )

    @property
    def takes_turns(self) -> bool:
        return self.follow_policy().queue.order == "fair"

    def follow_policy(self) -> Policy:
        self.policy_source.poll(time.monotonic())
        self.gate.policy = self.policy_source.policy
        return self.gate.policy

    def forget_media(self, mm_hashes: list[str]) -> None:
        """Rendering marks items as sent, and later requests would leave them out."""
        self.renderer.queue_mm_cache_invalidations(mm_hashes)

    def _note_media_names(
        self, process: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        names = process(*args, **kwargs)
        self.has_seen_media_names |= any(map(any, filter(None, names.values())))
        return names

    def export(self) -> None:
        stats.export(self.vllm_config, self.tally)


# Keyed by the engine's input and output processors, whose methods are wrapped
# for the whole process: engines with the plugin off are simply not here.
front_ends: WeakKeyDictionary[Any, FrontEnd] = WeakKeyDictionary()


def attach(engine: Any) -> FrontEnd | None:
    """Give a new `AsyncLLM` or `LLMEngine` its state, if it has the plugin on."""
    settings = settings_of(engine.vllm_config)
    if settings is None:
        return None
    front = FrontEnd(engine, settings.policy_source)
    front_ends[engine.input_processor] = front_ends[engine.output_processor] = front
    return front
