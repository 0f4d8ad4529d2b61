"""Patches on the functions that turn logprobs into vLLM's response models.

Each returns a stand-in (see `body`) when it is given rows that the plugin has
kept as arrays, and leaves anything else to vLLM.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from openai.types.responses import response_output_text, response_text_delta_event
from vllm.entrypoints.generate.base.serving import (
    chat_top_logprobs_limit,
    completion_top_logprobs_limit,
)
from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionLogProbs
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.scale_out.token_in_token_out import protocol as tokens
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens

from admission.engine.frontend import content, spelling, writer
from admission.engine.frontend.body import WRITTEN_ROUTES, Body, PromptStandIn
from admission.engine.frontend.rows import Rows
from admission.engine.frontend.sampled import rows_of
from admission.engine.frontend.segments import Segment
from admission.engine.patches import wrap

_TOP = ("top_logprobs",)
# The fields that the writers take vLLM's models to have.
_FIELDS: dict[Any, tuple[str, ...]] = {
    CompletionLogProbs: ("text_offset", "token_logprobs", "tokens", *_TOP),
    chat.ChatCompletionLogProbsContent: content.ChatEntry.__struct_fields__ + _TOP,
    response_output_text.Logprob: content.ResponseEntry.__struct_fields__ + _TOP,
    response_text_delta_event.Logprob: content.DeltaEntry.__struct_fields__ + _TOP,
    tokens.GenerateLogProbsContent: content.TokenEntry.__struct_fields__ + _TOP,
}


def install() -> None:
    wrap(OpenAIServingCompletion, "_create_completion_logprobs")(completion_logprobs)
    wrap(OpenAIServingChat, "_create_chat_logprobs")(chat_logprobs)
    wrap(OpenAIServingResponses, "_create_response_logprobs")(response_logprobs)
    wrap(ServingTokens, "_create_text_logprobs")(generated_text_logprobs)
    wrap(ServingTokens, "_create_tokens_logprobs")(generated_token_logprobs)
    if any(tuple(model.model_fields) != names for model, names in _FIELDS.items()):
        WRITTEN_ROUTES.clear()


def completion_logprobs(
    original: Callable[..., CompletionLogProbs],
    serving: Any,
    token_ids: Sequence[int],
    top_logprobs: Sequence[Any],
    **options: Any,
) -> CompletionLogProbs:
    """Positions are unscored first, then an echoed prompt's, then generated."""
    as_ids = _as_ids(serving, options)
    body, segments = None, []
    if top_logprobs and isinstance(prompt := top_logprobs[0], PromptStandIn):
        body, segments = prompt.body, prompt.last_segment.path()
        unscored, prompt_len = prompt.unscored, prompt.unscored + prompt.scored
    else:  # an echoed prompt of one token has no rows
        unscored = prompt_len = int(bool(top_logprobs) and top_logprobs[0] is None)

    if generated := top_logprobs[prompt_len:]:
        if rows := _writable(token_ids[prompt_len:], generated, as_ids):
            body = generated[0].generation.body
            segments.append(Segment(rows))
        elif body is not None:
            scored = [row for segment in segments for row in segment.rows.objects()]
            body, top_logprobs = None, [*[None] * unscored, *scored, *generated]
    if body is None:
        return original(serving, token_ids, top_logprobs, **options)

    first = []
    if unscored:
        nothing = [None] * unscored
        first = original(serving, token_ids[:unscored], nothing, **options).tokens
    top_limit = completion_top_logprobs_limit(
        options["num_output_top_logprobs"], bool(options.get("logprob_token_ids"))
    )
    form = writer.CompletionForm(top_limit, as_ids, body.encode)
    offset = options.get("initial_text_offset", 0)
    mark = body.mark(
        lambda _: writer.completion_logprobs(first, segments, form, offset)
    )
    if not body.streamed:
        return CompletionLogProbs(tokens=[mark])
    # vLLM starts the next event's offsets at the end of this one's last token.
    end = offset + sum(map(len, first))
    end += sum(writer.token_lengths(segment.rows, as_ids) for segment in segments)
    return CompletionLogProbs(text_offset=[end - len(mark)], tokens=[mark])


def chat_logprobs(original: Callable[..., Any], serving: Any, **options: Any) -> Any:
    top_limit = chat_top_logprobs_limit(
        options.get("num_output_top_logprobs"), bool(options.get("logprob_token_ids"))
    )
    mark = _mark(options, content.chat, _as_ids(serving, options), top_limit)
    return _chat_stand_in(mark) if mark else original(serving, **options)


def generated_text_logprobs(
    original: Callable[..., Any], serving: Any, **options: Any
) -> Any:
    as_ids = options.get("tokenizer") is None
    mark = _mark(options, content.generated_text, as_ids, options.get("top_limit"))
    return _chat_stand_in(mark) if mark else original(serving, **options)


def generated_token_logprobs(
    original: Callable[..., Any], serving: Any, **options: Any
) -> Any:
    mark = _mark(options, content.generated_tokens, as_ids=True, top_limit=None)
    if not mark:
        return original(serving, **options)
    stand_in = tokens.GenerateLogProbsContent(token_id=int(mark), logprob=0.0)
    return tokens.GenerateLogProbs(content=[stand_in])


def response_logprobs(
    original: Callable[..., Any], serving: Any, **options: Any
) -> Any:
    as_ids, positions = serving.return_tokens_as_token_ids, options["logprobs"]
    rows = _writable(options["token_ids"], positions, as_ids)
    if rows is None:
        return original(serving, **options)

    body: Body = positions[0].generation.body
    top_limit = max(options.get("top_logprobs") or 0, 0)

    def write(layout: content.Layout) -> Iterable[bytes]:
        return content.positions(rows, layout, as_ids, top_limit, body.encode)

    # A stream sends a token's entries as it comes, without their `bytes`, and in
    # full in each of the events that end the response.
    in_full = functools.cache(lambda: [b"".join(write(content.response))])

    def write_event(stand_in: bytes) -> Iterable[bytes]:
        return in_full() if b'"bytes"' in stand_in else write(content.response_delta)

    if body.streamed:
        mark = body.mark(write_event, repeats=True)
    else:
        mark = body.mark(lambda _: write(content.response))
    stand_in = response_output_text.Logprob
    return [stand_in(token=mark, bytes=[], logprob=0.0, top_logprobs=[])]


def _mark(
    options: dict[str, Any], layout: content.Layout, as_ids: bool, top_limit: int | None
) -> str | None:
    positions = options["top_logprobs"]
    rows = _writable(options["token_ids"], positions, as_ids)
    if rows is None:
        return None
    body: Body = positions[0].generation.body
    encode = body.encode
    return body.mark(
        lambda _: content.positions(rows, layout, as_ids, top_limit, encode)
    )


def _writable(token_ids: Sequence[int], positions: Any, as_ids: bool) -> Rows | None:
    rows = rows_of(token_ids, positions) if isinstance(positions, list) else None
    if rows is None or (rows.token_text is None and not as_ids):
        return None
    return rows if spelling.can_write(rows) else None


def _as_ids(serving: Any, options: dict[str, Any]) -> bool:
    asked = options.get("return_as_token_id")
    return serving.return_tokens_as_token_ids if asked is None else asked


def _chat_stand_in(mark: str) -> chat.ChatCompletionLogProbs:
    stand_in = chat.ChatCompletionLogProbsContent(token=mark)
    return chat.ChatCompletionLogProbs(content=[stand_in])
