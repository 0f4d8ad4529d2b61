"""Names for runs of prompt rows, which cover all that their scores depend on."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from vllm.v1.request import Request


class Segment(NamedTuple):
    key: Hashable
    start: int
    end: int


def segments(request: Request, block_size: int, from_row: int) -> Iterator[Segment]:
    """Those that end after `from_row`: whole blocks, then the prompt's tail."""
    tokens, hashes = request.all_token_ids, request.block_hashes
    end_row = request.num_prompt_tokens - 1
    blocks = min(len(hashes), end_row // block_size)
    for block in range(from_row // block_size, blocks):
        # The last row scores the next block's first token, which the hash omits.
        end = (block + 1) * block_size
        yield Segment((hashes[block], tokens[end]), end - block_size, end)

    if request.mm_features or request.prompt_embeds is not None:
        return  # their tokens do not say what the model saw
    lora = request.lora_request
    origin = (request.cache_salt, lora and (lora.lora_name, lora.lora_path))
    before, tail = hashes[blocks - 1] if blocks else origin, blocks * block_size
    # The choices of a question often differ in their last token alone.
    for start, end in (tail, end_row - 1), (end_row - 1, end_row):
        if tail <= start < end and from_row < end:
            name = repr((before, start, list(tokens[tail : end + 1])))
            yield Segment(hashlib.sha256(name.encode()).digest(), start, end)


def salt(request: Request, own_salt: str | None, weights_salt: str) -> None:
    """Keep the request away from KV blocks and scores that other weights made."""
    # An adapter's name and path are hashed, but a new id reads its files anew.
    lora_id = request.lora_request.lora_int_id if request.lora_request else 0
    mixed = (
        repr((own_salt, weights_salt, lora_id)) if weights_salt or lora_id else own_salt
    )
    if request.cache_salt != mixed:
        request.cache_salt = mixed
        request.block_hashes.clear()
        request.update_block_hashes()
