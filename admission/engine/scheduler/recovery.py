"""Running requests again, when what a step gave or wrote cannot be used."""

from collections.abc import Callable, Iterable, Mapping

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from admission.controller.controller import Controller
from admission.engine.scheduler.kv_blocks import KVBlocks
from admission.reuse.lender import Lender
from admission.reuse.run import Run


class Recovery:
    """`preempt` also drops the tokens of a running request's steps in flight."""

    def __init__(
        self,
        requests: Mapping[str, Request],
        controller: Controller,
        lender: Lender,
        kv: KVBlocks,
        preempt: Callable[[Request], None],
        steps_in_flight: Callable[[], Iterable[SchedulerOutput]],
    ) -> None:
        self._requests, self._controller, self._lender = requests, controller, lender
        self._kv, self._preempt, self._steps_in_flight = kv, preempt, steps_in_flight

    def redo(self, request: Request) -> None:
        if request.status == RequestStatus.RUNNING:
            self._preempt(request)
        request.drop_stale_output = True
        if sheet := self._controller.sheet_of(request.request_id):
            sheet.run = None

    def after_failure(self, request: Request, position: int, is_floor: bool) -> None:
        """A step had no memory for it. The controller refuses it if none ever will."""
        # A step that was already in flight when the last one failed does not count.
        is_dropped = request.num_stale_output_tokens and request.drop_stale_output
        if not request.is_finished() and not is_dropped:
            self._controller.note_failure(request.request_id, position, is_floor)
        self.redo(request)

    def drop_tokens(self, output: ModelRunnerOutput, is_floor: bool) -> None:
        """The sampler had no memory, so the step's tokens are placeholders."""
        for req_id, tokens in zip(
            output.req_ids, output.sampled_token_ids, strict=True
        ):
            if tokens and (request := self._requests.get(req_id)):
                self.after_failure(request, request.num_tokens, is_floor)

    def after_nan(self, runs: Mapping[str, Run | None]) -> None:
        """Masked attention spreads a NaN backwards, so it may be another prompt's.

        A request that has borrowed nothing keeps its NaN. The others go again, alone.
        """
        self._lender.tree.clear()  # or later requests would borrow it too
        spoiled, at_fault = set(), set()
        for req_id, run in runs.items():
            spoiled |= _blocks_of(run)
            sheet = self._controller.sheet_of(req_id)
            if sheet:  # It must not lend either: once preempted, no row shows its NaN.
                sheet.may_borrow, sheet.prompt.scope = False, None
            if not (sheet and sheet.run is run):
                continue
            spoiled |= self._kv.block_ids(self._requests[req_id])
            if not sheet.has_borrowed:
                at_fault.add(req_id)
        # A copy of a spoiled block shares no id with it, and need not reach a row.
        self._distrust(spoiled | self._recall_loans(), spared=at_fault)

    def after_lost_kv(self, now: int, lost_runs: Iterable[Run] = ()) -> None:
        """Steps may have read KV that a lost step or a connector never wrote."""
        self._lender.forget(now)
        spoiled: set[int] = set()
        for run in lost_runs:
            run.has_failed = True
            spoiled |= _blocks_of(run)
        self._distrust(spoiled | self._recall_loans())

    def _recall_loans(self) -> set[int]:
        """All that have borrowed, or lack rows, start over. Gives their blocks."""
        blocks: set[int] = set()
        for req_id, request in self._requests.items():
            if (sheet := self._controller.sheet_of(req_id)) is None:
                continue
            if sheet.has_borrowed or any(p.run.has_failed for p in sheet.pieces):
                blocks |= self._kv.block_ids(request)
                self._start_over(request)
            elif sheet.loan:
                self._lender.stop(sheet)
        return blocks

    def _distrust(self, spoiled: set[int], spared: Iterable[str] = ()) -> None:
        """These blocks leave vLLM's cache, with all that was computed on them."""
        tables = {
            request.request_id: self._kv.block_ids(request)
            for request in self._requests.values()
            if request.status == RequestStatus.RUNNING
        }
        # One that was started since may have been aborted or preempted by now.
        for step in self._steps_in_flight():
            for new in step.scheduled_new_reqs:
                ids = {block_id for group in new.block_ids for block_id in group} - {0}
                tables[new.req_id] = tables.get(new.req_id, set()) | ids
        for req_id in spared:
            tables.pop(req_id, None)
        while readers := [
            i for i, ids in tables.items() if not spoiled.isdisjoint(ids)
        ]:
            for req_id in readers:
                spoiled |= tables.pop(req_id)
                if request := self._requests.get(req_id):
                    self._start_over(request)
        self._kv.evict(spoiled)

    def _start_over(self, request: Request) -> None:
        self.redo(request)
        self._kv.evict_prefixes(request)
        if sheet := self._controller.sheet_of(request.request_id):
            self._lender.stop(sheet)
            sheet.start_over()
            if request.prefill_stats:  # so that it reports no cached tokens
                request.prefill_stats.set(request.num_prompt_tokens, 0, 0)


def _blocks_of(run: Run | None) -> set[int]:
    tables = run.blocks if run else ()
    return {b.block_id for table in tables for b in table if b and b.is_intact}
