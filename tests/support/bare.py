"""vLLM's real scheduler with a scripted worker, which answers in microseconds."""

import dataclasses
import functools
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from admission.engine.messages import Tags, WorkerProfile, plan_in, set_tags
from admission.engine.scheduler.startup import shapes_from_config
from admission.engine.settings import settings_of
from admission.policy import parse_policy
from tests.support.bare_worker import HIDDEN_BYTES, NEW_TOKEN, BareWorker
from tests.support.engines import core_of, engine, models_inspected_here
from tests.support.models import model_folder

BLOCK_SIZE = 16


@functools.cache
def config_for(family="llama", drafts=0, **options):
    options = {
        "block_size": BLOCK_SIZE,
        "max_num_seqs": 32,
        "dtype": "float32",
    } | options
    if drafts:
        options["speculative_config"] = {
            "method": "ngram",
            "num_speculative_tokens": drafts,
            "prompt_lookup_max": 2,
        }
    model = str(model_folder(family))
    with models_inspected_here():
        arguments = EngineArgs(model, skip_tokenizer_init=True, **options)
        return arguments.create_engine_config()


@functools.cache
def _kv_cache_config(model, block_size):
    with engine(model, block_size=block_size) as llm:
        assert core_of(llm).scheduler.block_size == block_size
        return core_of(llm).scheduler.kv_cache_config


def _with_drafts(group, drafts):
    """A recurrent state needs a block for each draft."""
    manager = group.manager_config
    if not hasattr(manager.params, "num_speculative_blocks"):
        return group
    params = dataclasses.replace(manager.params, num_speculative_blocks=drafts)
    manager = dataclasses.replace(manager, params=params)
    return dataclasses.replace(group, manager_config=manager)


def scheduler_for(config, blocks=1000):
    config.cache_config.num_gpu_blocks = blocks
    block_size = config.cache_config.block_size
    kv_config = _kv_cache_config(config.model_config.model, block_size)
    groups = kv_config.kv_cache_groups
    if drafts := config.num_speculative_tokens:
        groups = [_with_drafts(group, drafts) for group in groups]
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=dataclasses.replace(
            kv_config, num_blocks=blocks, kv_cache_groups=groups
        ),
        structured_output_manager=StructuredOutputManager(config),
        block_size=block_size,
    )


class Unfinished(AssertionError):
    pass


