"""vLLM's real scheduler with a scripted worker, which answers in microseconds."""

import dataclasses
import functools
import zlib
from collections import Counter, deque

import numpy as np
import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from admission.controller.plan import StepReport
from admission.engine.messages import (
    REPORT_KEY,
    WorkerProfile,
    column_key,
    plan_in,
)
from admission.engine.settings import settings_of
from admission.engine.startup import shapes_from_config
from admission.engine.tags import Tags, set_tags
from admission.policy import parse_policy
from tests.support.engines import core_of, engine
from tests.support.models import model_folder

BLOCK_SIZE = 16
NEW_TOKEN = 9


@functools.cache
def config_for(**options):
    options = {
        "block_size": BLOCK_SIZE,
        "max_num_seqs": 32,
        "dtype": "float32",
    } | options
    model = str(model_folder("llama"))
    return EngineArgs(model, skip_tokenizer_init=True, **options).create_engine_config()


@functools.cache
def _kv_cache_config(block_size):
    with engine(model_folder("llama"), block_size=block_size) as llm:
        return core_of(llm).scheduler.kv_cache_config


def scheduler_for(config, blocks=1000):
    config.cache_config.num_gpu_blocks = blocks
    block_size = config.cache_config.block_size
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=dataclasses.replace(
            _kv_cache_config(block_size), num_blocks=blocks
        ),
        structured_output_manager=StructuredOutputManager(config),
        block_size=block_size,
    )


def checksums(prompt, running=0):
    """A number for each prefix."""
    return [running := zlib.crc32(token.to_bytes(4), running) for token in prompt]


def true_scores(prompt, weights=0):
    """A number for each row that depends on all that a real score would."""
    return [checksum % 2**20 for checksum in checksums(prompt, weights)[1:]]


class BareEngine:
    """Steps as `EngineCore` does, with as many in flight.

    Its KV cache holds, for each token, a checksum of the prefix and the oldest
    weights that went into it. A step asserts the first, and scores by the second.
    """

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
            settings.profile = WorkerProfile(
                headroom, 0, shapes_from_config(self.config)
            )
            settings.policy_source.policy = parse_policy(policy.encode(), origin="test")
            settings.core_is_in_process = not sealed
        self._updates = []
        self.scheduler = scheduler_for(self.config, blocks)
        if plugin:
            self.scheduler.lender.step_tokens = 400  # as for 8B on an H100
            self.scheduler.reporter.send = self._updates.extend
        self.headroom = headroom
        self.weights = 0
        # What the next steps that have a plan fail at: None, "scoring" or "sampling".
        self.failures = deque()
        self.scores, self.errors, self.finished = {}, {}, []
        self.computed_tokens = 0
        self.last_plan = None
        self._prompts, self._checksums = {}, {}
        self._block_size = self.config.cache_config.block_size
        self._kv = np.zeros((blocks, self._block_size, 2), np.int64)
        self._in_flight = deque()
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(self._block_size, sha256)

    def add(self, req_id, prompt, params, call=None, **options):
        self._prompts[req_id] = prompt
        new_tokens = [NEW_TOKEN] * params.max_tokens
        self._checksums[req_id] = np.array(checksums([*prompt, *new_tokens]))
        if call:
            set_tags(params := params.clone(), Tags(call))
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

    def run(self, most_steps=5000):
        """Step to the end, and give the steps that were not empty."""
        steps = []
        while self.scheduler.has_requests():
            steps.append(self.step())
            assert len(steps) < most_steps
        while self._in_flight:
            self._take_output()
        return [step for step in steps if step]

    def counts(self):
        """The counters' growth since the last call."""
        self.scheduler.reporter.report()
        counts = Counter()
        for name, labels, values in self._updates:
            counts[name, *labels[:1]] += sum(values)
        self._updates.clear()
        return counts

    def execute(self, scheduled):
        req_ids, requests = (
            list(scheduled.num_scheduled_tokens),
            self.scheduler.requests,
        )
        tokens = [[] if requests[i].is_prefill_chunk else [NEW_TOKEN] for i in req_ids]
        output = ModelRunnerOutput(req_ids=req_ids, sampled_token_ids=tokens)
        weights = self._forward(scheduled)
        self.last_plan = plan_in(scheduled)
        if self.last_plan:
            self._follow(self.last_plan, weights, output)
        return output

    def _forward(self, scheduled):
        """Gives the oldest weights in each request's KV."""
        if copies := scheduled.kv_cache_block_copies:
            sources, destinations = map(list, zip(*copies, strict=True))
            assert not {*sources} & {*destinations}  # as vLLM does on a GPU
            self._kv[destinations] = self._kv[sources]
        kv, oldest = self._kv.reshape(-1, 2), {}
        for req_id, tokens in scheduled.num_scheduled_tokens.items():
            end = self.scheduler.requests[req_id].num_computed_tokens
            (blocks,) = self.scheduler.kv_cache_manager.get_block_ids(req_id)
            size = self._block_size
            slots = np.add.outer(size * np.array(blocks), range(size))
            read, written = np.split(slots.ravel()[:end], [end - tokens])
            oldest[req_id] = kv[read, 1].min(initial=self.weights).item()
            kv[written, 0] = self._checksums[req_id][end - tokens : end]
            kv[written, 1] = oldest[req_id]
            assert (kv[read, 0] == self._checksums[req_id][: end - tokens]).all()
        return oldest

    def _follow(self, plan, weights, output):
        failure = self.failures.popleft() if self.failures else None
        tensors = output.prompt_token_id_logprobs_dict
        for index, job in enumerate(plan.jobs if failure != "scoring" else ()):
            column = torch.tensor(
                [
                    score
                    for req_id, start, end in job.spans
                    for score in true_scores(self._prompts[req_id], weights[req_id])[
                        start:end
                    ]
                ]
            )
            wide = column[:, None] + torch.arange(1 + job.output.top_k)
            columns = wide.int(), wide.float(), column
            for name, values in zip(job.output.columns, columns, strict=True):
                tensors[column_key(index, name)] = values
        if failure == "sampling":
            output.sampled_token_ids = [[0] * len(t) for t in output.sampled_token_ids]
        estimate = plan.estimated_bytes(self.scheduler.controller.shapes)
        report = StepReport(
            self.headroom, estimate, estimate, bool(failure), failure == "sampling"
        )
        output.prompt_token_id_logprobs_dict[REPORT_KEY] = torch.tensor(report)

    def _take_output(self):
        batches = self.scheduler.update_from_output(*self._in_flight.popleft())
        for output in batches[0].outputs if batches else ():
            req_id = output.request_id
            assert set(output.new_token_ids) <= {NEW_TOKEN}
            if (tensors := output.new_prompt_logprobs_tensors) is not None:
                ids, logprobs, ranks = (tensor.numpy() for tensor in tensors[:3])
                wide = ranks[:, None] + np.arange(ids.shape[1])
                assert req_id not in self.scores
                assert (ids == wide).all()
                assert (logprobs == wide).all()
                self.scores[req_id] = ranks.tolist(), ids.shape[1] - 1
            if output.error:
                self.errors[req_id] = output.error
            elif output.finished:
                self.finished.append(req_id)

    def assert_at_rest(self):
        scheduler = self.scheduler
        scheduler.tick()
        assert not (scheduler.controller.records or scheduler.controller._demands)
        assert not scheduler._steps_in_flight
        assert not scheduler.controller._waiting
        assert scheduler.kv_cache_manager.usage == 0
