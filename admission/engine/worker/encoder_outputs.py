"""Keeps an encoder's cached outputs out of the memory that is held for steps."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# With a quarter to spare, a full cache is packed only now and then.
_ROOM = 1.25


class EncoderOutputs(dict[str, Tensor]):
    """Takes the place of vLLM's dict of them, and copies each into one buffer.

    Left where the encoder made it, an image's output would split the held memory
    for as long as it is cached, and the next large step would not fit.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._buffer = torch.empty(0, dtype=dtype, device=device)
        self._end = 0  # of the last output that was copied there
        # The most that the dict has held, which vLLM's profile run sets.
        self._most_elements = 0

    def allocate(self) -> bool:
        """Make room for as much as has been cached at once, unless there is some."""
        if len(self._buffer) or not self._most_elements:
            return False
        torch.cuda.empty_cache()  # so that it gets a segment of its own
        self._buffer = self._buffer.new_empty(int(_ROOM * self._most_elements))
        self._end = 0
        return True

    def release(self) -> None:
        """The memory is free once vLLM has cleared the dict, as it does for sleep."""
        self._buffer = self._buffer.new_empty(0)

    def __setitem__(self, name: str, output: Tensor) -> None:
        self.update([(name, output)])

    def update(self, items: Iterable[tuple[str, Tensor]]) -> None:  # type: ignore[override]
        new = dict(items)
        super().update(new)
        if self._copy(new, self._end):
            return
        # Outputs that vLLM has dropped have left gaps. Close them.
        if not self._copy(dict(self), 0) and not len(self._buffer):
            self._most_elements = max(self._most_elements, _elements(self))

    def _copy(self, outputs: dict[str, Tensor], start: int) -> bool:
        """Put these in the buffer from `start` on. False if they do not fit there."""
        buffer, end = self._buffer, start + _elements(outputs)
        if end > len(buffer) or any(t.dtype != buffer.dtype for t in outputs.values()):
            return False
        if end > start:
            # Through a temporary, as some may be in the buffer already.
            buffer[start:end] = torch.cat([t.flatten() for t in outputs.values()])
        for name, output in outputs.items():
            place = buffer[start : (start := start + output.numel())]
            super().__setitem__(name, place.view(output.shape))
        self._end = end
        return True


def install(runner: Any) -> EncoderOutputs:
    outputs = EncoderOutputs(runner.device, runner.model_config.dtype)
    # A connector reads them on streams of its own, so they must not move under it.
    if runner.encoder_cache is not None and not runner.vllm_config.ec_transfer_config:
        runner.encoder_cache.encoder_outputs = outputs
    return outputs


def _elements(outputs: dict[str, Tensor]) -> int:
    return sum(output.numel() for output in outputs.values())
