"""What the plugin adds to a worker. The worker-extension slot stays free."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from admission.cost.step import Shapes
from admission.engine.messages import WorkerProfile, plan_in
from admission.engine.patches import wrap
from admission.engine.versions import COPIES_PARTIAL_BLOCKS
from admission.engine.worker import block_copies, head, prompt_scorer, sampler
from admission.engine.worker.memory import WorkerMemory
from admission.engine.worker.ranks import TensorParallelRanks
from admission.engine.worker.stage import SamplingStage
from admission.engine.worker.stopwatch import Stopwatch
from admission.policy import Policy


def extend(worker: Any, policy: Policy) -> None:
    if not isinstance(worker.model_runner, GPUModelRunner):
        raise RuntimeError(
            "vllm-admission needs vLLM's GPUModelRunner or a subclass, and this "
            f"platform uses {type(worker.model_runner).__qualname__}"
        )
    hooks = WorkerHooks(worker, policy)
    hooks.memory.install()
    wrap(worker, "load_model")(hooks.load_model)
    wrap(worker, "execute_model")(hooks.execute_model)
    wrap(worker, "shutdown")(hooks.shutdown)
    # The engine core calls these two on every worker.
    worker.admission_profile = hooks.profile
    worker.admission_headroom = hooks.idle_headroom_bytes


class WorkerHooks:
    """Every worker holds its memory. Only one that samples has a sampling stage."""

    def __init__(self, worker: Any, policy: Policy) -> None:
        self._worker = worker
        self._policy = policy
        self._enforce = policy.mode == "enforce"
        self._is_warming_up = True
        self._scorers: head.ScorerSource | None = None
        self.memory = WorkerMemory(worker, self._enforce)
        self.stage: SamplingStage | None = None

    def load_model(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """vLLM builds the head, the sampler and its own scorer as it loads."""
        load(*args, **kwargs)
        self.memory.set_reserve_aside()
        if self._worker.model_runner.prompt_logprobs_worker is not None:
            self._take_over_sampling_stage()

    def execute_model(self, execute: Callable[..., Any], scheduler_output: Any) -> Any:
        if self._is_warming_up:
            with self.memory.learning():
                return execute(scheduler_output)
        if self.stage:
            self.stage.sent_plan = plan_in(scheduler_output)
        return execute(scheduler_output)

    def shutdown(self, shutdown: Callable[[], None]) -> None:
        """In the caller's process the worker outlives this, and must keep nothing."""
        if self._scorers:
            self._scorers.close()
        self.memory.release()
        shutdown()

    def profile(self) -> WorkerProfile | None:
        """Ends warm-up, once the KV cache is sized."""
        self._is_warming_up = False
        self.memory.take()
        if (stage := self.stage) is None:
            return None
        stage.is_warming_up = False
        stage.shapes = replace(
            stage.shapes,
            sampler=sampler.shape_of(self._worker.model_runner, stage.shapes.head),
            max_score_bytes=self.memory.max_score_bytes(),
        )
        headroom_bytes = max(stage.ranks.least(self.memory.headroom_bytes()), 0)
        return WorkerProfile(
            headroom_bytes,
            self.memory.reserve_bytes,
            stage.shapes,
            self.memory.allowed_bytes(),
        )

    def idle_headroom_bytes(self) -> int | None:
        self.memory.survey()
        headroom_bytes = self.memory.headroom_bytes()
        if self.stage is None:
            return None
        self.stage.expire_reading()
        return headroom_bytes

    def _take_over_sampling_stage(self) -> None:
        runner, ranks = self._worker.model_runner, TensorParallelRanks()
        scorers = self._scorers = head.ScorerSource(runner, ranks, self._policy)
        shapes = Shapes(
            scorers.shape,
            sampler.shape_of(runner, scorers.shape),
            steps_in_flight=runner.vllm_config.max_concurrent_batches,
        )
        stage = self.stage = SamplingStage(
            shapes, self.memory, ranks, Stopwatch(runner.device), scorers.may_tile
        )
        if self._enforce:
            runner.prompt_logprobs_worker = prompt_scorer.PromptScorer(stage, scorers)
            sampler.guard(runner, stage)
            if COPIES_PARTIAL_BLOCKS:
                block_copies.install(runner)
            return
        wrap(runner, "sample")(partial(_begin_stage, stage))
        # The last call of the stage.
        wrap(runner.prompt_logprobs_worker, "compute_prompt_token_id_logprobs")(
            partial(_finish_stage, stage)
        )


def _begin_stage(stage: SamplingStage, sample: Callable[..., Any], *args: Any) -> Any:
    stage.begin()
    return sample(*args)


def _finish_stage(stage: SamplingStage, score: Callable[..., Any], *args: Any) -> Any:
    return score(*args) | stage.finish()
