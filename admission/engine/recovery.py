"""Running a request again, when a step's result for it cannot be used."""

import time
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from admission.reuse.sheet import ScoreSheet


def redo(scheduler: Any, request: Request) -> None:
    """Preempt the request, and drop the tokens of its steps in flight."""
    if request.status == RequestStatus.RUNNING:
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
    request.drop_stale_output = True
    if sheet := scheduler.controller.sheet_of(request.request_id):
        sheet.run = None


def redo_alone(scheduler: Any, request: Request, sheet: ScoreSheet) -> None:
    """From its first token, and borrowing nothing."""
    redo(scheduler, request)
    sheet.start_over()
    sheet.may_borrow = False
    if request.prefill_stats:  # so that it reports no cached tokens
        request.prefill_stats.set(request.num_prompt_tokens, 0, 0)


def redo_after_failure(
    scheduler: Any, request: Request, position: int, is_floor: bool
) -> None:
    """A step had no memory for it. The controller refuses it if none ever will."""
    # A step that was already in flight when the last one failed does not count.
    is_dropped = request.num_stale_output_tokens and request.drop_stale_output
    if not request.is_finished() and not is_dropped:
        scheduler.controller.note_failure(request.request_id, position, is_floor)
    redo(scheduler, request)


def drop_tokens(scheduler: Any, output: ModelRunnerOutput, is_floor: bool) -> None:
    """The sampler had no memory, so the step's tokens are placeholders."""
    for req_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
        if tokens and (request := scheduler.requests.get(req_id)):
            redo_after_failure(scheduler, request, request.num_tokens, is_floor)


def distrust_borrowed_kv(scheduler: Any) -> None:
    """A KV connector failed to load some blocks, and steps may have read them."""
    scheduler.model_changed()
    for req_id, request in scheduler.requests.items():
        if (sheet := scheduler.controller.sheet_of(req_id)) and sheet.has_borrowed:
            redo_alone(scheduler, request, sheet)
