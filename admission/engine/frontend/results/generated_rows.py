"""Generated tokens' logprobs, kept as the engine's bytes until they are written."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.logprobs import Logprob

from admission.engine.frontend.results.logprob_arrays import Rows
from admission.engine.frontend.results.stand_ins import StandIns
from admission.engine.frontend.results.token_text import CONTEXT_TOKENS, TokenText


@dataclass(slots=True)
class Generation:
    """What the rows of one request have in common."""

    stand_ins: StandIns
    token_text: TokenText | None
    token_ids: list[int] = field(default_factory=list)

    def pack(
        self, token_ids: np.ndarray, logprobs: np.ndarray, ranks: np.ndarray
    ) -> Iterator["PackedRow"]:
        """Copies, since the engine's arrays hold every request's rows of a step."""
        token_ids = token_ids.astype(np.int32, copy=False)
        logprobs = logprobs.astype(np.float32, copy=False)
        for row, rank in enumerate(ranks.tolist()):
            packed = token_ids[row].tobytes(), logprobs[row].tobytes()
            yield PackedRow(self, len(self.token_ids), *packed, rank)
            self.token_ids.append(token_ids.item(row, 0))


@dataclass(slots=True, eq=False)
class PackedRow(Mapping[int, Logprob]):
    """Takes the place of one position's dict, which is made only if vLLM reads it."""

    generation: Generation
    position: int
    token_ids: bytes
    logprobs: bytes
    rank: int
    _entries: dict[int, Logprob] | None = None

    def __getitem__(self, token_id: int) -> Logprob:
        return self._unpacked()[token_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self._unpacked())

    def __len__(self) -> int:
        return len(self._unpacked())

    def items(self) -> Any:
        return self._unpacked().items()

    def _unpacked(self) -> dict[int, Logprob]:
        if self._entries is None:
            [self._entries] = _stack([self]).objects()
        return self._entries


def rows_of(token_ids: Sequence[int], positions: Sequence[Any]) -> Rows | None:
    """The arrays behind `positions`, if they are one request's, for these tokens."""
    if not positions or not isinstance(first := positions[0], PackedRow):
        return None
    generation, start = first.generation, first.position
    in_order = all(
        isinstance(row, PackedRow)
        and row.generation is generation
        and row.position == position
        and len(row.token_ids) == len(first.token_ids)
        for position, row in enumerate(positions, start)
    )
    sampled = generation.token_ids[start : start + len(positions)]
    return _stack(positions) if in_order and sampled == list(token_ids) else None


def _stack(rows: Sequence[PackedRow]) -> Rows:
    generation, start = rows[0].generation, rows[0].position
    token_ids = np.frombuffer(b"".join([row.token_ids for row in rows]), np.int32)
    logprobs = np.frombuffer(b"".join([row.logprobs for row in rows]), np.float32)
    return Rows(
        token_ids.reshape(len(rows), -1),
        logprobs.reshape(len(rows), -1),
        np.array([row.rank for row in rows]),
        generation.token_text,
        tuple(generation.token_ids[max(start - CONTEXT_TOKENS, 0) : start]),
    )
