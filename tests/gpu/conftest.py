"""These need a GPU, or the phantom: `python -m tests.phantom pytest tests/gpu`."""

import pytest
import torch

from tests import phantom
from tests.gpu.card import Card

needs_phantom = pytest.mark.skipif(not phantom.IS_ON, reason="needs the phantom")


@pytest.fixture(scope="package", autouse=True)
def _needs_a_device():
    if not torch.cuda.is_available():
        missing = phantom.what_is_missing()
        how = f"needs {missing}" if missing else "`python -m tests.phantom` starts"
        pytest.skip(f"needs a GPU or the phantom, which {how}")


@pytest.fixture
def gpu():
    """A card with 1,000 MiB free."""
    if not phantom.IS_ON:
        pytest.skip("needs the phantom")
    card = Card(free_mib=1000)
    yield card
    card.close()
