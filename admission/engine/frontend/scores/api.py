"""Scoring prompts into arrays, through `LLM` or `AsyncLLM`."""

import asyncio
import itertools
import secrets
from collections import abc, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from vllm.exceptions import GenerationError, RetryableRequestError, VLLMValidationError
from vllm.lora.request import LoRARequest

from admission.engine.frontend.call import Call, http_or_new_call
from admission.engine.frontend.front_end import FrontEnd, front_of
from admission.engine.frontend.scores import plan
from admission.engine.frontend.scores.arguments import BadArgument
from admission.engine.frontend.scores.items import Pending, Reader
from admission.engine.frontend.scores.plan import CallPlanner
from admission.engine.frontend.scores.slots import Scores, Sequence, Slot
from admission.engine.messages import ERROR_PREFIX
from admission.engine.versions import note_chat_settings

# Other clients' texts wait for the tokenizer's thread while this many are read.
_SEQUENCES_A_TURN = 128

Prompts = abc.Sequence[str | abc.Sequence[int] | Mapping[str, Any]]
GivenIds = abc.Sequence[int] | abc.Sequence[abc.Sequence[abc.Sequence[int]]]


def prompt_scores(
    llm: Any,
    prompts: Prompts,
    start: int | abc.Sequence[int] = 1,
    top_k: int = 0,
    given_ids: GivenIds | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    *,
    hidden_states: bool = False,
    on_error: str = "raise",
    add_special_tokens: bool | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    tools: list[dict[str, Any]] | None = None,
    lora_request: LoRARequest | None = None,
    cache_salt: str | None = None,
    priority: int = 0,
    use_tqdm: bool | Callable[..., Any] = True,
) -> Scores:
    """Score texts, ids, continuations, conversations or spans, with a `vllm.LLM`.

    Each continuation, and each other prompt, is a sequence. Sequence i has the logprob
    `sums[i]`, and a row for each scored token, from `offsets[i]` to `offsets[i + 1]`.
    `token_ids` and `logprobs` hold the actual token and then the `top_k` likeliest.
    """
    front = _scoring_front_of(llm.llm_engine)
    if llm.llm_engine.get_num_unfinished_requests():
        raise RuntimeError(
            f"{ERROR_PREFIX}this LLM has unfinished requests, whose outputs "
            "prompt_scores would discard; call llm.wait_for_completion() first"
        )
    note_chat_settings(front.renderer, llm)
    planner = CallPlanner(
        front, top_k, given_ids, temperature, entropy, hidden_states, on_error
    )
    reader = Reader(
        front, on_error == "skip", add_special_tokens, chat_template_kwargs, tools
    )
    sequences = [s() if callable(s) else s for s in reader.read(prompts, start)]
    (result, slots, size, costliest), call = planner.plan(sequences), Call()
    with _blaming(costliest):
        ticket = call.ticket_for(front.gate, priority)
        ticket.needed_bytes += size
        ticket.check_alone()
    request_ids = []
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
    failures: dict[int, Exception] = {}
    try:
        llm.wait_for_completion(use_tqdm=use_tqdm if slots else False)
    except (VLLMValidationError, GenerationError) as error:
        causes = getattr(error, "failures", {0: error}).items()
        failures = {place: type(error)(str(cause)) for place, cause in causes}
    for place, slot in enumerate(slots):
        _settle(slot, failures.get(place))
    return result.finish()


async def prompt_scores_async(
    async_llm: Any,
    prompts: Prompts,
    start: int | abc.Sequence[int] = 1,
    top_k: int = 0,
    given_ids: GivenIds | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    *,
    hidden_states: bool = False,
    on_error: str = "raise",
    add_special_tokens: bool | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    tools: list[dict[str, Any]] | None = None,
    lora_request: LoRARequest | None = None,
    cache_salt: str | None = None,
    priority: int = 0,
    data_parallel_rank: int | None = None,
) -> Scores:
    """`prompt_scores` for an `AsyncLLM`. Cancelling it aborts its requests."""
    front = _scoring_front_of(async_llm)
    front.exporter.keep_pulling()
    planner = CallPlanner(
        front, top_k, given_ids, temperature, entropy, hidden_states, on_error
    )
    reader = Reader(
        front, on_error == "skip", add_special_tokens, chat_template_kwargs, tools
    )
    sequences = await _in_turns(front, reader.read(prompts, start))
    result, slots, size, costliest = await _aside(
        sequences, lambda: planner.plan(sequences)
    )
    call = http_or_new_call()
    is_http = call.exchange is not None
    try:
        with _blaming(costliest):
            ticket = call.ticket_for(front.gate, priority)
            ticket.needed_bytes += size
            await ticket.wait()
        await _aside(sequences, lambda: result.arrays)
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
        return await _aside(sequences, result.finish)
    finally:
        if not is_http:
            call.close()


