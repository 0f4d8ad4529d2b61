"""A user's worker and model runner. Importing this needs the testbed."""

from admission.testbed.worker import HostWorker  # isort: skip
from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class OwnRunner(GPUModelRunner):
    samples = 0

    def sample(self, *args):
        self.samples += 1
        return super().sample(*args)


class OwnWorker(HostWorker):
    def _make_model_runner(self):
        return OwnRunner(self.vllm_config, self.device)
