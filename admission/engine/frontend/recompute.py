"""Telling a client's `skip_reading_prefix_cache=True` from vLLM's default.

`SamplingParams` fills in True for every request that scores its prompt, so the
field alone cannot say who set it. The constructor can, and leaves a note on the
object. Params made before the plugin was installed count as defaulted.
"""

from collections.abc import Callable
from typing import Any

from vllm.sampling_params import SamplingParams

from admission.engine.patches import wrap

_NOTE = "admission_recompute"
_FIELD_INDEX = SamplingParams.__struct_fields__.index("skip_reading_prefix_cache")


def install() -> None:
    wrap(SamplingParams, "_verify_args")(note_explicit_choice)
    wrap(SamplingParams, "__copy__")(copy_with_note)
    wrap(SamplingParams, "__reduce__")(reduce_without_default)


def scores_prompt(params: SamplingParams) -> bool:
    return (
        params.prompt_logprobs is not None
        or params.prompt_logprob_token_ids is not None
    )


def asks_to_recompute(params: SamplingParams) -> bool:
    return bool(params.skip_reading_prefix_cache) and _NOTE in params.__dict__


def note_explicit_choice(original: Callable[..., None], params: SamplingParams) -> None:
    """`__post_init__` cannot be wrapped, but it calls this before it fills in."""
    original(params)
    if params.skip_reading_prefix_cache:
        params.__dict__[_NOTE] = True


def copy_with_note(
    original: Callable[..., SamplingParams], params: SamplingParams
) -> SamplingParams:
    copied = original(params)
    if asks_to_recompute(params):
        copied.__dict__[_NOTE] = True
    return copied


def reduce_without_default(original: Callable[..., Any], params: SamplingParams) -> Any:
    """Deep copies and pickles go through the constructor, which fills it in again."""
    build, values = original(params)
    defaulted = scores_prompt(params) and not asks_to_recompute(params)
    # A subclass with keyword-only fields has another form, and is left to recompute.
    if defaulted and params.skip_reading_prefix_cache and build is type(params):
        values = (*values[:_FIELD_INDEX], None, *values[_FIELD_INDEX + 1 :])
    return build, values