def _scoring_front_of(engine: Any) -> FrontEnd:
    if not (front := front_of(engine)).enforcing:
        raise ValueError(
            f"{ERROR_PREFIX}prompt_scores needs the plugin's scorer, which is off in "
            "observe mode; restart with `mode: enforce` in the policy"
        )
    return front


async def _aside[T](sequences: list[Sequence], work: Callable[[], T]) -> T:
    """In a thread, if there are so many that it would hold up other clients."""
    return (
        await asyncio.to_thread(work) if len(sequences) > _SEQUENCES_A_TURN else work()
    )


async def _in_turns(front: FrontEnd, pending: Iterator[Pending]) -> list[Sequence]:
    """Read them in the threads where vLLM lets its tokenizer be used."""
    loop, sequences = asyncio.get_running_loop(), list[Sequence]()
    while True:
        turn = itertools.islice(pending, _SEQUENCES_A_TURN)
        read: list[Pending] = await loop.run_in_executor(
            front.renderer._executor, list, turn
        )
        sequences += [await asyncio.to_thread(s) if callable(s) else s for s in read]
        if len(read) < _SEQUENCES_A_TURN:
            return sequences


async def _score(
    engine: Any, call: Call, slots: list[Slot], cache_salt: str | None, **options: Any
) -> None:
    name, tokens = f"scores-{secrets.token_hex(8)}", 0
    in_flight: deque[tuple[Slot, Any]] = deque()

    async def finish_oldest() -> int:
        (slot, queue), failure = in_flight[0], None
        try:
            await queue.get()
        except (VLLMValidationError, GenerationError) as error:
            failure = error
        _settle(in_flight.popleft()[0], failure)
        return slot.sequence.end

    try:
        for slot in slots:
            call.slots[request_id := f"{name}-{slot.indexes[0]}"] = slot
            in_flight.append((slot, None))  # to abort, should adding be cancelled
            with _blaming("the call"):  # the prompt itself has been checked
                prompt, params = slot.prompt(cache_salt), slot.params()
                queue = await engine.add_request(request_id, prompt, params, **options)
            in_flight[-1], tokens = (slot, queue), tokens + slot.sequence.end
            # Adding never blocks, so a long call would keep all others waiting.
            await asyncio.sleep(0)
            while (
                len(in_flight) >= plan.MAX_REQUESTS_IN_FLIGHT
                or tokens > plan.MAX_TOKENS_IN_FLIGHT
            ):
                tokens -= await finish_oldest()
        while in_flight:
            await finish_oldest()
    except BaseException:
        await engine.abort([f"{name}-{slot.indexes[0]}" for slot, _ in in_flight])
        raise


def _settle(slot: Slot, failure: Exception | None) -> None:
    """Raise if a request has failed, or skip its sequences."""
    if failure:
        failure = _about(failure, "prompts", slot.sequence.prompt_index)
    elif error := slot.error:
        failure = error.to_exception()
    else:
        return
    # What a retry would cure is no fault of the sequence.
    if not slot.result.skips or isinstance(failure, RetryableRequestError):
        raise failure
    for index in slot.indexes:
        slot.result.sequences[index].error = failure.args[0].removeprefix(ERROR_PREFIX)


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except (VLLMValidationError, GenerationError) as error:
        raise _about(error, field, None) from None


def _about(error: Exception, field: str, prompt: int | None) -> Exception:
    """The gate's or the engine's refusal, in terms of this call's arguments."""
    cause = str(error).removeprefix(ERROR_PREFIX)
    if isinstance(error, VLLMValidationError):
        return BadArgument(field, f"cannot be served: {cause}", prompt)
    where = "" if prompt is None else f"prompt {prompt} failed: "
    return type(error)(f"{ERROR_PREFIX}{where}{cause}")
