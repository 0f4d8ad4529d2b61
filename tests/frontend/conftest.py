import asyncio
import os
import zlib
from unittest import mock

import numpy as np
import pytest

from tests.support import FLAG

# What stock treats apart: -inf, the floor of -9999, exponents and both zeros.
AWKWARD = np.array(
    [-np.inf, -1e17, -20000, -9999, -1e-4, -9.9e-5, -1e-7, -1e-40, -0.0, 0.0, -1, 2.5],
    np.float32,
)


def awkward_scores(targets, top_k):
    """Seeded by the targets. Half the ids are single bytes, so texts collide."""
    rng = np.random.default_rng(zlib.crc32(repr(targets).encode()))
    ids = np.empty((len(targets), top_k + 1), np.int32)
    for row, target in zip(ids, targets, strict=True):
        row[0] = target
        row[1:] = rng.choice(min(max(2 * top_k, 512), 2048), top_k, replace=False)
        if top_k and target not in row[1:] and rng.random() < 0.5:
            row[rng.integers(1, top_k + 1)] = target
    logprobs = -rng.exponential(5, ids.shape).astype(np.float32)
    odd = rng.random(ids.shape) < 0.2
    logprobs[odd] = rng.choice(AWKWARD, odd.sum())
    return ids, logprobs, rng.integers(1, 2048, len(targets))


@pytest.fixture(scope="package")
def run():
    """Runs a coroutine on the one event loop that the synthetic servers share."""
    with asyncio.Runner() as runner:
        yield lambda coroutine: runner.run(asyncio.wait_for(coroutine, 60))


@pytest.fixture(scope="package")
def serve(run, models, tmp_path_factory):
    """Builds a synthetic server: stock with no policy, else with the plugin."""
    from tests.support.synthetic_server import synthetic_server

    def build(policy, *flags, model=None):
        env = {}
        if policy is not None:
            path = tmp_path_factory.mktemp("policy") / "policy.yaml"
            path.write_text(policy)
            env, flags = {"ADMISSION_POLICY": str(path)}, (*flags, FLAG)
        with mock.patch.dict(os.environ, env):
            return run(
                synthetic_server(
                    str(model or models("llama")),
                    awkward_scores,
                    "--max-logprobs=-1",
                    "--enable-scale-out",
                    *flags,
                )
            )

    return build


@pytest.fixture(scope="package")
def stock(serve):
    return serve(None)


@pytest.fixture(scope="package")
def ours(serve):
    return serve("")
