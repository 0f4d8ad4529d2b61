"""What the plugin keeps for one engine's front end."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from vllm.outputs import RequestError
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import RequestState

from admission.engine.frontend.exporter import Exporter
from admission.engine.frontend.gate.pricing import Meter
from admission.engine.frontend.gate.tickets import Gate
from admission.engine.frontend.results.token_text import TokenText
from admission.engine.messages import ERROR_PREFIX
from admission.engine.patches import wrap
from admission.policy.source import PolicySource


class FrontEnd:
    def __init__(self, engine: Any, policy_source: PolicySource) -> None:
        self.vllm_config = config = engine.vllm_config
        self.vocab_size = engine.model_config.get_vocab_size()
        self.max_model_len = engine.model_config.max_model_len
        self.renderer = engine.renderer
        self.generation_config = engine.input_processor.generation_config_fields
        self.offline = isinstance(engine, LLMEngine)
        self.remote_core = not isinstance(engine.engine_core, InprocClient)
        self.enforcing = policy_source.policy.mode == "enforce"
        self.exporter = exporter = Exporter(engine.engine_core, config)
        self.gate = Gate(
            config, policy_source, exporter.tally, exporter.export, self.renderer
        )
        tokenizer = engine.output_processor.tokenizer
        self.token_text = None if tokenizer is None else TokenText(tokenizer)
        self.meters: WeakKeyDictionary[RequestState, Meter] = WeakKeyDictionary()
        # While an `LLM` runs a batch, the requests that the plugin has failed.
        self.failures: dict[str, RequestError] | None = None
        # From then on, even what looks like a hash of an image may be one of its name.
        self.has_seen_media_names = False
        wrap(self.renderer, "_process_mm_uuids")(self._note_media_names)

    @property
    def takes_turns(self) -> bool:
        return self.gate.follow_policy().queue.order == "fair"

    def _note_media_names(
        self, process: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        names = process(*args, **kwargs)
        self.has_seen_media_names |= any(map(any, filter(None, names.values())))
        return names


# Keyed by the engine's input and output processors, whose methods are wrapped
# for the whole process: engines with the plugin off are simply not here.
front_ends: WeakKeyDictionary[Any, FrontEnd] = WeakKeyDictionary()


def front_of(engine: Any) -> FrontEnd:
    if (front := front_ends.get(engine.input_processor)) is None:
        raise ValueError(
            f"{ERROR_PREFIX}the plugin is off in this engine; "
            'start a generating model with scheduler_cls="admission.Scheduler"'
        )
    return front


def read_metrics(llm: Any) -> dict[str, float]:
    """The current metrics of an offline `vllm.LLM`, by series name.

    Names are as on /metrics, less the `model_name` and `engine` labels:
    `admission_scored_rows_total{source="cache"}`.
    """
    exporter = front_of(llm.llm_engine).exporter
    exporter.pull_offline()
    return exporter.metrics.read()
