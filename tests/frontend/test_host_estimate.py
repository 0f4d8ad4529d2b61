"""The host gate's estimate against the peak that it is meant to bound."""

import shutil

import numpy as np
import pytest

from tests.support import model_folder, peaks
from tests.support.model_files import make_tokenizer

# Words of up to four letters, with ids of five digits as in a real vocabulary.
VOCAB_SIZE = 32_000
WORDS = np.random.default_rng(0).permutation(np.arange(20_000, VOCAB_SIZE - 1))[:2000]
# With one emoji in it, a Python string takes four bytes for every character.
WORDS[2] = VOCAB_SIZE - 1
QUICK = {("objects", 20), ("flat", 1000), ("echo", 20), ("chat", 1000)}


def plausible_scores(targets, top_k):
    """Every other target is also the likeliest token."""
    rng = np.random.default_rng(len(targets))
    ids = np.empty((len(targets), top_k + 1), np.int32)
    ids[:] = WORDS[: top_k + 1]
    ids[:, 0] = targets
    ids[::2, 1:2] = ids[::2, :1]
    logprobs = rng.random(ids.shape, np.float32)
    logprobs *= -15
    return ids, logprobs, rng.integers(1, 500, len(targets))


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    model = model_folder("llama", vocab_size=VOCAB_SIZE, max_position_embeddings=2**15)
    model = shutil.copytree(model, tmp_path_factory.mktemp("emoji") / "model")
    tokenizer = make_tokenizer(VOCAB_SIZE - 1)
    tokenizer.add_tokens("\N{GRINNING FACE}")
    tokenizer.save_pretrained(model)
    server = serve("", model=model).keep_pace()
    server.core.scores = plausible_scores
    server.core.tokens = lambda prompt, length: np.resize(WORDS[-100:], length).tolist()
    return server


@pytest.mark.parametrize(
    ("name", "top_k"),
    [
        case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow)
        for case in peaks.cases()
    ],
)
def test_the_estimate_is_never_low_and_at_most_half_again(run, server, name, top_k):
    estimate, peak = run(peaks.measure(server, name, top_k, WORDS[-500:].tolist()))
    assert peak <= estimate <= 1.5 * peak
