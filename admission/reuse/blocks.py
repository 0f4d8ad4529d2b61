"""The KV blocks that scores were computed on, and whether they still hold that KV.

vLLM finds blocks by the hash of their tokens, which says nothing of the weights
that wrote them and covers only full blocks. So we follow the blocks themselves.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

# The step given to KV that we did not see written. Real steps count from 1.
UNKNOWN_STEP = 0


@dataclass(slots=True, eq=False)
class Block:
    block_id: int
    scope: Hashable
    # The step that computed the oldest KV in or beneath this block.
    step: int
    # False once vLLM has handed the block out again, or evicted it.
    is_intact: bool = True


# For each KV cache group of attention layers, a request's blocks in order. None
# stands for a block that lies outside a sliding window.
BlockTable = list[list[Block | None]]


class BlockLedger:
    """`skipped_tokens` says, for each group of attention layers, how many leading
    tokens a position no longer reads. It is empty if only vLLM can tell where a
    request may resume. `num_states` counts the groups that keep a recurrent state.
    """

    def __init__(
        self,
        block_size: int,
        skipped_tokens: Sequence[Callable[[int], int]],
        can_copy: bool,
        num_states: int = 0,
    ) -> None:
        self.block_size = block_size
        self.lends_blocks = bool(skipped_tokens)
        self.num_states = num_states
        self._skipped_tokens = skipped_tokens
        # Whether vLLM can copy a block, so that a request may resume inside it.
        self.can_copy = can_copy and self.lends_blocks
        self._blocks: dict[int, Block] = {}

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def __contains__(self, block_id: int) -> bool:
        return block_id in self._blocks

    def forget(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            if block := self._blocks.pop(block_id, None):
                block.is_intact = False

    def follow(self, block_id: int, scope: Hashable, step: int) -> Block:
        """The entry for a block that a scoring request holds."""
        if (block := self._blocks.get(block_id)) is None:
            block = self._blocks[block_id] = Block(block_id, scope, step)
        return block

    def oldest_step(self, block_ids: Iterable[int], scope: Hashable) -> int:
        """When the KV in these blocks was computed, if scoring requests did it all."""
        blocks = map(self._blocks.get, block_ids)
        return min(
            (b.step if b and b.scope == scope else UNKNOWN_STEP for b in blocks),
            default=UNKNOWN_STEP,
        )

    def blocks_to_resume(self, position: int, num_tokens: int) -> int:
        """How many blocks of its own a prompt needs if it resumes at this position."""
        blocks = -(-num_tokens // self.block_size) - position // self.block_size
        return blocks * max(len(self._skipped_tokens), 1) + self.num_states

    def intact_end(self, table: BlockTable, position: int) -> int:
        """The last position up to this one for which the table still has its KV."""
        while position and (index := self._first_lost(table, position)) is not None:
            position = index * self.block_size
        return position

    def up_to(self, table: BlockTable, position: int) -> BlockTable:
        """The blocks with which a request resumes at `position`."""
        return [
            [None] * span.start + blocks[span]
            for blocks, span in zip(table, self._spans(position), strict=True)
        ]

    def _spans(self, position: int) -> list[slice]:
        size = self.block_size
        return [
            slice(skipped(position) // size, -(-position // size))
            for skipped in self._skipped_tokens
        ]

    def _first_lost(self, table: BlockTable, position: int) -> int | None:
        for blocks, span in zip(table, self._spans(position), strict=False):
            for index, block in enumerate(blocks[span], span.start):
                if block is None or not block.is_intact:
                    return index
        return None
