"""What users add to vLLM, in a module that its processes can import by name."""

import threading
import time
from pathlib import Path

from safetensors.torch import load_file
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

import admission

FORCED_TOKEN = 77


class CountsSteps:
    steps = 0

    def schedule(self, *args, **kwargs):
        self.steps += 1
        return super().schedule(*args, **kwargs)


class OwnScheduler(CountsSteps, AsyncScheduler):
    """Knows nothing of the plugin."""


class OwnSchedulerOnOurs(CountsSteps, admission.Scheduler):
    pass


class WeightLoader:
    def load_from(self, path):
        self.model_runner.model.load_weights(load_file(path).items())

    def load_as_files_appear(self, folder):
        """As a trainer's receiver does: from a thread, with no word to the engine."""

        def watch():
            while Path(folder).exists():
                for link in Path(folder).iterdir():
                    self.load_from(link)
                    link.unlink()
                time.sleep(0.005)

        threading.Thread(target=watch, daemon=True).start()


class ForcesOneToken(LogitsProcessor):
    def __init__(self, *args, **kwargs):
        pass

    def add_request(self, *args, **kwargs):
        return True

    def apply(self, logits, context):
        logits[:, FORCED_TOKEN] = 1e4
        return logits


class EmptyPromises(KVConnectorBase_V1):
    """Offers a share of each prompt, and loads nothing: taking it ruins the scores."""

    share = 0.0

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        offered = min(int(self.share * request.num_tokens), request.num_tokens - 1)
        return max(offered - num_computed_tokens, 0), False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def _nothing(self, *args, **kwargs):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = _nothing
    wait_for_save = update_state_after_alloc = _nothing


class SpoilsReuse(AsyncScheduler):
    """With the plugin on top of it, a request resumes on KV that was never copied."""

    def schedule(self, *args, **kwargs):
        output = super().schedule(*args, **kwargs)
        output.kv_cache_block_copies = None
        return output


class DiesUnderThePlugin(AsyncScheduler):
    def schedule(self, *args, **kwargs):
        assert not (hasattr(self, "lender") and self.current_step > 2)
        return super().schedule(*args, **kwargs)
