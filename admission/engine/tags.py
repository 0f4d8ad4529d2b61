"""What a front end tells the scheduler about a request, beyond vLLM's own fields."""

import msgspec
from vllm.sampling_params import SamplingParams

# Tags ride in `extra_args`. They are bytes, which no JSON request can hold.
_KEY = "admission"


class Tags(msgspec.Struct, array_like=True, frozen=True):
    # The same for all the prompts of one `generate` or HTTP call.
    call: str | None = None
    # The request's `user`, by which callers take turns.
    user: str | None = None
    # The client itself set `skip_reading_prefix_cache=True`.
    recompute: bool = False
    # Divides the logits of the prompt's rows.
    temperature: float = 1.0
    entropy: bool = False
    # `prompt_scores` holds a prompt's last token back, as the model need not read
    # it. The last row that is sent then scores this token.
    last_target: int | None = None
    # More ids to score, as int32: `num_given` for every row, or for each scored row.
    given_ids: bytes = b""
    num_given: int = 0
    # Its media are known by hashes of their content, and not by the client's names.
    media_are_hashed: bool = False


_NO_TAGS = Tags()
_decode = msgspec.msgpack.Decoder(Tags).decode


def set_tags(params: SamplingParams, tags: Tags) -> None:
    """`params` must be our own copy, not the object that the user passed."""
    params.extra_args = {
        **(params.extra_args or {}),
        _KEY: msgspec.msgpack.encode(tags),
    }


def tags_of(params: SamplingParams) -> Tags:
    encoded = params.extra_args and params.extra_args.get(_KEY)
    return _decode(encoded) if isinstance(encoded, bytes) else _NO_TAGS


def take_tags(params: SamplingParams) -> Tags:
    """Read the tags, and leave `extra_args` as the client wrote them."""
    if (tags := tags_of(params)) is not _NO_TAGS:
        rest = {key: value for key, value in params.extra_args.items() if key != _KEY}
        params.extra_args = rest or None
    return tags
