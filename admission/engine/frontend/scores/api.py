"""Scoring prompts into arrays, through `LLM` or `AsyncLLM`."""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.lora.request import LoRARequest

from admission.engine.frontend.calls import Call, current_call
from admission.engine.frontend.exchange import live_exchange, open_call
from admission.engine.frontend.scores.arguments import BadArgument, split
from admission.engine.frontend.scores.slots import Scores, Slot
from admission.engine.frontend.state import FrontEnd, front_ends
from admission.engine.messages import ERROR_PREFIX

Prompts = Sequence[str | Sequence[int]]
GivenIds = Sequence[int] | Sequence[Sequence[Sequence[int]]]


def prompt_scores(
    llm: Any,
    prompts: Prompts,
    start: int | Sequence[int] = 1,
    top_k: int = 0,
    given_ids: GivenIds | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    *,
    lora_request: LoRARequest | None = None,
    cache_salt: str | None = None,
    priority: int = 0,
    use_tqdm: bool | Callable[..., Any] = True,
) -> Scores:
    """Score each prompt's tokens from index `start` on, with a `vllm.LLM`.

    The result has a row for each scored token, and prompt i has the rows from
    `offsets[i]` to `offsets[i + 1]`. `token_ids` and `logprobs` hold the actual token
    and then the `top_k` likeliest, and `ranks` holds the actual token's rank.
    `given_logprobs` and `entropy` are there if they were asked for.
    """
    front = front_of(llm.llm_engine)
    if llm.llm_engine.get_num_unfinished_requests():
        raise RuntimeError(
            f"{ERROR_PREFIX}this LLM has unfinished requests, whose outputs "
            "prompt_scores would discard; call llm.wait_for_completion() first"
        )
    result, slots = split(front, prompts, start, top_k, given_ids, temperature, entropy)
    with _blaming("top_k"):
        Call(front, needed_bytes=result.peak_bytes).admit_offline()
    try:
        llm.generate(
            [slot.prompt(cache_salt) for slot in slots],
            [slot.params() for slot in slots],
            use_tqdm=use_tqdm if slots else False,
            lora_request=lora_request,
            priority=[priority] * len(slots),
        )
    except (VLLMValidationError, GenerationError) as error:
        # `generate` counts requests, and a prompt with no rows made none.
        position, cause = next(iter(getattr(error, "failures", {0: error}).items()))
        raise _about(error, str(cause), "prompts", slots[position].index) from None
    for slot in slots:
        _raise_if_failed(slot)
    return result.arrays


async def prompt_scores_async(
    async_llm: Any,
    prompts: Prompts,
    start: int | Sequence[int] = 1,
    top_k: int = 0,
    given_ids: GivenIds | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    *,
    lora_request: LoRARequest | None = None,
    cache_salt: str | None = None,
    priority: int = 0,
    data_parallel_rank: int | None = None,
) -> Scores:
    """`prompt_scores` for an `AsyncLLM`. Cancelling it aborts its requests."""
    front = front_of(async_llm)
    result, slots = await off_the_loop(
        front, split, front, prompts, start, top_k, given_ids, temperature, entropy
    )
    call = open_call(front, live_exchange(), priority)
    call.add("", result.peak_bytes)
    adding = current_call.set(call)
    try:
        with _blaming("top_k"):
            await call.admit()
        await _run(
            async_llm,
            slots,
            cache_salt,
            lora_request=lora_request,
            priority=priority,
            data_parallel_rank=data_parallel_rank,
        )
    finally:
        current_call.reset(adding)
        if not call.http:
            call.close()
    return result.arrays


def front_of(engine: Any) -> FrontEnd:
    front = front_ends.get(engine.input_processor)
    if front is None:
        raise ValueError(
            f"{ERROR_PREFIX}prompt_scores needs the plugin, which is off in this "
            'engine; start a generating model with scheduler_cls="admission.Scheduler"'
        )
    if not front.enforcing:
        raise ValueError(
            f"{ERROR_PREFIX}prompt_scores needs the plugin's scorer, which is off in "
            "observe mode; restart with `mode: enforce` in the policy"
        )
    return front


async def off_the_loop(front: FrontEnd, work: Callable[..., Any], *args: Any) -> Any:
    """Run `work` in the threads where vLLM lets its tokenizer be used."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(front.renderer._executor, work, *args)


async def _run(
    engine: Any, slots: list[Slot], cache_salt: str | None, **options: Any
) -> None:
    name = f"scores-{secrets.token_hex(8)}"
    request_ids, queues = [], []
    try:
        for slot in slots:
            request_ids.append(f"{name}-{slot.index}")
            prompt = {"type": "token", **slot.prompt(cache_salt)}
            with _blaming("prompts", slot.index):
                queue = await engine.add_request(
                    request_ids[-1], prompt, slot.params(), **options
                )
            queues.append(queue)
            # Adding never blocks, so a long call would keep all others waiting.
            await asyncio.sleep(0)
        for slot, queue in zip(slots, queues, strict=True):
            with _blaming("prompts", slot.index):
                await queue.get()
            _raise_if_failed(slot)
    except BaseException:
        await engine.abort(request_ids)
        raise


def _raise_if_failed(slot: Slot) -> None:
    if error := slot.error:
        raise error.to_exception()


@contextmanager
def _blaming(field: str, prompt: int | None = None) -> Iterator[None]:
    try:
        yield
    except (VLLMValidationError, GenerationError) as error:
        raise _about(error, str(error), field, prompt) from None


def _about(error: Exception, cause: str, field: str, prompt: int | None) -> Exception:
    """The gate's or the engine's refusal, in terms of this call's arguments."""
    cause = cause.removeprefix(ERROR_PREFIX)
    if isinstance(error, VLLMValidationError):
        return BadArgument(field, f"cannot be served: {cause}", prompt)
    where = "" if prompt is None else f"prompt {prompt} failed: "
    return type(error)(f"{ERROR_PREFIX}{where}{cause}")
