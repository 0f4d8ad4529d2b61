"""Gumbel-max sampling with vLLM's noise, so that a seed picks the kernel's token."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from admission.testbed.kernels.stand_in import Array, replaces

# Tokens hashed at once. Larger temporaries go back to the OS at every free.
NOISE_TILE = 8192


def _rotate(words: Array, bits: int) -> Array:
    return (words << bits) | (words >> (32 - bits))


def _murmur3_round(state: Array, words: Array) -> Array:
    scrambled = _rotate(words * 0xCC9E2D51, 15) * 0x1B873593
    return _rotate(state ^ scrambled, 13) * 5 + 0xE6546B64


def _hash_state(seed: int, pos: int) -> Array:
    state: Array = np.zeros(1, np.uint32)
    for word in (seed, seed >> 32, pos):
        state = _murmur3_round(state, np.array([word & 0xFFFFFFFF], np.uint32))
    return state


def _noise(state: Array, token_ids: Array) -> Array:
    """Finish MurmurHash3 with each token id, and turn the hash into Gumbel noise."""
    state = _murmur3_round(state, token_ids.astype(np.uint32)) ^ 16
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    uniform = ((state ^ (state >> 16)).astype(np.float32) + 0.5) * 2.0**-32
    minus_uniform = torch.from_numpy(uniform).clamp_(max=1 - 2.0**-24).neg_()
    return minus_uniform.log1p_().neg_().log_().neg_().numpy()


class BlockedRow:
    """One reusable float32 row, padded to whole blocks as the kernels see it."""

    def __init__(self, vocab_size: int, block_size: int) -> None:
        self.first_ids = np.arange(0, vocab_size, block_size)
        self.blocks = np.full((len(self.first_ids), block_size), -np.inf, np.float32)
        self.values = self.blocks.reshape(-1)[:vocab_size]

    def load(self, logits: Tensor) -> None:
        torch.from_numpy(self.values).copy_(logits)

    def add_noise(self, seed: int, pos: int) -> None:
        state = _hash_state(int(seed), int(pos))
        candidates = np.flatnonzero(self.values > -np.inf)
        for start in range(0, len(candidates), NOISE_TILE):
            token_ids = candidates[start : start + NOISE_TILE]
            self.values[token_ids] += _noise(state, token_ids)

    def best_per_block(self) -> tuple[Array, Array]:
        """Token ids, and their values."""
        token_ids = self.first_ids + self.blocks.argmax(1)
        return token_ids, self.values[token_ids]


@replaces("sample.gumbel._gumbel_sample_kernel")
def sample_blocks(
    local_argmax: Array,
    local_max: Array,
    logits_cache: Tensor | None,
    logits: Tensor,
    expanded_idx_mapping: Array,
    seeds: Array,
    pos: Array,
    temp: Array,
    vocab_size: int,
    block_size: int,
    is_drafting: bool,
    apply_temperature: bool,
    use_fp64: bool,
    has_bias: bool,
) -> Any:
    if logits_cache is not None or is_drafting or use_fp64 or has_bias:
        return NotImplemented
    row = BlockedRow(vocab_size, block_size)
    for i, req in enumerate(expanded_idx_mapping.tolist()):
        row.load(logits[i])
        if req >= 0 and temp[req]:
            if apply_temperature:
                row.values /= temp[req]
            row.add_noise(seeds[req], pos[i])
        local_argmax[i], local_max[i] = row.best_per_block()


@replaces("sample.gumbel._gumbel_combine_kernel")
def pick_block(local_argmax: Array, local_max: Array, sampled: Array) -> None:
    sampled[:] = local_argmax[np.arange(len(sampled)), local_max.argmax(1)]
