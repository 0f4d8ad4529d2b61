"""vLLM's worker and model runner, with held memory and our sampling stage."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker as VllmWorker
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from admission.cost.step import Shapes
from admission.engine import messages, patches, versions
from admission.engine.settings import settings_of
from admission.engine.worker import sampler
from admission.engine.worker.head import ScorerSource
from admission.engine.worker.memory import WorkerMemory
from admission.engine.worker.prompt_scorer import PromptScorer
from admission.engine.worker.ranks import TensorParallelRanks
from admission.engine.worker.stage import SamplingStage
from admission.engine.worker.stopwatch import Stopwatch
from admission.policy import Policy


class Worker(VllmWorker):
    """Every worker holds its memory. Only one that samples has a sampling stage.

    Our names have a prefix, since a worker extension may not have the same.
    """

    admission_memory: WorkerMemory
    _admission_is_warm = False

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """vLLM builds the head, the sampler and its own scorer as it loads."""
        patches.check()
        settings = settings_of(self.vllm_config)
        assert settings is not None
        policy, runner = settings.policy_source.policy, self.model_runner
        # Not in `_make_model_runner`, which vLLM's CPU worker and others pass by.
        if not isinstance(runner, Runner):
            self.admission_memory = WorkerMemory(self, policy.mode == "enforce")
            Runner.extend(runner, self.admission_memory, policy)
        super().load_model(*args, **kwargs)
        self.admission_memory.set_reserve_aside()
        if runner.prompt_logprobs_worker is not None:
            runner.take_over_sampling_stage(policy)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if not self._admission_is_warm:
            with self.admission_memory.learning():
                return super().execute_model(scheduler_output)
        if stage := self.model_runner.stage:
            stage.sent_plan = messages.plan_in(scheduler_output)
        return super().execute_model(scheduler_output)

    def sleep(self, *args: Any, **kwargs: Any) -> None:
        self.admission_memory.fall_asleep()
        super().sleep(*args, **kwargs)

    def discard(self, tags: Sequence[str]) -> None:
        self.admission_memory.fall_asleep(tags)
        super().discard(tags)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        super().wake_up(tags)
        self.admission_memory.wake_up(tags)

    # vLLM empties torch's cache to make room for the next two.

    def reload_weights(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().reload_weights(*args, **kwargs)
        finally:
            self.admission_memory.restore()

    def finish_weight_update(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().finish_weight_update(*args, **kwargs)
        finally:
            self.admission_memory.restore()

    def shutdown(self) -> None:
        """In the caller's process the worker outlives this, and must keep nothing."""
        if isinstance(runner := getattr(self, "model_runner", None), Runner):
            if runner.scorers:
                runner.scorers.close()
            self.admission_memory.release()
        super().shutdown()

    # The engine core calls these two on every worker.

    def admission_profile(self) -> messages.WorkerProfile | None:
        """Ends warm-up, once the KV cache is sized."""
        self._admission_is_warm, memory = True, self.admission_memory
        memory.take()
        if (stage := self.model_runner.stage) is None:
            return None
        stage.is_warming_up = False
        stage.shapes = replace(
            stage.shapes,
            sampler=sampler.shape_of(self.model_runner, stage.shapes.head),
            max_score_bytes=memory.max_score_bytes(),
        )
        headroom_bytes = max(stage.ranks.least(memory.headroom_bytes()), 0)
        return messages.WorkerProfile(
            headroom_bytes, memory.reserve_bytes, stage.shapes, memory.allowed_bytes()
        )

    def admission_headroom(self) -> int | None:
        """For an idle engine, since it is too slow for a step."""
        self.admission_memory.survey()
        headroom_bytes = self.admission_memory.headroom_bytes()
        if (stage := self.model_runner.stage) is None:
            return None
        stage.expire_reading()
        return headroom_bytes


class Runner(GPUModelRunner):
    prompt_logprobs_worker: Any
    stage: SamplingStage | None = None
    scorers: ScorerSource | None = None
    _memory: WorkerMemory
    _enforces: bool
    _copies_pages: bool

    @staticmethod
    def extend(runner: Any, memory: WorkerMemory, policy: Policy) -> None:
        """Put this class on top of the one that the worker has built."""
        if not issubclass(base := type(runner), GPUModelRunner):
            raise RuntimeError(
                "vllm-admission needs vLLM's GPUModelRunner or a subclass, and this "
                f"platform uses {base.__qualname__}"
            )
        runner.__class__ = type(f"Admission{base.__name__}", (Runner, base), {})
        runner._memory, runner._enforces = memory, policy.mode == "enforce"
        runner._copies_pages = (
            runner._enforces
            and versions.COPIES_PARTIAL_BLOCKS
            and base.update_requests is GPUModelRunner.update_requests
        )

    def take_over_sampling_stage(self, policy: Policy) -> None:
        ranks = TensorParallelRanks()
        scorers = self.scorers = ScorerSource(self, ranks, policy)
        shapes = Shapes(
            scorers.shape,
            sampler.shape_of(self, scorers.shape),
            steps_in_flight=self.vllm_config.max_concurrent_batches,
            hidden_bytes=scorers.hidden_bytes,
        )
        stage = self.stage = SamplingStage(
            shapes, self._memory, ranks, Stopwatch(self.device), scorers.may_tile
        )
        if self._enforces:
            self.prompt_logprobs_worker = PromptScorer(stage, scorers)
            sampler.guard(self, stage)
        else:  # the last call of the stage
            patches.wrap(
                self.prompt_logprobs_worker, "compute_prompt_token_id_logprobs"
            )(lambda score, *args: score(*args) | messages.pack(stage.finish()))

    def profile_run(self, *args: Any, **kwargs: Any) -> None:
        self._memory.profile(partial(super().profile_run, *args, **kwargs))

    def sample(
        self, hidden_states: torch.Tensor, input_batch: Any, grammar_output: Any
    ) -> Any:
        sample = partial(super().sample, hidden_states, input_batch, grammar_output)
        assert self.stage is not None
        if self._enforces:
            return sampler.sample_or_drop_step(self, self.stage, sample, input_batch)
        self.stage.begin()
        return sample()

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        """Copy KV blocks in whole pages. As in vLLM, that comes after zeroing them."""
        step, copies = scheduler_output, scheduler_output.kv_cache_block_copies
        if not (copies and self._copies_pages):
            return super().update_requests(step)
        step.kv_cache_block_copies = None
        super().update_requests(step)
        step.kv_cache_block_copies = copies
        caches = map(_in_memory_order, self.kv_caches)
        copy_kv_cache_blocks_inplace(caches, self.kv_cache_config.num_blocks, copies)


def _in_memory_order(cache: torch.Tensor) -> torch.Tensor:
    """Given a layer's own view, vLLM lists each head of each token as a copy."""
    inner = sorted(range(1, cache.ndim), key=cache.stride, reverse=True)
    return cache.permute(0, *inner)
