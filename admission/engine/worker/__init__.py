"""What the plugin adds to a worker. The worker-extension slot stays free."""

from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from admission.cost.step import Shapes
from admission.engine import seams
from admission.engine.messages import plan_in
from admission.engine.seams import wrap
from admission.engine.worker import head, prompt_scorer, sampler
from admission.engine.worker.ranks import TensorParallelRanks
from admission.engine.worker.stage import SamplingStage
from admission.policy import Policy

_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
SEAMS = (
    f"{_RUNNER}.prompt_logprobs_worker",
    f"{_RUNNER}.sample",
    *head.SEAMS,
    *prompt_scorer.SEAMS,
    *sampler.SEAMS,
)


def extend(worker: Any, policy: Policy) -> None:
    seams.require(SEAMS)
    if not isinstance(worker.model_runner, GPUModelRunner):
        raise RuntimeError(
            "vllm-admission needs vLLM's GPUModelRunner or a subclass, and this "
            f"platform uses {type(worker.model_runner).__qualname__}"
        )
    # Earlier pipeline stages do not sample, and keep these answers.
    worker.admission_profile = worker.admission_headroom = lambda: None

    # vLLM builds the head, the sampler and the scorer while it loads the model.
    @wrap(worker, "load_model")
    def load_model(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        load(*args, **kwargs)
        if worker.model_runner.prompt_logprobs_worker is not None:
            _take_over_sampling_stage(worker, policy)


def _take_over_sampling_stage(worker: Any, policy: Policy) -> None:
    runner, enforce = worker.model_runner, policy.mode == "enforce"
    ranks = TensorParallelRanks()
    current_scorer = head.scorer_source(runner, ranks, policy)
    head_shape = current_scorer().shape
    shapes = Shapes(
        head_shape,
        sampler.shape_of(runner, head_shape),
        steps_in_flight=runner.vllm_config.max_concurrent_batches,
    )
    stage = SamplingStage(runner, shapes, ranks, with_reserve=enforce)
    worker.admission_profile = stage.profile
    worker.admission_headroom = stage.idle_headroom_bytes

    if enforce:
        current_scorer().warm_up()
        runner.prompt_logprobs_worker = prompt_scorer.PromptScorer(
            runner, stage, current_scorer
        )
        sampler.guard(runner, stage)

    @wrap(worker, "execute_model")
    def take_plan(execute: Callable[..., Any], scheduler_output: Any) -> Any:
        stage.sent_plan = plan_in(scheduler_output)
        return execute(scheduler_output)

    @wrap(runner, "sample")
    def begin(sample: Callable[..., Any], *args: Any) -> Any:
        stage.begin()
        return sample(*args)

    # The last call of the stage, whether the scorer is ours or vLLM's.
    @wrap(runner.prompt_logprobs_worker, "compute_prompt_token_id_logprobs")
    def finish(compute: Callable[..., Any], *args: Any) -> Any:
        return compute(*args) | stage.finish()
