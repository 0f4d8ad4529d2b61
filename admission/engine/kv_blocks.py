"""Joins the ledger of KV blocks to vLLM's KV cache manager."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.request import Request, RequestStatus

from admission.engine import versions
from admission.engine.patches import wrap
from admission.reuse.blocks import UNKNOWN_STEP, BlockLedger
from admission.reuse.run import Run
from admission.reuse.sheet import ScoreSheet


class KVBlocks:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._pool = scheduler.kv_cache_manager.block_pool
        managers = _lending_managers(scheduler)
        self.ledger = BlockLedger(
            scheduler.block_size,
            [manager.get_num_skipped_tokens for manager in managers],
            can_copy=versions.COPIES_PARTIAL_BLOCKS,
        )
        # Partly filled blocks that this step's requests may copy.
        self._copied: list[Any] = []
        wrap(self._pool, "get_new_blocks")(partial(note_allocation, self.ledger))

    def longest_hit(
        self,
        request: Request,
        sheet: ScoreSheet,
        too_old: int,
        bound: int | None = None,
    ) -> tuple[Any, int, int, bool]:
        """The longer of the loan's KV and what vLLM's prefix cache may add to it.

        The result is that of `Scheduler._get_local_prefix_cache_hit`.
        """
        loan, manager = sheet.loan, self._scheduler.kv_cache_manager
        assert loan is not None
        blocks, junction = self._blocks(loan.block_ids), 0
        # Each is how far the hit may go, and the last step whose KV is too old.
        searches = [(loan.end_row, too_old)]
        # `skip_reading_prefix_cache=False` accepts any KV below the start row.
        if too_old >= UNKNOWN_STEP and (limit := request.get_prefix_cache_hit_limit()):
            searches.append((limit, UNKNOWN_STEP - 1))
        for limit, too_old in searches if sheet.may_borrow else ():
            if limit - limit % self._scheduler.hash_block_size <= loan.position:
                continue
            request.prefix_cache_hit_limit = limit
            found, position, junction = manager.get_computed_blocks(request, bound)
            ids = (b.block_id for group in found.blocks for b in group if not b.is_null)
            step = self.ledger.oldest_step(ids, sheet.prompt.scope)
            if position > loan.position and step > too_old:
                blocks, loan.position, loan.kv_step = found, position, step
        # Any limit keeps a connector's KV out. One above 0 also counts the hit.
        request.prefix_cache_hit_limit = loan.position
        if self.ledger.lends_blocks and loan.position % self.ledger.block_size:
            self._copied += (group[-1] for group in blocks.blocks)
        return blocks, loan.position, junction, False

    def num_free_blocks(self) -> int:
        return self._pool.get_num_free_blocks()

    def blocks_from(self, position: int, sheet: ScoreSheet) -> int:
        """How many blocks of its own a request needs to resume at this position."""
        size = self.ledger.block_size
        blocks = -(-sheet.num_prompt_tokens // size) - position // size
        return blocks * self._scheduler.kv_cache_manager.num_kv_cache_groups

    def was_allocated(self, request: Request, sheet: ScoreSheet) -> bool:
        """Whether a chunk that vLLM has just sized is sure to run in this step."""
        scheduler = self._scheduler
        # A running request that gets no blocks is preempted, except with these.
        may_stall = scheduler.connector or scheduler.max_num_encoder_input_tokens
        is_new = sheet.loan is not None
        return request.status == RequestStatus.RUNNING and (is_new or not may_stall)

    def follow(self, request: Request, run: Run, start: int, now: int) -> None:
        """Note the blocks of a request that writes from `start` on in step `now`."""
        groups = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        follow = partial(self.ledger.follow, scope=run.prompt.scope, step=run.step)
        run.blocks = run.blocks or [[] for _ in groups]
        for table, held in zip(run.blocks, groups, strict=True):
            table += (
                None if block.is_null else follow(block.block_id, now=now)
                for block in held[len(table) :]
            )
            for block in filter(None, table[start // self.ledger.block_size :]):
                block.last_written = now

    # vLLM hands out a freed block first unless it has a hash, and only full blocks do.
    # A prompt's last block is worth as much to us, so it joins the back of the queue.

    def unhashed_blocks(self, request: Request) -> list[Any]:
        if not (self.ledger and self.ledger.lends_blocks):
            return []
        groups = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        return [
            block
            for group in groups
            for block in group
            if block.block_hash is None and block.block_id in self.ledger
        ]

    def keep_copied_blocks(self) -> None:
        self.evict_last(self._copied)
        self._copied = []

    def evict_last(self, blocks: Iterable[Any]) -> None:
        queue = self._pool.free_block_queue
        for block in blocks:
            if block.ref_cnt == 0 and block.block_id in self.ledger:
                queue.remove(block)
                queue.append_n([block])

    def _blocks(self, block_ids: list[list[int | None]]) -> Any:
        pool = self._pool
        return self._scheduler.kv_cache_manager.create_kv_cache_blocks(
            tuple(
                [pool.null_block if i is None else pool.blocks[i] for i in group]
                for group in block_ids
            )
        )


def note_allocation(
    ledger: BlockLedger, allocate: Callable[[int], list[Any]], num_blocks: int
) -> list[Any]:
    blocks = allocate(num_blocks)
    if ledger:
        ledger.note_allocated(block.block_id for block in blocks)
    return blocks


def _lending_managers(scheduler: Any) -> list[Any]:
    """The KV cache groups' managers, if we know where the model can resume."""
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    parallel = scheduler.parallel_config
    is_plain_attention = all(
        type(manager) in (FullAttentionManager, SlidingWindowManager)
        and manager.block_size == scheduler.block_size == scheduler.hash_block_size
        for manager in managers
    )
    # Each of these has rules of its own for where a hit may end.
    has_other_rules = (
        scheduler.connector
        or scheduler.aux_output_connector
        or scheduler.num_prefill_lookahead
        or versions.chunk_alignment(scheduler) > 1
        or parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1
    )
    return list(managers) if is_plain_attention and not has_other_rules else []
