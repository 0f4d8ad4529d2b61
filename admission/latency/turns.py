"""Callers take turns by tokens: weighted fair queueing over prompts.

Each caller has a count of the tokens that it has been served. The next prompt is
the one that would leave its caller with the lowest count. So a short prompt
passes a long one, prompts of one length run one after another and not all at
once, and a caller's own prompts keep their order.
"""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

# A priority, then a count of tokens. The lowest goes first.
Place = tuple[int, float]

# A sibling may go this many tokens before its turn, so that it follows the prompt
# before it while their shared prefix is still in the KV cache.
MAX_HEAD_START = 256


@dataclass(eq=False)
class Caller:
    name: Hashable
    priority: int
    served: float
    # What `served` was when its last prompt ended, or when it joined.
    served_before: float
    # Settles ties, and for good: looking at the queue must not change its order.
    number: int
    # Tokens still to compute, for its prompts that wait and that have left the queue.
    waiting: OrderedDict = field(default_factory=OrderedDict)
    started: dict = field(default_factory=dict)
    started_tokens: int = 0
    # `Turns.unused_tokens` when its last prompt ended, or when it joined.
    waits_since: int = 0
    # Its item in the line while it has a prompt waiting, or in `Level.resting`.
    entry: tuple | None = None


@dataclass
class Level:
    """The callers of one priority."""

    callers: dict[Hashable, Caller] = field(default_factory=dict)
    # The count that a caller would have if all had been served at once, evenly.
    # New callers start from it, so they have no credit for having been away.
    even_share: float = 0.0
    # Callers with no prompt, by their count. Each is remembered until the others
    # have caught up, or one that sends a prompt at a time would always go first.
    resting: list[tuple[float, int, Caller]] = field(default_factory=list)

    @property
    def num_busy(self) -> int:
        return len(self.callers) - len(self.resting)


