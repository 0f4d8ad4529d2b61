"""How many tokens a request gets in a step, for time, memory and turns together."""

from vllm.v1.request import Request, RequestStatus

from admission.controller.controller import Controller
from admission.engine.scheduler import translate
from admission.engine.scheduler.fair_queue import FairQueue
from admission.engine.scheduler.limits import Limits
from admission.engine.scheduler.pacer import Pacer


class Cutter:
    """For one step. Each limit is asked once and charged once, for the final size.

    A limit that cannot bind in this step is None.
    """

    def __init__(
        self,
        limits: Limits,
        enforces: bool,
        pacer: Pacer | None,
        memory: Controller | None,
        turns: FairQueue | None,
    ) -> None:
        self._limits, self._enforces = limits, enforces
        self._pacer, self._memory, self._turns = pacer, memory, turns
        # The request that is being sized, its cut, and the rows that memory offers.
        self._request: Request | None = None
        self._num_tokens = 0
        self._offered_rows: int | None = None
        self.is_deferred = False

    def cut(self, request: Request, position: int, num_tokens: int) -> int:
        """vLLM may ask again after each time that it rounds the cut down."""
        if request is self._request:
            return min(num_tokens, self._num_tokens)
        self._request, self._offered_rows, self.is_deferred = request, None, False
        smallest = self._limits.smallest_cut(request, position, num_tokens)
        if self._pacer is not None:
            num_tokens = self._pacer.tokens_for(request, position, num_tokens, smallest)
        if self._memory is not None and num_tokens > 0:
            num_tokens = self._fit_memory(self._memory, request, position, num_tokens)
        if self._turns is not None:
            kept = self._turns.tokens_for(request, position, num_tokens)
            num_tokens = kept if kept == num_tokens or kept >= smallest else 0
        self._num_tokens = num_tokens
        return num_tokens

    def charge(self, request: Request, position: int, num_tokens: int) -> bool:
        """The cut's final size. False if no more of the queue can join this step."""
        self._request = None
        if memory := self._memory:
            sheet = memory.sheet_of(request.request_id)
            claim = translate.claim_of(request, sheet, position, num_tokens)
            rows = self._offered_rows if num_tokens else None
            memory.grant(claim, rows and min(rows, claim.scoring_rows))
        if self._pacer is not None and not self._pacer.charge(request, num_tokens):
            return False
        return self._turns is None or not self._turns.is_out_of_turn(request)

    def _fit_memory(
        self, memory: Controller, request: Request, position: int, num_tokens: int
    ) -> int:
        sheet = memory.sheet_of(request.request_id)
        claim = translate.claim_of(request, sheet, position, num_tokens)
        rows = self._offered_rows = memory.offer(claim)
        if rows == claim.scoring_rows or not self._enforces:
            return num_tokens
        if rows is None:
            self.is_deferred = request.status != RequestStatus.RUNNING
            return 0
        return claim.first_row + rows - position
