"""The worker's memory and its sampling stage, on a fake GPU."""

from types import SimpleNamespace

import pytest
import torch

from admission.controller.budget import Budget
from admission.controller.plan import Job, Span, StepPlan, StepReport
from admission.cost.sampler import SamplerShape
from admission.cost.scoring import HeadShape
from admission.cost.step import Load, Output, Shapes
from admission.engine.messages import REPORT_KEY
from admission.engine.worker.memory import WorkerMemory, results_to_host
from admission.engine.worker.stage import READING_INTERVAL_STEPS, SamplingStage
from admission.engine.worker.stopwatch import Stopwatch
from admission.policy import Memory
from tests.headroom.gpu import DEVICE, MIB

PEAK = 300 * MIB
SIZINGS = ["extensible", "utilization", "kv_cache_memory_bytes"]


class Worker:
    """What vLLM's worker does to memory, for each way of sizing the KV cache."""

    def __init__(self, gpu, sizing="extensible", enforce=True, spare_mib=200):
        self.gpu, self.sizing = gpu, sizing
        self.model_runner = SimpleNamespace(device=DEVICE, profile_run=self.forward)
        self.parallel_config = SimpleNamespace(worker_extension_cls="")
        is_given = sizing == "kv_cache_memory_bytes"
        self.cache_config = SimpleNamespace(kv_cache_memory_bytes=int(is_given))
        self.memory = WorkerMemory(self, enforce)
        self.memory.install()
        self.memory.set_reserve_aside()
        self.model_runner.profile_run()
        gpu.empty_cache()
        if sizing == "utilization":
            self.peak_activation_memory = PEAK + 70 * MIB
            self.cudagraph_memory_estimate = 70 * MIB
        if sizing == "extensible":
            self.model_runner.extensible_kv_cache = SimpleNamespace(
                reserved_headroom_bytes=PEAK - 50 * MIB, torch_reserve_growth_bytes=PEAK
            )
        self.kv_bytes = gpu.free - PEAK - spare_mib * MIB
        self.kv_cache = gpu.empty(self.kv_bytes)
        if sizing != "extensible":
            gpu.empty(100 * MIB)  # the sampler's buffers, left in the cache on purpose
        self.memory.take()

    def forward(self):
        """The largest step. It returns the hidden states."""
        hidden = self.gpu.empty(20 * MIB)
        return [hidden, self.gpu.empty(280 * MIB - 4096), self.gpu.empty(4096)][0]

    def sleep(self, level=1):
        self.discard(("kv_cache",))

    def discard(self, tags):
        self.kv_cache = None
        self.gpu.empty_cache()

    def wake_up(self, tags=None):
        self.gpu.empty_cache()
        if tags is None or "kv_cache" in tags:
            self.kv_cache = self.gpu.empty(self.kv_bytes)

    def reload_weights(self):
        self.gpu.empty_cache()

    finish_weight_update = reload_weights


def stage_of(worker):
    one_rank = SimpleNamespace(
        size=1, is_first=True, least=lambda value: value, most=lambda *values: values
    )
    shapes = Shapes(
        HeadShape(32_000, 64, 2, device="cuda"), SamplerShape(32_000, 2, device="cuda")
    )
    stage = SamplingStage(shapes, worker.memory, one_rank, Stopwatch(DEVICE))
    stage.is_warming_up = False
    return stage


def report_of(stage):
    return StepReport(*stage.finish()[REPORT_KEY].tolist())


def test_with_nothing_held_a_neighbour_ends_the_forward_pass(gpu):
    worker = Worker(gpu, enforce=False)
    gpu.neighbour_takes_all()
    with pytest.raises(torch.OutOfMemoryError):
        worker.forward()


@pytest.mark.parametrize("sizing", SIZINGS)
def test_a_neighbour_cannot_take_the_profiled_peak(gpu, sizing):
    worker = Worker(gpu, sizing)
    # What gpu_memory_utilization leaves to others, give or take a segment's rounding.
    assert gpu.free == pytest.approx(200 * MIB, abs=2 * MIB)
    for _ in range(2):
        gpu.neighbour_takes_all()
        worker.forward()
    assert worker.memory.headroom_bytes() == pytest.approx(PEAK, abs=2 * MIB)


