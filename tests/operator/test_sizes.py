import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.policy.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("1", 1),
        ("4096 B", 4096),
        ("1_000_000", 10**6),
        ("512MiB", 512 * 2**20),
        (" 512 mib ", 512 * 2**20),
        ("512\N{NO-BREAK SPACE}MiB", 512 * 2**20),
        ("2Gi", 2 * 2**30),
        ("0.5GB", 5 * 10**8),
        (".5 KiB", 512),
        ("4.35GB", 4_350_000_000),  # a float would give one byte less
    ],
)
def test_parses(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "MiB", "-1", "0.5", "1,5GB", "512M", "1 GiB each", "inf", "9999999TiB"]
)
def test_rejects_what_is_ambiguous_or_no_size(text):
    with pytest.raises(ValueError, match="is not a size such as"):
        parse_size(text)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (2**20 - 1, "1 MiB"),
        (200 * 2**20, "200 MiB"),
        (8192 * 128_256 * 4, "3.9 GiB"),
        (2**52, "4096 TiB"),
    ],
)
def test_formats(size, text):
    assert format_size(size) == text


@settings(derandomize=True)
@given(st.integers(0, 2**60))
def test_a_formatted_size_reads_back_within_its_rounding(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)
