"""Byte counts as people write and read them."""

import re
from fractions import Fraction

_BINARY_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")

# A bare K, M or G is left out: Kubernetes reads 1G as 10^9 and vLLM as 2^30.
_UNIT_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}

SIZE_PATTERN = (
    r"^\s*(\d+(?:_\d+)*(?:\.\d+)?|\.\d+)(?:\s*([KkMmGgTt](?:[Ii]?[Bb]|[Ii])|[Bb]))?\s*$"
)

# Byte counts end up in 64-bit integers.
_MAX_BYTES = 2**63 - 1


def parse_size(text: str) -> int:
    """Bytes in "512MiB", "0.5 GB", "2Gi" or "4096", rounded down."""
    if match := re.match(SIZE_PATTERN, text):
        unit_bytes = _UNIT_BYTES[(match[2] or "b").lower()]
        size = Fraction(match[1]) * unit_bytes
        # A bare 0.5 is a mistaken share or a forgotten unit, never half a byte.
        if size <= _MAX_BYTES and (unit_bytes > 1 or size.denominator == 1):
            return int(size)
    raise ValueError(f"{text!r} is not a size such as 512MiB, 0.5GB or 4096 (bytes)")


def exact_size(size_bytes: int) -> str:
    """A size that reads back as the same number of bytes."""
    rounded = format_size(size_bytes)
    is_exact = size_bytes < 2**60 and parse_size(rounded) == size_bytes
    return rounded if is_exact else f"{size_bytes} B"


def format_size(size_bytes: int) -> str:
    """A size to one decimal place in a binary unit, such as "3.9 GiB"."""
    value = float(size_bytes)
    for unit in _BINARY_UNITS:
        if abs(round(value, 1)) < 1024 or unit == _BINARY_UNITS[-1]:
            break
        value /= 1024
    return f"{value:.1f}".removesuffix(".0") + f" {unit}"
