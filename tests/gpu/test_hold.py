"""The worker's memory and its sampling stage, on torch's real allocator."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker as VllmWorker

from admission.controller.budget import Budget
from admission.controller.plan import Job, Span, StepPlan
from admission.cost.sampler import SamplerShape
from admission.cost.step import Load, Output, Shapes
from admission.cost.tiling import HeadShape
from admission.engine.settings import Settings, attach_settings
from admission.engine.worker import subclasses
from admission.engine.worker.memory import PEAK_WITH_GAPS, results_to_host
from admission.engine.worker.stage import READING_INTERVAL_STEPS, SamplingStage
from admission.engine.worker.stopwatch import Stopwatch
from admission.headroom.hold import SMALL_POOL_BYTES, SPARE_BYTES
from admission.policy import Memory, Policy
from tests.gpu.card import DEVICE, MIB, empty

PEAK = 300 * MIB
HELD = round(PEAK_WITH_GAPS * PEAK)
SIZINGS = ["extensible", "utilization", "kv_cache_memory_bytes"]


class Runner(GPUModelRunner):
    def __init__(self, forward):
        self.device, self.forward, self.prompt_logprobs_worker = DEVICE, forward, None
        self.encoder_cache = SimpleNamespace(encoder_outputs={})
        self.model_config = SimpleNamespace(dtype=torch.uint8)
        self.vllm_config = SimpleNamespace(ec_transfer_config=None)

    def profile_run(self):
        self.forward()


class StockWorker(VllmWorker):
    """What vLLM's worker does to memory, for each way of sizing the KV cache."""

    def __init__(self, gpu, sizing="extensible", enforce=True, spare_mib=200):
        self.model_runner = Runner(self.forward)
        self.parallel_config = SimpleNamespace(worker_extension_cls="")
        is_given = sizing == "kv_cache_memory_bytes"
        self.cache_config = SimpleNamespace(kv_cache_memory_bytes=int(is_given))
        self.vllm_config = SimpleNamespace(scheduler_config=SimpleNamespace())
        policy = Policy(mode="enforce" if enforce else "observe")
        attach_settings(self.vllm_config, Settings(SimpleNamespace(policy=policy)))
        self.load_model()
        self.memory = self.admission_memory
        self.model_runner.profile_run()
        torch.cuda.empty_cache()
        if sizing == "utilization":
            self.peak_activation_memory = PEAK + 70 * MIB
            self.cudagraph_memory_estimate = 70 * MIB
        if sizing == "extensible":
            self.model_runner.extensible_kv_cache = SimpleNamespace(
                reserved_headroom_bytes=PEAK, torch_reserve_growth_bytes=PEAK
            )
        self.kv_bytes = gpu.free - (HELD if enforce else PEAK) - spare_mib * MIB
        self.kv_cache = empty(self.kv_bytes)
        if sizing != "extensible":
            empty(100 * MIB)  # the sampler's buffers, left in the cache on purpose
        self.memory.take()

    def forward(self):
        """The largest step. It returns the hidden states."""
        hidden = empty(20 * MIB)
        return [hidden, empty(280 * MIB - 4096), empty(4096)][0]

    def sleep(self, level=1):
        self.discard(("kv_cache",))

    def discard(self, tags):
        self.kv_cache = None
        torch.cuda.empty_cache()

    def wake_up(self, tags=None):
        torch.cuda.empty_cache()
        if tags is None or "kv_cache" in tags:
            self.kv_cache = empty(self.kv_bytes)

    def reload_weights(self):
        torch.cuda.empty_cache()

    finish_weight_update = load_model = reload_weights


class Worker(subclasses.Worker, StockWorker):
    pass


def stage_of(worker):
    one_rank = SimpleNamespace(
        size=1, is_first=True, least_of=list, most=lambda *values: values
    )
    shapes = Shapes(
        HeadShape(32_000, 64, 2, device="cuda"), SamplerShape(32_000, 2, device="cuda")
    )
    stage = SamplingStage(
        shapes, worker.memory, one_rank, Stopwatch(DEVICE), lambda: True
    )
    stage.is_warming_up = False
    return stage


