"""Notices writes to the weights that no call to the engine announced."""

import torch

from admission.engine.messages import Scrutiny

# Eight bytes each. A training step changes far more than one in this many.
WORDS_PER_PARAMETER = 64


def fingerprint(
    model: torch.nn.Module, device: torch.device, scrutiny: Scrutiny
) -> torch.Tensor:
    """One row of checksums: of a sample of each parameter, then perhaps of all.

    Tensor version counters would not do: vLLM's loaders write through `.data`.
    """
    words = [
        torch.empty(0, dtype=torch.int64, device=device).set_(
            parameter.untyped_storage()
        )
        for parameter in model.parameters()
        if parameter.device == device
    ]
    # An odd stride does not stay in one column of a matrix.
    sample = torch.cat([w[:: len(w) // WORDS_PER_PARAMETER | 1] for w in words])
    checksums = [_checksum(sample)]
    if scrutiny == "all":
        checksums.append(_checksum(torch.stack([w.sum() for w in words])))
    return torch.stack(checksums)[None]


def _checksum(words: torch.Tensor) -> torch.Tensor:
    # Weighting by position tells a swap from no change.
    return words.mul_(torch.arange(1, 2 * len(words), 2, device=words.device)).sum()
