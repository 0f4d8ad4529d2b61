"""Scoring prompts into arrays, through `LLM` or `AsyncLLM`."""

import asyncio
import itertools
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.lora.request import LoRARequest

from admission.engine.frontend.call import Call, http_or_new_call
from admission.engine.frontend.front_end import FrontEnd, front_of
from admission.engine.frontend.scores import arguments
from admission.engine.frontend.scores.arguments import BadArgument, read_prompts, split
from admission.engine.frontend.scores.slots import Result, Scores, Slot
from admission.engine.messages import ERROR_PREFIX

# Other clients' texts wait for the tokenizer's thread while this many are read.
_PROMPTS_A_TURN = 128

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
    front = _scoring_front_of(llm.llm_engine)
    if llm.llm_engine.get_num_unfinished_requests():
        raise RuntimeError(
            f"{ERROR_PREFIX}this LLM has unfinished requests, whose outputs "
            "prompt_scores would discard; call llm.wait_for_completion() first"
        )
    tokens, call = list(read_prompts(front, prompts)), Call()
    result, each = split(front, tokens, start, top_k, given_ids, temperature, entropy)
    with _charging(front, call, result, priority):
        call.ticket_for(front.gate).check_alone()
    slots, request_ids = list(each), []
    try:
        with call.as_current(), _blaming("the call"):
            for slot in slots:
                request_ids.append(request_id := str(next(llm.request_counter)))
                call.slots[request_id] = slot
                llm.llm_engine.add_request(
                    request_id,
                    slot.prompt(cache_salt),
                    slot.params(),
                    lora_request=lora_request,
                    priority=priority,
                )
    except BaseException:
        llm.llm_engine.abort_request(request_ids)
        raise
    try:
        llm.wait_for_completion(use_tqdm=use_tqdm if slots else False)
    except (VLLMValidationError, GenerationError) as error:
        # It counts requests, and a prompt with no rows made none.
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
    front = _scoring_front_of(async_llm)
    front.exporter.keep_pulling()
    tokens = await _in_turns(front, read_prompts(front, prompts))
    result, slots = await asyncio.to_thread(
        split, front, tokens, start, top_k, given_ids, temperature, entropy
    )
    call = http_or_new_call()
    is_http = call.exchange is not None
    try:
        with _charging(front, call, result, priority):
            await call.ticket_for(front.gate).wait()
        with call.as_current():
            await _score(
                async_llm,
                call,
                slots,
                cache_salt,
                lora_request=lora_request,
                priority=priority,
                data_parallel_rank=data_parallel_rank,
            )
    finally:
        if not is_http:
            call.close()
    return result.arrays


def _scoring_front_of(engine: Any) -> FrontEnd:
    if not (front := front_of(engine)).enforcing:
        raise ValueError(
            f"{ERROR_PREFIX}prompt_scores needs the plugin's scorer, which is off in "
            "observe mode; restart with `mode: enforce` in the policy"
        )
    return front


async def _in_turns(front: FrontEnd, prompts: Iterator[np.ndarray]) -> list[np.ndarray]:
    """Read them in the threads where vLLM lets its tokenizer be used."""
    loop, tokens = asyncio.get_running_loop(), list[np.ndarray]()
    while True:
        turn = itertools.islice(prompts, _PROMPTS_A_TURN)
        read = await loop.run_in_executor(front.renderer._executor, list, turn)
        tokens += read
        if len(read) < _PROMPTS_A_TURN:
            return tokens


async def _score(
    engine: Any,
    call: Call,
    slots: Iterator[Slot],
    cache_salt: str | None,
    **options: Any,
) -> None:
    name = f"scores-{secrets.token_hex(8)}"
    in_flight: deque[tuple[Slot, Any]] = deque()

    async def finish_oldest() -> None:
        slot, queue = in_flight[0]
        with _blaming("prompts", slot.index):
            await queue.get()
        _raise_if_failed(in_flight.popleft()[0])

    try:
        for slot in slots:
            call.slots[request_id := f"{name}-{slot.index}"] = slot
            in_flight.append((slot, None))  # to abort, should adding be cancelled
            with _blaming("the call"):  # the prompt itself has been checked
                in_flight[-1] = (
                    slot,
                    await engine.add_request(
                        request_id, slot.prompt(cache_salt), slot.params(), **options
                    ),
                )
            # Adding never blocks, so a long call would keep all others waiting.
            await asyncio.sleep(0)
            if len(in_flight) >= arguments.MAX_IN_FLIGHT:
                await finish_oldest()
        while in_flight:
            await finish_oldest()
    except BaseException:
        await engine.abort([f"{name}-{slot.index}" for slot, _ in in_flight])
        raise


def _charging(front: FrontEnd, call: Call, result: Result, priority: int) -> Any:
    """Put the call's price on its ticket. A refusal names what costs most."""
    ticket = call.ticket_for(front.gate, priority)
    ticket.needed_bytes += result.row_bytes + result.prompt_bytes
    is_wide = result.output.top_k and result.row_bytes > result.prompt_bytes
    return _blaming("top_k" if is_wide else "prompts")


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
