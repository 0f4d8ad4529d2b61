"""Bytes that vLLM's sampler allocates for the rows that yield a token."""

from dataclasses import dataclass
from typing import NamedTuple

# The bits of `Sampling.filters`.
TOP_K, TOP_P = 1, 2

# vLLM's rejection sampler verifies drafts in chunks whose float32 copy fits in this.
_VERIFICATION_CHUNK_BYTES = 1 << 30
# Triton's filter takes this many rows at a time.
_TRITON_FILTER_ROWS = 4096


class Sampling(NamedTuple):
    """What a request asks of the sampler. A batch pays for the union on every row."""

    processed: bool = False  # temperature, penalties, bias: anything but plain logits
    filters: int = 0  # TOP_K, TOP_P or both
    logprobs_width: int = 0  # 1 + k, or 0 for no logprobs

    def union(self, other: "Sampling") -> "Sampling":
        if self == other:
            return self
        return Sampling(
            self.processed or other.processed,
            self.filters | other.filters,
            max(self.logprobs_width, other.logprobs_width),
        )


@dataclass(frozen=True)
class SamplerShape:
    vocab_size: int
    itemsize: int
    tp_size: int = 1
    device: str = "cpu"
    # How top-k and top-p run: "in_place" (Triton) or "sort".
    filter_method: str = "in_place"
    # Custom logits processors may ask for the float32 copy on any request.
    always_processed: bool = False
    # Logprobs come from the processed logits, so those are kept for the whole batch.
    processed_logprobs: bool = False
    # False where `Sampler.sample` does not see the batch or must return all of it.
    chunkable: bool = True
    # FlashInfer filters instead, in batches with no drafts, seeds or greedy requests.
    uses_flashinfer: bool = False
    # Triton's filter keeps its workspace. It had one for this many rows at start-up.
    filter_workspace_rows: int = 0
    batch_invariant: bool = False
    # With speculation, max_num_seqs: a step with more rows than that has drafts.
    max_rows_without_drafts: int | None = None
    hidden_size: int = 0

    def can_chunk(self, wants_logprobs: bool) -> bool:
        return self.chunkable and not (wants_logprobs and self.processed_logprobs)


def sampler_bytes(
    shape: SamplerShape, sampling: Sampling, rows: int, chunk_rows: int
) -> int:
    """The peak of sampling `rows`, `chunk_rows` at a time, less the results."""
    if chunk_rows > rows or not shape.can_chunk(sampling.logprobs_width > 0):
        chunk_rows = rows
    if (most_rows := shape.max_rows_without_drafts) is None:
        return _peak_bytes(shape, sampling, rows, chunk_rows, shape.uses_flashinfer)

    # The step goes to the ordinary sampler or the rejection sampler, so allow for both.
    few_rows = min(rows, most_rows)
    verified_rows = max(_VERIFICATION_CHUNK_BYTES // (4 * shape.vocab_size), 1)
    return max(
        _peak_bytes(shape, sampling, few_rows, few_rows, shape.uses_flashinfer),
        _peak_bytes(shape, sampling, rows, min(rows, verified_rows), False),
    )


def sample_result_bytes(sampling: Sampling, rows: int) -> int:
    # [rows, width] int64 ids and float32 logprobs; a token and a rank, both int64.
    return rows * (12 * sampling.logprobs_width + 16)


def _peak_bytes(
    shape: SamplerShape,
    sampling: Sampling,
    rows: int,
    chunk_rows: int,
    uses_flashinfer: bool,
) -> int:
    vocab = shape.vocab_size
    # [rows, vocab] from compute_logits. Its gather holds the shard, the gathered
    # shards and their transpose at once.
    logits = rows * vocab * shape.itemsize
    gather = 2 * logits + logits // shape.tp_size if shape.tp_size > 1 else 0

    # [chunk, vocab] float32, in Sampler.apply_sampling_params.
    is_copied = (
        sampling.processed
        or shape.always_processed
        or (shape.batch_invariant and shape.processed_logprobs)
    )
    copy = 4 * chunk_rows * vocab if is_copied else 0
    # [chunk, vocab / 1024] int64 and float32, in gumbel_sample.
    draw = 12 * chunk_rows * -(-vocab // 1024)
    if sampling.filters:
        fused = _flashinfer_entry_bytes(sampling) * uses_flashinfer
        draw += max(_filter_bytes(shape, chunk_rows), fused * chunk_rows * vocab)

    logprobs = _logprobs_bytes(shape, rows, sampling.logprobs_width)
    # [rows, hidden size], picked out in GPUModelRunner.sample.
    hidden = rows * shape.hidden_size * shape.itemsize
    return hidden + max(gather, logits + copy + max(draw, logprobs))


def _flashinfer_entry_bytes(sampling: Sampling) -> int:
    # A float32 softmax; with both filters, top_k_mask_logits makes a copy first.
    return 8 if sampling.filters == TOP_K | TOP_P else 4


def _filter_bytes(shape: SamplerShape, rows: int) -> int:
    vocab = shape.vocab_size
    if shape.filter_method == "sort":
        # Values, int64 order, softmax and two masks in apply_top_k_top_p_pytorch.
        # CUDA's radix sort doubles the first two and adds int64 segment keys.
        return rows * vocab * (18 if shape.device == "cpu" else 18 + 28)
    rows = min(rows, _TRITON_FILTER_ROWS)
    if shape.device == "cpu" or rows <= shape.filter_workspace_rows:
        return 0
    # In topk_topp_triton.allocate: the float32 maximum of every 16 and of every 256
    # logits, then a histogram, a window and the kept keys, which take 51 KiB.
    return rows * (4 * (-(-vocab // 16) + -(-vocab // 256)) + (51 << 10))


def _logprobs_bytes(shape: SamplerShape, rows: int, width: int) -> int:
    # [rows, vocab] float32, in compute_token_logprobs, unless the logits are that.
    is_copied = width and shape.batch_invariant and not shape.processed_logprobs
    copy = 4 * rows * shape.vocab_size if is_copied else 0
    if width <= 1:
        return copy
    # [rows, k] values and int64 indices from torch.topk, in compute_topk_scores.
    top_k = (8 + 4) * rows * width
    if shape.device == "cpu":
        return copy + top_k + 16 * shape.vocab_size  # a row as (value, index) pairs
    # Its radix select keeps 256 short counts, and a little more, for 16,384 logits.
    counts = 600 * rows * -(-shape.vocab_size // 16_384)
    sorting = 38 * rows * width  # vLLM notes 5.5 GiB for 1,024 x 152k
    return copy + top_k + counts + sorting
