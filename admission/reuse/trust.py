"""How old a row may be, and still be one that stock vLLM could have given."""

import logging
from collections import OrderedDict
from dataclasses import dataclass

from admission.reuse.blocks import UNKNOWN_STEP

logger = logging.getLogger("vllm.admission")

# A call that has been forgotten counts as arriving anew, which only costs reuse.
REMEMBERED_CALLS = 4096


@dataclass(slots=True)
class Call:
    """The prompts of one call arrive with the first."""

    # The last step that was scheduled before it reached the engine.
    arrival_step: int
    num_prompts: int = 0


class Trust:
    """A request may borrow a row, and the KV beneath it, in two cases only.

    Either the row was scheduled after the request's call reached the engine, so
    that stock vLLM could have computed it then. Or the engine is sealed: nothing
    can change the model unannounced, so the row's age does not matter.
    """

    def __init__(self, is_promised: bool = False) -> None:
        # Why the model could change unannounced, if we know of a way.
        self.opened_by: str | None = None
        # The operator has set `cache.fixed_model`.
        self.is_promised = is_promised
        self.changed_at = UNKNOWN_STEP
        self._calls: OrderedDict[str, Call] = OrderedDict()

    @property
    def is_sealed(self) -> bool:
        return self.is_promised or self.opened_by is None

    def unseal(self, cause: str) -> None:
        if self.opened_by is None and not self.is_promised:
            logger.info(
                "vllm-admission: the model could change unannounced, because %s; so "
                "scores are reused only within a call and among calls in flight. If "
                "nothing changes it, set cache.fixed_model: true in the policy",
                cause,
            )
        self.opened_by = self.opened_by or cause

    def join_call(self, name: str | None, now: int) -> Call:
        call = Call(now)
        if name is not None:
            call = self._calls[name] = self._calls.pop(name, call)
            if len(self._calls) > REMEMBERED_CALLS:
                self._calls.popitem(last=False)
        call.num_prompts += 1
        return call

    def stale_until(self, call: Call, trusts_seal: bool) -> int:
        """The last step whose work a request may not borrow."""
        if trusts_seal and self.is_sealed:
            return self.changed_at
        return max(call.arrival_step, self.changed_at)