def report_of(stage):
    return stage.finish()


def test_with_nothing_held_a_neighbour_ends_the_forward_pass(gpu):
    worker = Worker(gpu, enforce=False)
    gpu.neighbour_takes_all()
    with pytest.raises(torch.OutOfMemoryError):
        worker.forward()


@pytest.mark.parametrize("sizing", SIZINGS)
def test_a_neighbour_cannot_take_the_profiled_peak(gpu, sizing):
    worker = Worker(gpu, sizing)
    # What is left to others, give or take a segment's rounding.
    assert gpu.free == pytest.approx(200 * MIB, abs=2 * MIB)
    for _ in range(2):
        gpu.neighbour_takes_all()
        worker.forward()
    assert worker.memory.headroom_bytes() == pytest.approx(HELD, abs=2 * MIB)


@pytest.mark.parametrize("cause", ["a larger step", "sleep", "the worker's own code"])
def test_what_can_still_end_an_engine_and_what_cures_it(gpu, cause):
    worker, taken = Worker(gpu), []
    if cause == "sleep":
        worker.sleep()
    gpu.neighbour_takes_all()
    if cause == "the worker's own code":
        taken.append(empty(PEAK))
    step = {"a larger step": lambda: empty(2 * PEAK), "sleep": worker.wake_up}
    with pytest.raises(torch.OutOfMemoryError):
        step.get(cause, worker.forward)()
    taken.clear()
    gpu.neighbour_leaves()
    step.get(cause, worker.forward)()


def test_a_step_fits_though_its_tensors_leave_gaps(gpu):
    Worker(gpu, spare_mib=0)
    gpu.neighbour_takes_all()
    first, hidden = empty(100 * MIB), empty(20 * MIB)
    del first
    assert hidden.nbytes + empty(280 * MIB).nbytes == PEAK


def test_observe_mode_changes_nothing(gpu):
    worker = Worker(gpu, "utilization", enforce=False)
    assert gpu.reserved == worker.kv_bytes + 100 * MIB
    before = gpu.reserved, torch.cuda.max_memory_allocated()
    stage = stage_of(worker)
    stage.sent_plan = StepPlan(Load(1), 1)
    stage.begin()
    assert report_of(stage).headroom_bytes == 500 * MIB
    assert (gpu.reserved, torch.cuda.max_memory_allocated()) == before


def test_scoring_keeps_within_what_is_held(gpu):
    memory = Worker(gpu).memory
    budget = Budget(
        memory.headroom_bytes(), memory.reserve_bytes, memory.allowed_bytes()
    )
    assert budget.headroom_bytes == HELD + 200 * MIB
    assert budget.step_bytes(Memory(headroom_share=1)) == PEAK + 32 * MIB


def test_when_the_peak_does_not_fit_some_memory_is_left_outside_torch(gpu):
    Worker(gpu, "kv_cache_memory_bytes", spare_mib=-200)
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


def test_what_sleep_could_not_give_back_is_not_held_twice(gpu):
    worker = Worker(gpu)
    awake, trainers_tensor = gpu.free, empty(20 * MIB)
    for _ in range(3):
        worker.sleep()
        worker.wake_up()
        assert gpu.free >= awake - trainers_tensor.nbytes


def test_what_the_profile_run_keeps_is_no_part_of_the_peak(gpu):
    class KeepsAWorkspace(Worker):
        def forward(self):
            self.workspace = getattr(self, "workspace", None) or [empty(250 * MIB)]
            return super().forward()

    worker = KeepsAWorkspace(gpu, "kv_cache_memory_bytes", spare_mib=100)
    assert worker.memory.allowed_bytes() == pytest.approx(PEAK + 32 * MIB, abs=MIB)
    assert gpu.free == pytest.approx(100 * MIB, abs=2 * MIB)


