"""What the scores should be, according to transformers."""

import functools
import random

import torch


def random_tokens(length, seed=0, vocab_size=1000):
    """Token ids that every test model has, none of them special."""
    return random.Random(seed).choices(range(10, vocab_size), k=length)


@functools.lru_cache(maxsize=2)
def _load(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    # Only the eager attention applies soft caps, but it rounds GPT-2 off by 1e-4.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    return getattr(transformers, config.architectures[0]).from_pretrained(
        folder, dtype=torch.float32, attn_implementation=attention
    )


@torch.no_grad()
def reference_logprobs(model, token_ids):
    """[tokens, vocabulary] in float32. Row i scores the token after `token_ids[i]`."""
    logits = _load(str(model))(torch.tensor([token_ids]), use_cache=False).logits
    return logits[0].log_softmax(-1)
