"""A scripted worker. It computes nothing, but knows what every KV slot rests on."""

import zlib
from collections import deque

import numpy as np
import torch
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.outputs import ModelRunnerOutput

from admission.controller.plan import StepReport
from admission.engine.messages import pack, plan_in
from admission.engine.versions import IS_0_35

NEW_TOKEN, WRONG_TOKEN = 9, 8
HIDDEN_BYTES = 256
# Its embedding is NaN, which masked attention spreads over its whole chunk.
NAN_TOKEN = 1_000_000
# What is amiss with a slot: nothing; a NaN that stock would have there too; a NaN
# that only sharing could have brought; the KV of other tokens, or none.
SOUND, OWN_NAN, BORROWED_NAN, WRONG = range(4)


def checksums(prompt, running=0):
    """A number for each prefix."""
    return [running := zlib.crc32(token.to_bytes(4), running) for token in prompt]


def true_scores(prompt, weights=0):
    """A number for each row that depends on all that a real score would."""
    return [checksum % 2**20 for checksum in checksums(prompt, weights)[1:]]


class BareWorker:
    """Each slot has a checksum of its prefix, its oldest weights, and what is amiss.

    A recurrent state fills its block with the slot of its last token.
    """

    def __init__(self, scheduler, blocks, headroom):
        self.headroom, self.weights = headroom, 0
        # What the next steps that have a plan fail at: None, "scoring" or "sampling".
        self.failures = deque()
        self._scheduler, self._size = scheduler, scheduler.block_size
        self._groups = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._kv = np.zeros((blocks, self._size, 3), np.int64)
        self._prompts, self._checksums, self.checkpoints = {}, {}, {}

    def add(self, req_id, prompt, max_tokens):
        self._prompts[req_id] = prompt
        tokens = [
            *prompt,
            *[NEW_TOKEN] * (max_tokens + 2 * self._scheduler.num_spec_tokens),
        ]
        self._checksums[req_id] = np.array(checksums(tokens))

    def execute(self, scheduled, is_lost=False):
        self._kv[scheduled.new_block_ids_to_zero or []] = 0
        if copies := scheduled.kv_cache_block_copies:
            sources, destinations = map(list, zip(*copies, strict=True))
            assert not {*sources} & {*destinations}  # as vLLM does on a GPU
            self._kv[destinations] = self._kv[sources] * (not is_lost)
        self.checkpoints = getattr(scheduled, "mamba_prefill_checkpoints", None) or {}
        found, sampled = {}, []
        for req_id, tokens in scheduled.num_scheduled_tokens.items():
            request = self._scheduler.requests[req_id]
            _, fault = found[req_id] = self._forward(request, tokens, is_lost)
            drafts = scheduled.scheduled_spec_decode_tokens.get(req_id, ())
            token = WRONG_TOKEN if fault > OWN_NAN else NEW_TOKEN
            sampled.append(
                [] if request.is_prefill_chunk else [token] * (1 + len(drafts))
            )
        output = ModelRunnerOutput(
            req_ids=list(found),
            sampled_token_ids=sampled,
        )
        if plan := plan_in(scheduled):
            self._score(plan, found, output)
        return output

    def _forward(self, request, tokens, is_lost):
        """Gives the oldest weights in the request's KV, and what is amiss with it."""
        req_id, end = request.request_id, request.num_computed_tokens
        start, expected = end - tokens, self._checksums[req_id]
        tables = self._scheduler.kv_cache_manager.get_block_ids(req_id)
        weights, fault = self.weights, WRONG * is_lost
        for group, table in zip(self._groups, tables, strict=True):
            positions = np.arange(max(group.get_num_skipped_tokens(start), 0), start)
            read = self._kv[self._slots(table, positions)]
            is_wrong = (read[:, 0] != expected[positions]).any()
            weights = read[:, 1].min(initial=weights).item()
            fault = read[:, 2].max(initial=max(fault, WRONG * is_wrong)).item()
        prompt = self._prompts[req_id]
        if fault != WRONG and NAN_TOKEN in prompt[: end if fault == SOUND else None]:
            fault = OWN_NAN
        elif fault == OWN_NAN and request.sampling_params.prompt_logprobs is not None:
            fault = BORROWED_NAN

        positions = np.arange(start, end)
        slots = np.stack(np.broadcast_arrays(expected[start:end], weights, fault), 1)
        for group, table in zip(self._groups, tables, strict=True):
            if type(group) is not MambaManager:
                self._kv[self._slots(table, positions)] = slots
                continue
            if saved := self.checkpoints.get(group.kv_cache_group_id, {}).get(req_id):
                self._kv[saved[1]] = slots[saved[0] - 1]
            if IS_0_35 and (saved := group._checkpoints.get(req_id)):
                self._kv[table[saved[1]]] = slots[saved[0] - start - 1]
            if start >= len(prompt) - 1:  # drafts may cross the end of a block
                self._kv[table[start // self._size]] = slots[
                    : -start % self._size or self._size
                ][-1]
            self._kv[table[(end - 1) // self._size]] = slots[-1]
        return weights, fault

    def _slots(self, table, positions):
        return np.array(table)[positions // self._size], positions % self._size

    def _score(self, plan, found, output):
        failure = self.failures.popleft() if self.failures else None
        jobs = []
        for job in plan.jobs if failure != "scoring" else ():
            rows = [
                self._rows(*span, *found[span[0]], job.targets[place])
                for span, place in job.span_rows()
            ]
            column = torch.from_numpy(np.concatenate(rows))
            wide = column[:, None] + torch.arange(1 + job.output.top_k)
            columns = wide.int(), wide.float(), column.nan_to_num(-1).long()
            if words := job.output.hidden_bytes // 4:
                columns += (column[:, None].float().repeat(1, words),)
            jobs.append(dict(zip(job.output.all_columns, columns, strict=True)))
        if failure == "sampling":
            output.sampled_token_ids = [[0] * len(t) for t in output.sampled_token_ids]
        estimate = plan.estimated_bytes(self._scheduler.controller.shapes)
        report = StepReport(
            self.headroom, estimate, estimate, bool(failure), failure == "sampling"
        )
        output.prompt_token_id_logprobs_dict = pack(report, jobs)

    def _rows(self, req_id, start, end, weights, fault, targets):
        if fault:
            return np.full(len(targets), -2.0 if fault == WRONG else np.nan)
        if len(targets) > end - start:  # labels
            prompts = ([*self._prompts[req_id][:end], t] for t in targets.tolist())
            return np.array([true_scores(p, weights)[-1] for p in prompts], float)
        if not weights:
            return self._checksums[req_id][start + 1 : end + 1] % 2.0**20
        return np.array(true_scores(self._prompts[req_id], weights)[start:end], float)
