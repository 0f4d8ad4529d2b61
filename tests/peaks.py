"""Peak memory as the allocators report it, knowing nothing of the cost model."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch.autograd.profiler import profile


def peak_bytes(function: Callable[[], object], device: str = "cpu") -> int:
    """The most that torch held for `function` at once, results and scratch included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(profile_memory=True) as trace:
        function()
    events = [e for e in trace.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
