"""Keeps the score cache true: empties it whenever the weights may have changed."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.prefix_lm_scheduler import PrefixLMScheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from admission.engine.scheduler.enforcing import EnforcingScheduler
from admission.engine.scheduler.epochs import Epoch
from admission.reuse.cache import ScoreCache


class WatchingScheduler(EnforcingScheduler):
    """A change is announced by a call to the engine, or shows in a fingerprint.

    Every step with a scoring request takes one, so a write that nobody announced
    is seen before an answer leaves.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cache = ScoreCache(self._cache_bytes())
        self._epoch = Epoch(salt="")
        # Requests that reload their adapter whenever they run.
        self._reloading: set[str] = set()

    def tick(self) -> None:
        super().tick()
        size_bytes = self._cache_bytes()
        if bool(size_bytes) != bool(self._cache.capacity_bytes):
            self.weights_changed()  # with the cache off, nothing is watching
        self._cache.resize(size_bytes)
        self.tally.set("cache_bytes", self._cache.used_bytes)

    def weights_changed(self) -> None:
        super().weights_changed()
        self._cache.clear()
        self._epoch = Epoch()

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        self.weights_changed()
        if is_empty := super().reset_prefix_cache(*args, **kwargs):
            self._epoch.salt = ""
        return is_empty

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        loads = model_runner_output.kv_connector_output
        if loads and loads.invalid_block_ids:  # the step may have read them
            self.weights_changed()
        return super().update_from_output(scheduler_output, model_runner_output)

    def _wake(self) -> None:
        super()._wake()
        if self._settings.core_is_in_process:
            self.weights_changed()

    def _track(self, request: Request) -> None:
        super()._track(request)
        if request.lora_request and request.lora_request.load_inplace:
            self._reloading.add(request.request_id)
            self.weights_changed()

    def _untrack(self, req_id: str) -> None:
        super()._untrack(req_id)
        if req_id in self._reloading:
            self._reloading.remove(req_id)
            self.weights_changed()

    def _may_reuse(self) -> bool:
        return bool(self._cache.capacity_bytes) and not self._reloading

    def _cache_bytes(self) -> int:
        # In these, a row's scores depend on more than the tokens up to it.
        is_causal = not (self.is_encoder_decoder or isinstance(self, PrefixLMScheduler))
        is_exact = not self.prefix_replay_tokens
        is_possible = self.cache_config.enable_prefix_caching and is_causal and is_exact
        return self.controller.policy.cache.size if is_possible else 0
