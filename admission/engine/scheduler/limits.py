"""What vLLM's scheduler fixes at start-up, as far as our helpers need to know it."""

from dataclasses import dataclass

from vllm.v1.request import Request, RequestStatus


@dataclass(frozen=True)
class Limits:
    max_tokens: int  # in a step
    max_requests: int  # running at once
    num_drafts: int
    pipeline_stages: int
    has_priorities: bool
    hash_block_size: int
    # The lowest cap that still leaves a cut after vLLM has rounded it down. None if
    # a prompt cannot be cut.
    least_cut_tokens: int | None
    keeps_media_whole: bool
    # A running request that gets no KV blocks may sit out, and not be preempted.
    may_stall: bool

    def least_tokens(self, request: Request) -> int:
        if self.least_cut_tokens is None:
            return request.num_tokens
        items = request.mm_features if self.keeps_media_whole else ()
        longest = max((item.mm_position.length for item in items), default=0)
        return self.least_cut_tokens + longest

    def smallest_cut(self, request: Request, position: int, num_tokens: int) -> int:
        """The fewest of these tokens that vLLM can take, if it takes any."""
        # It pads a new request's last token for drafts, and then counts on them all.
        is_new = request.status != RequestStatus.RUNNING
        if is_new and position + num_tokens > request.num_tokens:
            return num_tokens
        return min(self.least_tokens(request), num_tokens)
