"""What starting an engine and starting a server have in common."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from admission.testbed import is_set

FLAG = "--scheduler-cls=admission.Scheduler"
MIB = 1 << 20
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}

# Imported once by the parent, so that no forked process has to import them.
PRELOADED_MODULES = [
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.transformers",  # runs Llama
]
if is_set("ADMISSION_TESTBED"):  # these would take a GPU's streams away
    PRELOADED_MODULES[:0] = ["admission.testbed.worker"]
    PRELOADED_MODULES += ["admission.testbed.experts"]


@contextmanager
def launch_env(headroom, policy, env):
    """Yield a scratch folder and the variables that carry the arguments."""
    with tempfile.TemporaryDirectory(prefix="admission-") as name:
        folder, variables = Path(name), {}
        if headroom is not None:
            variables["ADMISSION_TESTBED_HEADROOM"] = str(headroom)
        if policy is not None:
            (folder / "policy.yaml").write_text(policy)
            variables["ADMISSION_POLICY"] = str(folder / "policy.yaml")
        yield folder, variables | (env or {})
