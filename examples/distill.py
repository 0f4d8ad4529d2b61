"""On-policy distillation: a student writes, and a served teacher scores what it wrote.

    vllm serve TEACHER --scheduler-cls admission.Scheduler
    python examples/distill.py STUDENT

The two models must have the same tokenizer.
"""

import argparse

import requests
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "The capital of France is",
    "To boil an egg, first",
    "def fibonacci(n):",
    "Once upon a time",
]


def teacher_scores(url: str, **arguments: object) -> dict[str, torch.Tensor]:
    reply = requests.post(f"{url}/v1/prompt_scores", json=arguments, timeout=600)
    if not reply.ok:
        raise RuntimeError(reply.json()["error"]["message"])
    return safetensors.torch.load(reply.content)


def top_k_kl(teacher: torch.Tensor, student: torch.Tensor) -> torch.Tensor:
    """The mean KL(teacher || student) of [rows, k] logprobs of the same tokens.

    All the other tokens count as one more outcome.
    """

    def with_rest(logprobs: torch.Tensor) -> torch.Tensor:
        rest = 1 - logprobs.exp().sum(-1, keepdim=True)
        return torch.cat([logprobs, rest.clamp(min=1e-6).log()], -1)

    return torch.nn.functional.kl_div(
        with_rest(student), with_rest(teacher), log_target=True, reduction="batchmean"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student", help="a model's name or folder")
    parser.add_argument("--url", default="http://localhost:8000", help="the teacher")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rollouts", type=int, default=8, help="of one prompt a step")
    parser.add_argument("--tokens", type=int, default=16, help="in each rollout")
    parser.add_argument("--top-k", type=int, default=20)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.student)
    student = AutoModelForCausalLM.from_pretrained(args.student, dtype=torch.float32)
    optimizer = torch.optim.AdamW(student.to(device).parameters(), args.learning_rate)

    for step in range(args.steps):
        prompt = tokenizer.encode(PROMPTS[step % len(PROMPTS)])
        inputs = torch.tensor([prompt] * args.rollouts, device=device)
        rollouts = student.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            do_sample=True,
            min_new_tokens=args.tokens,
            max_new_tokens=args.tokens,
        )
        # One call: the teacher reads the prompt once, and scores only what follows.
        scores = teacher_scores(
            args.url,
            prompts=rollouts.tolist(),
            start=len(prompt),
            top_k=args.top_k,
            temperature=args.temperature,
        )
        # Column 0 is the token that the student wrote. The teacher's top k follow.
        top_ids = scores["token_ids"][:, 1:].long().to(device)
        teacher = scores["logprobs"][:, 1:].to(device)

        logits = student(rollouts).logits[:, len(prompt) - 1 : -1].flatten(0, 1)
        logprobs = (logits / args.temperature).log_softmax(-1)
        loss = top_k_kl(teacher, logprobs.gather(-1, top_ids))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
