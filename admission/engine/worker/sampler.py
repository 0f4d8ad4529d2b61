"""Runs vLLM's sampler on row chunks, and survives its failed allocations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from admission.cost.sampler import SamplerShape
from admission.cost.tiling import HeadShape
from admission.engine import versions
from admission.engine.patches import wrap
from admission.engine.worker.ranks import run_or_exit
from admission.engine.worker.stage import SamplingStage

# Torch keeps tensors up to this size apart, where they pin no large block.
_SMALL_TENSOR_BYTES = 1 << 20


def shape_of(runner: Any, head: HeadShape) -> SamplerShape:
    sampler = runner.sampler
    speculates = runner.rejection_sampler is not None
    return SamplerShape(
        head.vocab_size,
        head.itemsize,
        head.tp_size,
        head.device,
        "in_place" if versions.filters_in_place(head.vocab_size) else "sort",
        always_processed=_has_own_state(sampler),
        processed_logprobs=sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES,
        chunkable=type(sampler) is Sampler
        and not (speculates or sampler.return_sampling_mask or runner.batch_sharder),
        uses_flashinfer=sampler.use_flashinfer,
        filter_workspace_rows=_filter_workspace_rows(runner.device, head.vocab_size),
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
        max_rows_without_drafts=runner.max_num_reqs if speculates else None,
        hidden_size=head.hidden_size,
    )


def guard(runner: Any, stage: SamplingStage) -> None:
    """Call it before the KV cache is sized."""
    shape = stage.shapes.sampler
    if runner.device.type == "cuda" and shape.filter_method == "in_place":
        # With FlashInfer on, the first batch to need this workspace comes while
        # serving. It would then stay in the middle of the held memory.
        versions.reserve_filter_workspace(
            runner.device, runner.max_num_reqs, shape.vocab_size
        )
    if shape.chunkable:
        can_retry = not _has_own_state(runner.sampler)
        wrap(runner.sampler, "sample")(
            partial(_sample_in_chunks, runner.sampler, stage, can_retry)
        )
    if stage.ranks.size > 1:
        wrap(runner.model_state, "compute_sample_logits")(run_or_exit)


def _filter_workspace_rows(device: torch.device, vocab_size: int) -> int:
    buffers = getattr(topk_topp_triton, "_BUFFERS", {}).get((device, vocab_size))
    return len(buffers["state"]) if buffers else 0


def _has_own_state(sampler: Any) -> bool:
    """Whether sampling a row twice might advance something twice."""
    parts = (sampler, *sampler.logits_processors)
    return type(sampler) is not Sampler or not all(
        type(part).__module__.startswith("vllm.") for part in parts
    )


def _sample_in_chunks(
    sampler: Any,
    stage: SamplingStage,
    can_retry: bool,
    sample: Callable[..., Any],
    logits: torch.Tensor,
    *per_row: Any,
    return_logprobs: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM copies the logits before it changes them, so a chunk can be redone."""
    sample = partial(sample, return_logprobs=return_logprobs)
    if not stage.shapes.sampler.can_chunk(return_logprobs):
        return sample(logits, *per_row)
    # FlashInfer draws from the device's generator, which all ranks must advance alike.
    can_retry = can_retry and not (sampler.use_flashinfer and stage.ranks.size > 1)
    rows = logits.shape[0]
    chunk_rows = stage.plan.sampler_chunk_rows if stage.plan else rows
    if chunk_rows >= rows:
        whole = partial(sample, logits, *per_row)
        if (result := stage.attempt(whole) if can_retry else whole()) is not None:
            return result[0], logits
        chunk_rows = max(rows // 2, 1)

    tokens: list[torch.Tensor] = []

    def sample_the_rest(chunk_rows: int) -> torch.Tensor:
        for start in range(sum(map(len, tokens)), rows, chunk_rows):
            chunk = slice(start, start + chunk_rows)
            tokens.append(sample(logits[chunk], *(v[chunk] for v in per_row))[0])
        return torch.cat(tokens)

    if not can_retry:
        return sample_the_rest(chunk_rows), logits
    if (sampled := stage.attempt_ever_smaller(sample_the_rest, chunk_rows)) is None:
        raise MemoryError("no memory to sample even one row")
    return sampled, logits


def sample_or_drop_step(
    runner: Any, stage: SamplingStage, work: Callable[[], Any], batch: InputBatch
) -> Any:
    """Begin the stage. If sampling fails, the scheduler redoes the step."""
    if stage.sampling_failed and stage.ranks.size > 1:  # in the step before
        runner.sampler.use_flashinfer = False  # the generators may be out of step
    stage.begin()
    if runner.batch_sharder is not None:  # its collectives run through the whole call
        return work()
    if stage.ranks.size > 1 and stage.plan is None:
        result = run_or_exit(work)  # agreeing on success would cost a collective
    elif stage.must_skip or (result := stage.attempt(work)) is None:
        stage.sampling_failed = True  # the other ranks hear of it as the stage ends
        return _placeholders(runner, batch)

    output: SamplerOutput = result[0]
    logprobs = output.logprobs_tensors
    if logprobs is not None and logprobs.logprob_token_ids.nbytes > _SMALL_TENSOR_BYTES:
        output.logprobs_tensors = logprobs.to_cpu_nonblocking()  # see `results_to_host`
    return result


def _placeholders(runner: Any, batch: InputBatch) -> Any:
    """One token for each request, in the shapes that `GPUModelRunner.sample` gives."""
    sampled, rejected = get_num_sampled_and_rejected(
        batch.seq_lens.new_ones(batch.num_reqs),
        batch.seq_lens,
        batch.cu_num_logits,
        batch.idx_mapping,
        runner.req_states.prefill_len.gpu,
    )
    # Earlier pipeline stages expect room for every draft, if the step had any.
    width = 1 + (runner.num_speculative_steps if batch.num_draft_tokens else 0)
    tokens = batch.seq_lens.new_zeros(batch.num_reqs, width, dtype=torch.int64)
    return SamplerOutput(tokens, None, None, sampled, rejected), sampled, rejected
