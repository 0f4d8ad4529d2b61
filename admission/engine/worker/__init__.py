"""What the plugin adds to a worker. The worker-extension slot stays free."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from admission.cost.step import Shapes
from admission.engine.messages import WorkerProfile, plan_in
from admission.engine.patches import wrap
from admission.engine.worker import head, prompt_scorer, sampler
from admission.engine.worker.memory import WorkerMemory, results_to_host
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
    # The engine core calls these two on every worker.
    worker.admission_profile = hooks.profile
    worker.admission_headroom = hooks.idle_headroom_bytes


class WorkerHooks:
    """Every worker holds its memory. Only one that samples has a sampling stage."""

    def __init__(self, worker: Any, policy: Policy) -> None:
        self._worker = worker
        self._policy = policy
        self._enforce = policy.mode == "enforce"
        self.memory = WorkerMemory(worker, self._enforce)
        self.stage: SamplingStage | None = None

    def load_model(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """vLLM builds the head, the sampler and its own scorer as it loads."""
        load(*args, **kwargs)
        self.memory.set_reserve_aside()
        if self._worker.model_runner.prompt_logprobs_worker is not None:
            self._take_over_sampling_stage()

    def profile(self) -> WorkerProfile | None:
        """Ends warm-up, once the KV cache is sized."""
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
        current_scorer = head.ScorerSource(runner, ranks, self._policy)
        head_shape = current_scorer().shape
        shapes = Shapes(
            head_shape,
            sampler.shape_of(runner, head_shape),
            steps_in_flight=runner.vllm_config.max_concurrent_batches,
        )
        stage = SamplingStage(shapes, self.memory, ranks, Stopwatch(runner.device))
        self.stage = stage
        if self._enforce:
            runner.prompt_logprobs_worker = prompt_scorer.PromptScorer(
                stage, current_scorer
            )
            sampler.guard(runner, stage)

        wrap(self._worker, "execute_model")(partial(_take_plan, stage))
        wrap(runner, "sample")(partial(_begin_stage, stage))
        # The last call of the stage, whether the scorer is ours or vLLM's.
        wrap(runner.prompt_logprobs_worker, "compute_prompt_token_id_logprobs")(
            partial(_finish_stage, stage, self._enforce)
        )


def _take_plan(
    stage: SamplingStage, execute: Callable[..., Any], scheduler_output: Any
) -> Any:
    stage.sent_plan = plan_in(scheduler_output)
    return execute(scheduler_output)


def _begin_stage(stage: SamplingStage, sample: Callable[..., Any], *args: Any) -> Any:
    stage.begin()
    return sample(*args)


def _finish_stage(
    stage: SamplingStage, enforce: bool, score: Callable[..., Any], *args: Any
) -> Any:
    results = score(*args)
    if results and enforce:
        results = results_to_host(results)
    return results | stage.finish()