def test_observe_mode_changes_nothing(gpu):
    worker = Worker(gpu, "utilization", enforce=False)
    assert gpu.reserved == worker.kv_bytes + 100 * MIB
    before = gpu.reserved, gpu.peak
    stage = stage_of(worker)
    stage.sent_plan = StepPlan(Load(1), 1)
    stage.begin()
    assert report_of(stage).headroom_bytes == 500 * MIB
    assert (gpu.reserved, gpu.peak) == before


def test_scoring_keeps_within_what_is_held(gpu):
    memory = Worker(gpu).memory
    budget = Budget(
        memory.headroom_bytes(), memory.reserve_bytes, memory.allowed_bytes()
    )
    assert budget.headroom_bytes == PEAK + 200 * MIB
    assert budget.step_bytes(Memory(headroom_share=1)) == PEAK + 32 * MIB


def test_when_the_peak_does_not_fit_some_memory_is_left_outside_torch(gpu):
    Worker(gpu, "kv_cache_memory_bytes", spare_mib=-100)
    assert gpu.free == 32 * MIB


@pytest.mark.parametrize("sizing", SIZINGS)
def test_sleep_gives_it_back_and_waking_takes_it_again(gpu, sizing):
    worker = Worker(gpu, sizing)
    worker.sleep()
    worker.memory.headroom_bytes()
    worker.wake_up(["weights"])
    worker.reload_weights()
    assert gpu.reserved == 0
    worker.wake_up(["kv_cache"])
    gpu.neighbour_takes_all()
    worker.forward()


def test_a_weight_update_empties_the_cache_only_while_it_runs(gpu):
    worker = Worker(gpu)
    worker.finish_weight_update()
    gpu.neighbour_takes_all()
    worker.forward()


def test_what_a_trainer_frees_is_not_held(gpu):
    worker = Worker(gpu)
    worker.kv_cache = None
    gpu.empty_cache()
    for _ in range(3):
        worker.memory.restore()
    assert gpu.reserved == PEAK + 48 * MIB


@pytest.mark.parametrize("leaves_device", [False, True])
def test_a_result_that_stayed_on_the_device_would_split_the_segment(gpu, leaves_device):
    worker = Worker(gpu, spare_mib=0)
    hidden, tile = worker.forward(), gpu.empty(128 * MIB)
    results = {"logprobs": gpu.empty(2 * MIB)}
    del hidden, tile
    if leaves_device:
        results = results_to_host(results)
        worker.forward()
    else:
        with pytest.raises(torch.OutOfMemoryError):
            worker.forward()


def test_the_cache_is_held_again_before_a_failed_allocation_is_retried(gpu):
    worker = Worker(gpu)
    stage = stage_of(worker)

    def work(rows):
        gpu.neighbour_takes_all()
        return gpu.empty(rows * 100 * MIB).nbytes

    for _ in range(3):
        stage.begin()
        assert stage.attempt_ever_smaller(work, 8) == 200 * MIB
        assert report_of(stage).failed_allocations == 2
        gpu.neighbour_takes_all()
        worker.forward()


def test_code_outside_torch_is_lent_the_cache_for_its_retry(gpu):
    worker = Worker(gpu)
    stage = stage_of(worker)
    gpu.neighbour_takes_all()
    stage.begin()
    assert stage.attempt_ever_smaller(
        lambda rows: gpu.allocate_outside_torch(4 * MIB) or True, 1
    )
    assert report_of(stage).failed_allocations == 1
    gpu.neighbour_takes_all()
    worker.forward()


def test_plain_steps_take_no_reading_and_small_ones_take_few(gpu, monkeypatch):
    worker, readings = Worker(gpu), []
    stage, read = stage_of(worker), worker.memory.probe.usage
    monkeypatch.setattr(
        worker.memory.probe, "usage", lambda: readings.append(1) or read()
    )
    stage.begin()
    assert stage.finish() == {}
    assert not readings

    job = Job(Output(1), (Span("a", 0, 19),), 19)
    stage.sent_plan = StepPlan(Load(1, scoring_rows=19, top_k=1), 1, (job,))
    steps_with_readings = 0
    for _ in range(2 * READING_INTERVAL_STEPS):
        readings.clear()
        stage.begin()
        assert report_of(stage).headroom_bytes == 500 * MIB
        steps_with_readings += bool(readings)
    assert steps_with_readings == 2
