"""Mixed calls, and a watch on the tensors that their steps leave behind."""

import random
from contextlib import contextmanager
from typing import NamedTuple

import torch
from PIL import Image

from tests.support import generate, scoring
from tests.support.models import IMAGE_TOKEN_ID

CHAT = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "max_tokens": 4}
SAMPLING = [
    {},
    CHAT,
    {"temperature": 1.0, "top_p": 0.9, "max_tokens": 3, "logprobs": 5},
    CHAT | {"seed": 1},
    CHAT | {"presence_penalty": 1.0, "repetition_penalty": 1.1, "logprobs": 20},
]
# How many prompts, and of how many tokens.
SIZES = [(1, 20), (1, 500), (30, 200), (300, 8), (1024, 2), (1, 16_000), (2, 16_000)]


class Group(NamedTuple):
    count: int
    length: int
    top_k: int | None = None  # of prompt logprobs
    options: dict = {}  # noqa: RUF012
    images: int = 0  # in each prompt


def send(llm, *groups, rng=random, at_once=False, **generate_options):
    """One call with all these prompts. Each must be answered whole."""
    prompts, params = [], []
    for group in groups:
        prompts += (_prompt(group, rng) for _ in range(group.count))
        plain = {"detokenize": False, "ignore_eos": True, "flat_logprobs": True}
        params += group.count * [scoring(group.top_k, **plain | group.options)]
    if at_once:  # no step runs until all have arrived
        llm.sleep(level=0)
        llm.enqueue(prompts, params, use_tqdm=False)
        llm.wake_up(["scheduling"])
        outputs = llm.wait_for_completion(use_tqdm=False)
    else:
        outputs = generate(llm, prompts, params, **generate_options)
    for output, asked in zip(outputs, params, strict=True):
        assert len(output.outputs[0].token_ids) == asked.max_tokens
        if asked.prompt_logprobs is not None:
            assert len(output.prompt_logprobs) == len(output.prompt_token_ids)


def send_mixed(llm, seed, calls=40, before_each=lambda: None, images=False, **options):
    rng = random.Random(seed)
    for _ in range(calls):
        groups = [
            Group(*rng.choice(SIZES), rng.choice([None, None, 0, 1, 20]), sampling)
            for sampling in rng.sample(SAMPLING, rng.randint(1, 3))
        ]
        if images:
            count, top_k = rng.choice([1, 3, 12]), rng.choice([None, 1])
            groups.append(Group(count, 30, top_k, CHAT, rng.randint(1, 2)))
        rng.shuffle(groups)
        before_each()
        send(llm, *groups, rng=rng, **options)


def _prompt(group, rng):
    tokens = rng.choices(range(3000, 30_000), k=group.length)
    prompt = {"prompt_token_ids": [IMAGE_TOKEN_ID] * group.images + tokens}
    if group.images:
        colours = (tuple(rng.randbytes(3)) for _ in range(group.images))
        prompt["multi_modal_data"] = {
            "image": [Image.new("RGB", (64, 64), colour) for colour in colours]
        }
    return prompt


@contextmanager
def nothing_outlives_a_step(llm):
    """Fails, and says where it was made, if a new large tensor is alive between steps.

    Such a tensor lies in the held memory and splits it. Allocate it before the KV
    cache is sized, or keep it apart.
    """
    llm.collective_rpc(_start_watching)
    yield
    found = llm.collective_rpc(_stop_watching)
    assert not any(found), "\n".join(line for lines in found for line in lines)


def _large_tensors():
    return {
        block["address"]: block
        for segment in torch.cuda.memory._snapshot()["segments"]
        if segment["segment_type"] == "large"
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }


def _start_watching(worker):
    torch.cuda.memory._record_memory_history("state", "state", stacks="python")
    at_start, execute, found = _large_tensors(), worker.execute_model, set()

    def watched(*args):
        for address, block in _large_tensors().items():
            if address not in at_start:
                places = (f"{f['filename']}:{f['line']}" for f in block["frames"][:3])
                found.add(f"{block['size'] >> 20} MiB from {', '.join(places)}")
        return execute(*args)

    worker.execute_model, worker.watch = watched, (execute, found)


def _stop_watching(worker):
    torch.cuda.memory._record_memory_history(None)
    worker.execute_model, found = worker.watch
    return sorted(found)
