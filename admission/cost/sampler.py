"""Bytes that vLLM's sampler allocates for the rows that yield a token."""

from dataclasses import dataclass
from typing import NamedTuple


class Sampling(NamedTuple):
    """What a request asks of the sampler. A batch pays for the union on every row."""

    processed: bool = False  # temperature, penalties, bias: anything but plain logits
    filtered: bool = False  # top-k or top-p
    logprobs_width: int = 0  # 1 + k, or 0 for no logprobs

    def union(self, other: "Sampling") -> "Sampling":
        return self if self == other else Sampling._make(map(max, self, other))


@dataclass(frozen=True)
class SamplerShape:
    vocab_size: int
    itemsize: int
    tp_size: int = 1
    device: str = "cpu"
    # How top-k and top-p run: "in_place" (Triton), "flashinfer" or "sort".
    filter_method: str = "in_place"
    # Custom logits processors may ask for the float32 copy on any request.
    always_processed: bool = False
    # Logprobs come from the processed logits, so those are kept for the whole batch.
    processed_logprobs: bool = False
    # False where `Sampler.sample` does not see the batch or must return all of it.
    chunkable: bool = True

    def can_chunk(self, wants_logprobs: bool) -> bool:
        return self.chunkable and not (wants_logprobs and self.processed_logprobs)


def sampler_bytes(
    shape: SamplerShape, sampling: Sampling, rows: int, chunk_rows: int
) -> int:
    """The peak of sampling `rows`, `chunk_rows` at a time, less the results."""
    vocab = shape.vocab_size
    if chunk_rows > rows or not shape.can_chunk(sampling.logprobs_width > 0):
        chunk_rows = rows

    # [rows, vocab] from compute_logits. Its gather holds the shard, the gathered
    # shards and their transpose at once.
    logits = rows * vocab * shape.itemsize
    gather = 2 * logits + logits // shape.tp_size if shape.tp_size > 1 else 0

    # [chunk, vocab] float32, in Sampler.apply_sampling_params.
    copied = sampling.processed or shape.always_processed
    copy = 4 * chunk_rows * vocab if copied else 0
    # [chunk, vocab / 1024] int64 and float32, in gumbel_sample.
    draw = 12 * chunk_rows * -(-vocab // 1024)
    if sampling.filtered:
        draw += _filter_entry_bytes(shape) * chunk_rows * vocab

    logprobs = _logprobs_bytes(shape, rows, sampling.logprobs_width)
    return max(gather, logits + copy + max(draw, logprobs))


def sample_result_bytes(sampling: Sampling, rows: int) -> int:
    # [rows, width] int64 ids and float32 logprobs; a token and a rank, both int64.
    return rows * (12 * sampling.logprobs_width + 16)


def _filter_entry_bytes(shape: SamplerShape) -> int:
    if shape.filter_method == "sort":
        # Values, int64 order, softmax and two masks in apply_top_k_top_p_pytorch.
        # CUDA's radix sort doubles the first two and adds int64 segment keys.
        return 18 if shape.device == "cpu" else 18 + 28
    return 4 if shape.filter_method == "flashinfer" else 0  # its float32 softmax


def _logprobs_bytes(shape: SamplerShape, rows: int, width: int) -> int:
    if width <= 1:
        return 0
    # [rows, k] values and int64 indices from torch.topk, in compute_topk_scores.
    top_k = (8 + 4) * rows * width
    if shape.device == "cpu":
        return top_k + 16 * shape.vocab_size  # a row as (value, index) pairs
    return top_k + 38 * rows * width  # vLLM notes 5.5 GiB for 1,024 x 152k
