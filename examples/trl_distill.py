"""TRL's server distillation, with a teacher that has the plugin.

echo 'scoring: {apply_temperature: true}' > teacher.yaml
ADMISSION_POLICY=teacher.yaml vllm serve TEACHER
python examples/trl_distill.py STUDENT [--arrays]
"""

import argparse
import tempfile

import numpy as np
import safetensors.numpy
import torch
from datasets import Dataset
from trl.experimental.server_distillation import (
    ServerDistillationConfig,
    ServerDistillationTrainer,
)
from trl.generation.vllm_client import VLLMClient

QUESTIONS = ["What is the capital of France?", "How do I boil an egg?"]


class ArrayClient(VLLMClient):
    """Gives what TRL's own client does, without JSON. It needs no policy."""

    def get_sequence_logprobs(
        self, sequences, prompt_lengths, top_logprobs, temperature
    ):
        body = {"prompts": sequences, "start": prompt_lengths}
        body |= {"top_k": top_logprobs, "temperature": temperature}
        reply = self.session.post(f"{self.base_url}/v1/prompt_scores", json=body)
        reply.raise_for_status()
        scores = safetensors.numpy.load(reply.content)
        ids, logprobs, cuts = (
            scores["token_ids"],
            scores["logprobs"],
            scores["offsets"][1:-1],
        )
        columns = {"logprobs": logprobs[:, 1:], "logprob_token_ids": ids[:, 1:]}
        columns |= {"actual_logprobs": logprobs[:, :1], "actual_token_ids": ids[:, :1]}
        return {name: list(map(list, np.split(a, cuts))) for name, a in columns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student", help="a model's name or folder")
    parser.add_argument("--url", default="http://localhost:8000", help="the teacher")
    parser.add_argument("--arrays", action="store_true", help="use ArrayClient")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with tempfile.TemporaryDirectory() as folder:
        config = ServerDistillationConfig(
            folder,
            teacher_model_server_url=args.url,
            temperature=2.0,
            beta=0.0,
            loss_top_k=8,
            max_steps=args.steps,
            max_completion_length=16,
            per_device_train_batch_size=2,
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
        )
        trainer = ServerDistillationTrainer(
            args.student, config, Dataset.from_dict({"prompt": prompts})
        )
        if args.arrays:
            trainer.teacher_client = ArrayClient(args.url)
        print(f"Mean loss: {trainer.train().training_loss:.5f}")


if __name__ == "__main__":
    main()