class Turns[R: Hashable]:
    """A queue of prompts. No operation walks it, but for iteration."""

    def __init__(self) -> None:
        self._levels: dict[int, Level] = {}
        self._callers: dict[R, Caller] = {}
        self._head_starts: dict[R, int] = {}
        self._line: list[tuple[Place, int, Caller]] = []
        self._numbers = itertools.count()
        self._num_waiting = 0
        # Room that steps have left unused because no more requests could run. A long
        # prompt would have cost nobody that room, so it counts for those that waited.
        self.unused_tokens = 0

    def __len__(self) -> int:
        return self._num_waiting

    def __iter__(self) -> Iterator[R]:
        for *_, caller in self._line:
            yield from caller.waiting

    def __contains__(self, prompt: R) -> bool:
        """Whether the prompt has tokens to come, in the queue or out of it."""
        return prompt in self._callers

    def add(
        self, prompt: R, name: Hashable, priority: int, num_tokens: int, shared: int = 0
    ) -> None:
        """`shared` of the prompt's tokens begin its caller's last prompt too.

        Both counts only decide its place. Callers are charged what `serve` reports.
        """
        level = self._levels.setdefault(priority, Level())
        if (caller := level.callers.get(name)) is None:
            share = level.even_share
            caller = Caller(name, priority, share, share, next(self._numbers))
            level.callers[name] = caller
        self._lift(caller)
        if not (caller.waiting or caller.started):
            caller.waits_since = self.unused_tokens
        self._callers[prompt] = caller
        caller.waiting[prompt] = num_tokens - shared
        self._head_starts[prompt] = min(shared, MAX_HEAD_START)
        self._num_waiting += 1
        self._seat(caller)

    def peek(self) -> R:
        return next(iter(self._line[0][-1].waiting))

    def take(self, prompt: R) -> None:
        """The prompt leaves the queue, if it is in it."""
        if (caller := self._callers.get(prompt)) and prompt in caller.waiting:
            self._lift(caller)
            caller.started[prompt] = caller.waiting.pop(prompt)
            caller.started_tokens += caller.started[prompt]
            self._num_waiting -= 1
            self._seat(caller)

    def put_back(self, prompt: R) -> None:
        """A prompt that was taken goes to the front of its caller's."""
        caller = self._callers[prompt]
        self._lift(caller)
        caller.waiting[prompt] = caller.started.pop(prompt)
        caller.waiting.move_to_end(prompt, last=False)
        caller.started_tokens -= caller.waiting[prompt]
        self._num_waiting += 1
        self._seat(caller)

    def serve(self, prompt: R, num_tokens: int, tokens_left: int) -> None:
        """A step computes tokens of a prompt that was taken."""
        caller = self._callers[prompt]
        self._lift(caller)
        caller.started_tokens += tokens_left - caller.started[prompt]
        caller.started[prompt] = tokens_left
        level = self._charge(caller, num_tokens)
        if num_tokens and not tokens_left:
            caller.waits_since = self.unused_tokens
        if not tokens_left:
            del caller.started[prompt], self._callers[prompt], self._head_starts[prompt]
        if num_tokens and not tokens_left:
            # Callers come and go, so the share drifts. This one was next in turn,
            # which puts the true share within the prompt that it has just had.
            drifted = max(level.even_share, caller.served_before)
            level.even_share = min(drifted, caller.served)
            caller.served_before = caller.served
        self._seat(caller)
        while level.resting and level.resting[0][0] <= level.even_share:
            del level.callers[level.resting.pop(0)[-1].name]
        if not level.num_busy:
            del self._levels[caller.priority]

    def charge(self, name: Hashable, priority: int, num_tokens: int) -> None:
        """Count generated tokens against a caller that has more prompts to come."""
        level = self._levels.get(priority)
        if level and (caller := level.callers.get(name)) and caller.waiting:
            self._lift(caller)
            self._charge(caller, num_tokens)
            self._seat(caller)

    def forget(self, prompt: R) -> None:
        if prompt in self._callers:
            self.take(prompt)
            self.serve(prompt, 0, 0)

    def last_prompt(self, name: Hashable, priority: int) -> R | None:
        level = self._levels.get(priority)
        if level is None or (caller := level.callers.get(name)) is None:
            return None
        return next(reversed(caller.waiting or caller.started), None)

    def ahead_of(
        self, place: Place, most_prompts: int, most_tokens: int
    ) -> dict[R, tuple[Place, int]]:
        """The first prompts in the queue with an earlier place, and their tokens."""
        found: dict[R, tuple[Place, int]] = {}
        while self._line and len(found) < most_prompts and most_tokens > 0:
            next_place, _, caller = self._line[0]
            if next_place >= place:
                break
            self.take(prompt := self.peek())
            found[prompt] = next_place, max(caller.started[prompt], 1)
            most_tokens -= caller.started[prompt]
        for prompt in reversed(found):
            self.put_back(prompt)
        return found

    def places(self, taken: list[R]) -> dict[R, Place]:
        """The places of prompts that have left the queue, given in their order."""
        counts: dict[Caller, float] = {}
        places = {}
        for prompt in taken:
            caller = self._callers[prompt]
            counts[caller] = counts.get(caller, caller.served) + caller.started[prompt]
            places[prompt] = caller.priority, counts[caller] + caller.waits_since
        return places

    def _charge(self, caller: Caller, num_tokens: int) -> Level:
        level = self._levels[caller.priority]
        caller.served += num_tokens
        level.even_share += num_tokens / level.num_busy
        return level

    def _lift(self, caller: Caller) -> None:
        """Take a caller out of its sorted list, ahead of a change to its counts."""
        if caller.entry:
            entries: list = self._line
            if not caller.waiting:
                entries = self._levels[caller.priority].resting
            del entries[bisect_left(entries, caller.entry)]
            caller.entry = None

    def _seat(self, caller: Caller) -> None:
        if caller.waiting:
            first, num_tokens = next(iter(caller.waiting.items()))
            count = caller.served + caller.started_tokens + num_tokens
            count += caller.waits_since - self._head_starts[first]
            caller.entry = (caller.priority, count), caller.number, caller
            insort(self._line, caller.entry)
        elif not caller.started:
            caller.entry = caller.served, caller.number, caller
            insort(self._levels[caller.priority].resting, caller.entry)
