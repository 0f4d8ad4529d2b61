"""The KV blocks that scores were computed on, and whether they still hold that KV.

vLLM finds blocks by the hash of their tokens, which says nothing of the weights
that wrote them and covers only full blocks. So we follow the blocks themselves.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

# The step given to KV of unknown origin. Real steps count from 1.
UNKNOWN_STEP = 0


@dataclass(slots=True, eq=False)
class Block:
    block_id: int
    scope: Hashable
    # The step that computed the oldest KV in or beneath this block.
    step: int
    last_written: int
    # False once vLLM has handed the block out again.
    is_intact: bool = True


# For each KV cache group, a request's blocks in order. None stands for a block that
# lies outside a sliding window.
BlockTable = list[list[Block | None]]


class BlockLedger:
    """`skipped_tokens` says, for each KV cache group, how many leading tokens the
    attention at a position no longer reads. It is empty if only vLLM can tell where
    a request may resume, as with a Mamba state.
    """

    def __init__(
        self,
        block_size: int,
        skipped_tokens: Sequence[Callable[[int], int]],
        can_copy: bool,
    ) -> None:
        self.block_size = block_size
        self.lends_blocks = bool(skipped_tokens)
        self._skipped_tokens = skipped_tokens
        # Whether vLLM can copy a block, so that a request may resume inside it.
        self._can_copy = can_copy and self.lends_blocks
        self._blocks: dict[int, Block] = {}

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def __contains__(self, block_id: int) -> bool:
        return block_id in self._blocks

    def note_allocated(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            if block := self._blocks.pop(block_id, None):
                block.is_intact = False

    def follow(self, block_id: int, scope: Hashable, step: int, now: int) -> Block:
        """The entry for a block that a scoring request holds in step `now`."""
        if (block := self._blocks.get(block_id)) is None:
            block = self._blocks[block_id] = Block(block_id, scope, step, now)
        return block

    def oldest_step(self, block_ids: Iterable[int], scope: Hashable) -> int:
        """When the KV in these blocks was computed, if scoring requests did it all."""
        blocks = map(self._blocks.get, block_ids)
        return min(
            (b.step if b and b.scope == scope else UNKNOWN_STEP for b in blocks),
            default=UNKNOWN_STEP,
        )

    def round_down(self, position: int) -> int:
        """The last position up to this one at which the model can resume."""
        return position if self._can_copy else position - position % self.block_size

    def resumable_end(self, table: BlockTable, limit: int, now: int) -> int:
        """The last position up to `limit` for which the table has KV in step `now`."""
        position = self.round_down(limit)
        while position and self.lends_blocks:
            if (index := self._first_unusable(table, position, now)) is None:
                break
            position = index * self.block_size
        return position

    def block_ids(self, table: BlockTable, position: int) -> list[list[int | None]]:
        """For each group, the blocks with which a request resumes at `position`."""
        return [
            [*[None] * span.start, *(b.block_id if b else None for b in blocks[span])]
            for blocks, span in zip(table, self._spans(position), strict=True)
        ]

    def _spans(self, position: int) -> list[slice]:
        size = self.block_size
        return [
            slice(skipped(position) // size, -(-position // size))
            for skipped in self._skipped_tokens
        ]

    def _first_unusable(self, table: BlockTable, position: int, now: int) -> int | None:
        for blocks, span in zip(table, self._spans(position), strict=True):
            for index, block in enumerate(blocks[span], span.start):
                if block is None or not block.is_intact:
                    return index
            # A partly used block is copied, which happens before the forward pass.
            last = blocks[span.stop - 1]
            if position % self.block_size and last and last.last_written == now:
                return span.stop - 1
        return None
