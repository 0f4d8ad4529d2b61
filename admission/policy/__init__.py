"""The policy: its keys, its file, and edits to it while an engine runs."""

from admission.policy.file import PolicyError, flatten, load_policy, parse_policy
from admission.policy.model import Cache, Latency, Memory, Policy, Queue, Scoring

__all__ = [
    "Cache",
    "Latency",
    "Memory",
    "Policy",
    "PolicyError",
    "Queue",
    "Scoring",
    "flatten",
    "load_policy",
    "parse_policy",
]
