"""A stretch of time in which the weights are not known to have changed."""

import secrets
from dataclasses import dataclass, field


@dataclass(eq=False)
class Epoch:
    # Empty only while the prefix cache holds no block from an earlier epoch.
    salt: str = field(default_factory=lambda: secrets.token_hex(8))
    # The first fingerprint: for each depth of scrutiny, a checksum from each rank.
    checksums: list[list[int]] = field(default_factory=list)
    # Whether a step has been told to take it.
    is_read: bool = False

    def matches(self, checksums: list[list[int]]) -> bool:
        self.checksums += checksums[len(self.checksums) :]
        return checksums == self.checksums[: len(checksums)]
