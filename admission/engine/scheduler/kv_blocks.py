"""Joins the ledger of KV blocks to vLLM's KV cache manager."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.request import Request

from admission.engine import versions
from admission.engine.patches import wrap
from admission.reuse.blocks import UNKNOWN_STEP, Block, BlockLedger
from admission.reuse.run import Fork, Run
from admission.reuse.sheet import Loan, ScoreSheet


class KVBlocks:
    """`has_own_rules` says that only vLLM can tell where a prefix-cache hit may end."""

    def __init__(
        self, manager: KVCacheManager, block_size: int, has_own_rules: bool
    ) -> None:
        self._manager, self._pool = manager, manager.block_pool
        self._groups = manager.coordinator.single_type_managers
        known = [FullAttentionManager, SlidingWindowManager]
        known += [MambaManager] * versions.COPIES_PARTIAL_BLOCKS
        lends = not has_own_rules and all(
            type(group) in known and group.block_size == block_size
            for group in self._groups
        )
        attention = [g for g in self._groups if lends and type(g) is not MambaManager]
        # For each group, whether we save its recurrent state at forks.
        self._is_state = [bool(attention) and g not in attention for g in self._groups]
        self.ledger = BlockLedger(
            block_size,
            [group.get_num_skipped_tokens for group in attention],
            versions.COPIES_PARTIAL_BLOCKS,
            sum(self._is_state),
        )
        # Blocks that this step copies from, or saves a state in.
        self._copied: list[KVCacheBlock] = []
        wrap(self._pool, "get_new_blocks")(partial(_note_allocation, self.ledger))
        wrap(self._pool, "evict_blocks")(partial(_note_eviction, self.ledger))

    def num_free_blocks(self) -> int:
        return self._pool.get_num_free_blocks()

    def block_ids(self, request: Request) -> set[int]:
        groups = self._manager.get_blocks(request.request_id).blocks
        return {
            block.block_id for group in groups for block in group if not block.is_null
        }

    # A request is started.

    def is_being_filled(self, loan: Loan) -> bool:
        """vLLM copies no block that this step fills, and would stop at the request."""
        index, tail = divmod(loan.planned_position, self.ledger.block_size)
        if not (tail and loan.parent and self.ledger.lends_blocks):
            return False
        blocks = self._blocks(table[index] for table in loan.parent.blocks)
        return any(map(self._pool.is_block_unmaterialized, blocks))

    def longest_hit(
        self,
        request: Request,
        sheet: ScoreSheet,
        stale_until: int,
        bound: int | None = None,
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        """The longer of the loan's KV and what vLLM's prefix cache may add to it.

        The result is that of `Scheduler._get_local_prefix_cache_hit`.
        """
        loan, lends = sheet.loan, self.ledger.lends_blocks
        assert loan is not None
        blocks, junction, loan.position = self._manager.empty_kv_cache_blocks, 0, 0
        if lends and loan.parent:
            blocks = self._lent_blocks(loan.parent, loan.planned_position)
            loan.position, loan.kv_step = loan.planned_position, loan.parent.step
        # Each is how far a hit may go, and the last step whose KV is too old for it.
        # `skip_reading_prefix_cache=False` accepts any KV below the start row.
        searches = [
            (0 if lends else sheet.next_row, stale_until),
            (request.get_prefix_cache_hit_limit() or 0, UNKNOWN_STEP - 1),
        ]
        for limit, stale_until in searches if sheet.takes_kv else ():
            if limit <= loan.position:
                continue
            request.prefix_cache_hit_limit = limit
            found, position, junction = self._manager.get_computed_blocks(
                request, bound
            )
            ids = (b.block_id for group in found.blocks for b in group if not b.is_null)
            step = self.ledger.oldest_step(ids, sheet.prompt.scope)
            if position > loan.position and step > stale_until:
                blocks, loan.position, loan.kv_step = found, position, step
        # Any limit keeps a connector's KV out. With 0, vLLM would not count a miss.
        request.prefix_cache_hit_limit = max(loan.position, int(sheet.may_borrow))
        if lends and loan.position % self.ledger.block_size:
            self._copied += (group[-1] for group in blocks.blocks)
        return blocks, loan.position, junction, False

    def follow(self, request: Request, run: Run, loan: Loan | None) -> None:
        """Note the blocks that a request holds now. It has a loan if it is new."""
        held = self._manager.get_blocks(request.request_id).blocks
        groups = [
            g for g, is_state in zip(held, self._is_state, strict=True) if not is_state
        ]
        if loan and loan.parent and loan.position == loan.planned_position:
            shared = loan.position // self.ledger.block_size * self.ledger.lends_blocks
            run.blocks = [table[:shared] for table in loan.parent.blocks]
        run.blocks = run.blocks or [[] for _ in groups]
        follow, scope, step = self.ledger.follow, run.prompt.scope, run.step
        for table, group in zip(run.blocks, groups, strict=True):
            table += [
                None if block.is_null else follow(block.block_id, scope, step)
                for block in group[len(table) :]
            ]

    def save_state(self, request: Request, run: Run, now: int) -> Fork | None:
        """Have step `now` copy the request's recurrent state before it moves on."""
        # Never at the cost of the blocks that the request itself needs next.
        if self.num_free_blocks() < self.ledger.num_states + 2 * len(self._groups):
            return None
        index, states = run.scheduled // self.ledger.block_size, []
        for group, is_state in zip(self._groups, self._is_state, strict=True):
            if is_state:
                source = group.req_to_blocks[request.request_id][index]
                (copy,) = self._pool.get_new_blocks(1)
                self._pool.touch([source])  # vLLM lets go of both once it has copied
                group._pending_cow_copies.append((source, copy))
                self._copied.append(copy)
                states.append(self.ledger.follow(copy.block_id, None, run.step))
        return Fork(states, now)

    # What leaves vLLM's prefix cache.

    def evict(self, block_ids: set[int]) -> None:
        self._manager.evict_blocks(block_ids)

    def evict_prefixes(self, request: Request) -> None:
        """Also what it no longer holds: earlier states, and blocks past a window."""
        for group_id in range(len(self._groups)):
            for block_hash in request.block_hashes:
                while blocks := self._pool.get_cached_block(block_hash, [group_id]):
                    self.evict({blocks[0].block_id})

    def evict_unwritten(self, request: Request) -> None:
        """vLLM hashes a cut's blocks as it schedules it, and may then preempt it."""
        for group in self._groups:
            first = request.num_computed_tokens // group.block_size
            blocks = group.req_to_blocks.get(request.request_id, [])[first:]
            self.evict({block.block_id for block in blocks if block.block_hash})

    # vLLM hands out a freed block first unless it has a hash, and only full blocks do.
    # A prompt's last block is worth as much to us, so it joins the back of the queue.

    def unhashed_blocks(self, request: Request) -> list[KVCacheBlock]:
        if not (self.ledger and self.ledger.lends_blocks):
            return []
        groups = self._manager.get_blocks(request.request_id).blocks
        return [b for group in groups for b in group if b.block_hash is None]

    def keep_copied_blocks(self) -> None:
        self.evict_last(self._copied)
        self._copied = []

    def evict_last(self, blocks: Iterable[KVCacheBlock]) -> None:
        queue = self._pool.free_block_queue
        for block in blocks:
            if block.ref_cnt == 0 and block.block_id in self.ledger:
                queue.remove(block)
                queue.append_n([block])

    def _lent_blocks(self, parent: Run, position: int) -> KVCacheBlocks:
        attention = iter(self.ledger.up_to(parent.blocks, position))
        fork = parent.forks.get(position)
        states = iter(fork.states if fork else ())
        # A state stands where the block of the last token before it would.
        before: Sequence[Block | None] = [None] * (position // self.ledger.block_size)
        return self._manager.create_kv_cache_blocks(
            tuple(
                self._blocks([*before, next(states)] if is_state else next(attention))
                for is_state in self._is_state
            )
        )

    def _blocks(self, entries: Iterable[Block | None]) -> list[KVCacheBlock]:
        blocks, null = self._pool.blocks, self._pool.null_block
        return [blocks[entry.block_id] if entry else null for entry in entries]


def _note_allocation(
    ledger: BlockLedger, allocate: Callable[[int], list[KVCacheBlock]], num_blocks: int
) -> list[KVCacheBlock]:
    blocks = allocate(num_blocks)
    if ledger:
        ledger.forget([block.block_id for block in blocks])
    return blocks


def _note_eviction(
    ledger: BlockLedger, evict: Callable[[set[int]], None], block_ids: set[int]
) -> None:
    evict(block_ids)
    ledger.forget(block_ids)
