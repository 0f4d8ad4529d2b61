import os

import pytest

from admission import testbed

# Before any test module imports Triton. ADMISSION_TESTBED=0 leaves a GPU visible.
os.environ.setdefault("ADMISSION_TESTBED", "1")
# Tests read the log, and importing a benchmark would quieten it.
os.environ["VLLM_LOGGING_LEVEL"] = "INFO"
testbed.register()


@pytest.fixture(scope="session")
def models():
    """`models("llama")` is the folder of a small random model."""
    from tests.support.models import model_folder

    return model_folder
