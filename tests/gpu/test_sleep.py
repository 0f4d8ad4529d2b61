"""A sleeping engine leaves a trainer what stock would."""

import pytest

from tests.gpu.engines import FLASHINFER, free_mib, full_size, needs_nvcc
from tests.gpu.neighbour import neighbour
from tests.gpu.traffic import CHAT, Group, send, send_mixed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

OPTIONS = {"enable_sleep_mode": True, "gpu_memory_utilization": 0.6}


def cycle(llm, images):
    """The free MiB while asleep, and once awake again."""
    send(llm, Group(256, 60, None, CHAT), Group(1, 500, 1, {}, images))
    llm.sleep(2)  # level 1 would copy the weights to the host's real memory
    asleep = free_mib()
    llm.wake_up()
    return asleep, free_mib()


@pytest.mark.parametrize(
    ("model", "env", "images"),
    [pytest.param("8B", FLASHINFER, 0, marks=needs_nvcc), ("LLaVA-7B", {}, 2)],
    ids=["8B", "images"],
)
def test_ten_cycles_and_then_a_neighbour(model, env, images):
    with full_size(model, plugin=False, env=env, **OPTIONS) as llm:
        stock_asleep, _ = cycle(llm, images)
    with full_size(model, env=env, **OPTIONS) as llm:
        at_start = free_mib()
        asleep, awake = zip(*(cycle(llm, images) for _ in range(10)), strict=True)
        print(f"MiB free asleep: stock {stock_asleep}, ours {asleep}")
        assert min(asleep) >= stock_asleep - 160
        assert max(asleep) - min(asleep) <= 2
        assert min(awake) >= at_start - 32
        with neighbour() as take_the_rest:
            send_mixed(llm, seed=0, before_each=take_the_rest, images=bool(images))