class BareEngine:
    """Steps as `EngineCore` does, with as many in flight."""

    def __init__(
        self,
        policy="",
        headroom=1 << 30,
        blocks=1000,
        plugin=True,
        sealed=False,
        **options,
    ):
        if plugin:
            options["scheduler_cls"] = "admission.Scheduler"
        self.config = config_for(**options)
        if settings := settings_of(self.config):
            shapes = shapes_from_config(self.config)
            shapes = dataclasses.replace(shapes, hidden_bytes=HIDDEN_BYTES)
            settings.profile = WorkerProfile(headroom, 0, shapes)
            settings.policy_source.policy = parse_policy(policy.encode(), origin="test")
            settings.core_is_in_process, settings.is_known_program = not sealed, True
        self.scheduler = scheduler_for(self.config, blocks)
        if plugin:
            self.scheduler.lender.step_tokens = 400  # as for 8B on an H100
        self.worker = BareWorker(self.scheduler, blocks, headroom)
        self.scores, self.hidden, self.errors, self.finished = {}, {}, {}, []
        # The requests that were given a token which rests on the wrong KV.
        self.misled = set()
        self.computed_tokens = 0
        self.last_plan = None
        self._silent_steps = 0
        self._in_flight, self._has_lost_steps = deque(), False
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(self.scheduler.block_size, sha256)

    def add(self, req_id, prompt, params, call=None, tags=None, **options):
        self.worker.add(req_id, prompt, params.max_tokens)
        if call:
            set_tags(params := params.clone(), Tags(call, **tags or {}))
        self.scheduler.add_request(
            Request(req_id, prompt, params, None, block_hasher=self._hasher, **options)
        )

    def set_policy(self, text):
        self.scheduler.controller.policy = parse_policy(text.encode(), origin="test")
        self.scheduler.tick()

    def step(self):
        """Schedule one step, and give each request's tokens in it."""
        scheduled = self.scheduler.schedule()
        self.computed_tokens += scheduled.total_num_scheduled_tokens
        self._in_flight.append((scheduled, self.execute(scheduled)))
        if len(self._in_flight) >= self.config.max_concurrent_batches:
            self._take_output()
        return scheduled.num_scheduled_tokens

    def lose_a_step(self):
        """It fails in the worker, and vLLM's fault recovery recomputes what runs."""
        scheduler = self.scheduler
        self.worker.execute(scheduler.schedule(), is_lost=True)
        # vLLM forgets these, with the plugin or without, and plain requests read them.
        for saved in self.worker.checkpoints.values():
            scheduler.kv_cache_manager.evict_blocks({i for _, i in saved.values()})
        self._in_flight.clear()
        self._has_lost_steps = True
        sentinel = SimpleNamespace(engine=self)
        EngineCoreSentinel._clear_contaminated_blocks(sentinel)
        while scheduler.running:
            scheduler._preempt_request(scheduler.running.pop(), 0.0)
        for request in scheduler.requests.values():
            request.num_in_flight_tokens = request.num_stale_output_tokens = 0

    def run(self, most_steps=5000):
        """Step to the end, and give the steps that were not empty."""
        steps, self._silent_steps = [], 0
        while self.scheduler.has_requests():
            steps.append(self.step())
            if self._silent_steps > 200 or len(steps) >= most_steps:
                raise Unfinished(f"{len(self.scheduler.requests)} requests are left")
        while self._in_flight:
            self._take_output()
        return [step for step in steps if step]

    def counts(self):
        """The counters' growth since the last call."""
        self.scheduler.tick()
        counts = Counter()
        for name, labels, values in self.scheduler.tally.drain():
            counts[name, *labels[:1]] += sum(values)
        return counts

    def execute(self, scheduled):
        self.last_plan = plan_in(scheduled)
        return self.worker.execute(scheduled)

    def _take_output(self):
        scheduler = self.scheduler
        batches = scheduler.update_from_output(*self._in_flight.popleft())
        if (
            scheduler.num_spec_tokens
            and not self.config.scheduler_config.async_scheduling
        ):
            req_ids = [request.request_id for request in scheduler.running]
            drafts = [[NEW_TOKEN] * scheduler.num_spec_tokens for _ in req_ids]
            scheduler.update_draft_token_ids(DraftTokenIds(req_ids, drafts))
        self._silent_steps += 1
        for output in batches[0].outputs if batches else ():
            self._silent_steps = 0
            req_id = output.request_id
            if set(output.new_token_ids) - {NEW_TOKEN}:
                self.misled.add(req_id)
            if (tensors := output.new_prompt_logprobs_tensors) is not None:
                ids, logprobs, ranks = (tensor.numpy() for tensor in tensors[:3])
                wide, is_sound = ranks[:, None] + np.arange(ids.shape[1]), ranks != -1
                assert req_id not in self.scores
                assert (ids == wide)[is_sound].all()
                assert (logprobs == wide)[is_sound].all()
                self.scores[req_id] = ranks.tolist(), ids.shape[1] - 1
            if (hidden := output.prompt_token_id_logprobs) is not None:
                self.hidden[req_id] = hidden[:, -1].nan_to_num(-1).tolist()
            if output.error:
                self.errors[req_id] = output.error
            elif output.finished:
                self.finished.append(req_id)

    def assert_at_rest(self):
        scheduler = self.scheduler
        scheduler.tick()
        assert not self.misled
        assert not (scheduler.controller.records or scheduler.controller._demands)
        # A lost step is known to be lost only once a later one has returned.
        assert self._has_lost_steps or not scheduler._steps_in_flight
        assert not scheduler.controller._waiting
        assert not (
            any(vars(scheduler._parking).values()) or scheduler.lender._arrivals
        )
        assert scheduler.kv_cache_manager.usage == 0


class TimedEngine(BareEngine):
    """A step takes 10 ms, and 0.1 ms for each token and again for each scored row."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.now, self.seconds = 1.0, []
        if options.get("plugin", True):
            self.scheduler.controller.clock = lambda: self.now

    def execute(self, scheduled):
        output = super().execute(scheduled)
        rows = self.last_plan.load.scoring_rows if self.last_plan else 0
        self.seconds.append(0.01 + 1e-4 * (scheduled.total_num_scheduled_tokens + rows))
        return output

    def _take_output(self):
        self.now += self.seconds[-len(self._in_flight)]
        super()._take_output()

    def gauge(self, name):
        self.scheduler.tick()
        return self.counts()[name,]
