"""Scoring prompts into arrays, through `LLM` or `AsyncLLM`."""

import asyncio
import heapq
import itertools
import secrets
import sys
from collections import abc, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from vllm.exceptions import GenerationError, RetryableRequestError, VLLMValidationError
from vllm.lora.request import LoRARequest

from admission.cost.host import sequences_bytes
from admission.cost.step import Output
from admission.engine.frontend.call import Call, http_or_new_call
from admission.engine.frontend.front_end import FrontEnd, front_of
from admission.engine.frontend.scores import arguments
from admission.engine.frontend.scores.arguments import BadArgument
from admission.engine.frontend.scores.items import Pending, Reader
from admission.engine.frontend.scores.slots import Result, Scores, Sequence, Slot
from admission.engine.messages import ERROR_PREFIX
from admission.engine.versions import note_chat_settings

# Other clients' texts wait for the tokenizer's thread while this many are read.
_SEQUENCES_A_TURN = 128
# What one call may have in an engine that serves others too. More would gain nothing,
# and the garbage collector's passes over them would hold up other clients.
MAX_REQUESTS_IN_FLIGHT, MAX_TOKENS_IN_FLIGHT = 4096, 1 << 21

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
    plan = _planner(
        front, top_k, given_ids, temperature, entropy, hidden_states, on_error
    )
    reader = Reader(
        front, on_error == "skip", add_special_tokens, chat_template_kwargs, tools
    )
    sequences = [s() if callable(s) else s for s in reader.read(prompts, start)]
    (result, slots, size, costliest), call = plan(sequences), Call()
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
    plan = _planner(
        front, top_k, given_ids, temperature, entropy, hidden_states, on_error
    )
    reader = Reader(
        front, on_error == "skip", add_special_tokens, chat_template_kwargs, tools
    )
    sequences = await _in_turns(front, reader.read(prompts, start))
    result, slots, size, costliest = await asyncio.to_thread(plan, sequences)
    call = http_or_new_call()
    is_http = call.exchange is not None
    try:
        with _blaming(costliest):
            ticket = call.ticket_for(front.gate, priority)
            ticket.needed_bytes += size
            await ticket.wait()
        await asyncio.to_thread(getattr, result, "arrays")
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
        return await asyncio.to_thread(result.finish)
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


def _planner(
    front: FrontEnd,
    top_k: int,
    given_ids: Any,
    temperature: float,
    entropy: bool,
    hidden_states: bool,
    on_error: str,
) -> Callable[[list[Sequence]], tuple[Result, list[Slot], int, str]]:
    """Checks the options now, before the prompts are read."""
    arguments.check_options(
        front,
        top_k,
        temperature,
        on_error,
        entropy=entropy,
        hidden_states=hidden_states,
    )
    model = front.vllm_config.model_config
    # OPT projects its last hidden state to a narrower one.
    width = getattr(
        model.hf_text_config, "word_embed_proj_dim", model.get_hidden_size()
    )
    hidden_bytes = width * model.dtype.itemsize * bool(hidden_states)

    def plan(sequences: list[Sequence]) -> tuple[Result, list[Slot], int, str]:
        """The result, its slots, its price, and the argument that costs most."""
        rows = [None if sequence.error else sequence.rows for sequence in sequences]
        given = arguments.given_tables(front, given_ids, rows)
        num_given = 0 if given is None else given[0].shape[-1]
        output = Output(int(top_k), num_given, bool(entropy), hidden_bytes=hidden_bytes)
        result = Result(
            sequences,
            output,
            float(temperature),
            given,
            model.dtype,
            on_error == "skip",
        )
        slots = result.slots()
        row_bytes, other_bytes = (
            sum(s.row_bytes for s in slots),
            _other_bytes(front, result, slots),
        )
        widest = "hidden_states" if hidden_states else "top_k" if top_k else "prompts"
        costliest = widest if row_bytes > other_bytes else "prompts"
        return result, slots, row_bytes + other_bytes, costliest

    return plan


def _other_bytes(front: FrontEnd, result: Result, slots: list[Slot]) -> int:
    stems = {s.prompt_index: len(s.stem) for s in result.sequences}
    tokens = sum(stems.values()) + sum(len(s.ending) for s in result.sequences)
    lengths, most = [slot.sequence.end for slot in slots], sys.maxsize
    if not front.offline:
        lengths = heapq.nlargest(MAX_REQUESTS_IN_FLIGHT, lengths)
        most = MAX_TOKENS_IN_FLIGHT + front.max_model_len
    sent = min(sum(lengths), most)
    return sequences_bytes(len(result.sequences), tokens, len(lengths), sent)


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
                len(in_flight) >= MAX_REQUESTS_IN_FLIGHT
                or tokens > MAX_TOKENS_IN_FLIGHT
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