def test_memory_is_held_for_each_stream_that_the_model_uses(gpu):
    stream = torch.cuda.Stream()

    class UsesAnotherStream(Worker):
        def forward(self):
            hidden = super().forward()
            with torch.cuda.stream(stream):
                return hidden, empty(2 * SPARE_BYTES), empty(4096)

    worker = UsesAnotherStream(gpu, spare_mib=200)
    for _ in range(2):
        gpu.neighbour_takes_all()
        worker.forward()
        worker.finish_weight_update()


def test_an_encoder_s_cached_outputs_are_kept_apart(gpu):
    class HasAnEncoder(Worker):
        def encode(self, name, mib):
            activations = empty(150 * MIB)
            cache = self.model_runner.encoder_cache.encoder_outputs
            cache.update([(name, empty(mib * MIB))])
            del activations

        def forward(self):
            if not hasattr(self, "kv_cache"):  # vLLM's profile fills the cache
                self.encode("dummy", 40)
                self.model_runner.encoder_cache.encoder_outputs.clear()
            return super().forward()

    worker = HasAnEncoder(gpu)
    for name in range(20):
        gpu.neighbour_takes_all()
        worker.model_runner.encoder_cache.encoder_outputs.pop(name - 3, None)
        worker.encode(name, 13)
        worker.forward()
    worker.model_runner.encoder_cache.encoder_outputs.clear()
    worker.sleep()
    assert gpu.reserved == 0


def test_a_weight_update_empties_the_cache_only_while_it_runs(gpu):
    worker = Worker(gpu)
    worker.finish_weight_update()
    gpu.neighbour_takes_all()
    worker.forward()


def test_what_a_trainer_frees_is_not_held(gpu):
    worker = Worker(gpu)
    worker.kv_cache = None
    torch.cuda.empty_cache()
    for _ in range(3):
        worker.memory.restore()
    assert gpu.reserved == HELD + 32 * MIB + SMALL_POOL_BYTES + SPARE_BYTES


@pytest.mark.parametrize("leaves_device", [False, True])
def test_a_result_that_stayed_on_the_device_would_split_the_segment(gpu, leaves_device):
    worker = Worker(gpu, spare_mib=0)
    hidden, tile = worker.forward(), empty(200 * MIB)
    results = {"logprobs": empty(2 * MIB)}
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
        return empty(rows * 150 * MIB).nbytes

    for _ in range(3):
        stage.begin()
        assert stage.attempt_ever_smaller(work, 8) == 300 * MIB
        assert report_of(stage).failed_allocations == 2
        gpu.neighbour_takes_all()
        worker.forward()


def test_code_outside_torch_is_lent_memory_though_the_hidden_states_pin_most(gpu):
    worker = Worker(gpu)
    stage = stage_of(worker)
    gpu.neighbour_takes_all()
    hidden = worker.forward()
    stage.begin()
    assert stage.attempt_ever_smaller(
        lambda rows: gpu.allocate_outside_torch(60 * MIB) or True, 1
    )
    assert report_of(stage).failed_allocations == 1
    del hidden
    gpu.neighbour_takes_all()
    worker.forward()


def test_plain_steps_take_no_reading_and_small_ones_take_few(gpu, monkeypatch):
    worker, readings = Worker(gpu), []
    stage, read = stage_of(worker), worker.memory.probe.usage
    monkeypatch.setattr(
        worker.memory.probe, "usage", lambda: readings.append(1) or read()
    )
    stage.begin()
    assert stage.finish() is None
    assert not readings

    job = Job(Output(1), (Span("a", 0, 19),), 19)
    stage.sent_plan = StepPlan(Load(1, scoring_rows=19, top_k=1), 1, (job,))
    steps_with_readings = 0
    for _ in range(2 * READING_INTERVAL_STEPS):
        readings.clear()
        stage.begin()
        assert report_of(stage).headroom_bytes == HELD + 200 * MIB
        steps_with_readings += bool(readings)
    assert steps_with_readings == 2
