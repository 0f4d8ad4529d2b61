"""Patches on the functions that turn logprobs into vLLM's response models.

Each returns a stand-in (see stand_ins.py) when it is given rows that the plugin has
kept as arrays, and leaves anything else to vLLM.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from vllm.entrypoints.generate.base.serving import (
    chat_top_logprobs_limit,
    completion_top_logprobs_limit,
)
from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionLogProbs
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion

from admission.engine.frontend.results import chat_json, completion_json, json_text
from admission.engine.frontend.results.generated_rows import rows_of
from admission.engine.frontend.results.logprob_arrays import Rows
from admission.engine.frontend.results.shared_rows import Passage
from admission.engine.frontend.results.stand_ins import (
    WRITTEN_ROUTES,
    PromptStandIn,
    StandIns,
)
from admission.engine.patches import wrap

_TOP = ("top_logprobs",)
# The fields that the writers take vLLM's models to have.
_FIELDS: dict[Any, tuple[str, ...]] = {
    CompletionLogProbs: ("text_offset", "token_logprobs", "tokens", *_TOP),
    chat.ChatCompletionLogProbsContent: chat_json.ChatEntry.__struct_fields__ + _TOP,
}


def install() -> None:
    wrap(OpenAIServingCompletion, "_create_completion_logprobs")(completion_logprobs)
    wrap(OpenAIServingChat, "_create_chat_logprobs")(chat_logprobs)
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
    stand_ins, passages = None, []
    if top_logprobs and isinstance(prompt := top_logprobs[0], PromptStandIn):
        stand_ins, passages = prompt.stand_ins, prompt.last_passage.path()
        unscored, prompt_len = prompt.unscored, prompt.unscored + prompt.scored
    else:  # an echoed prompt of one token has no rows
        unscored = prompt_len = int(bool(top_logprobs) and top_logprobs[0] is None)

    if generated := top_logprobs[prompt_len:]:
        if rows := _writable(token_ids[prompt_len:], generated, as_ids):
            stand_ins = generated[0].generation.stand_ins
            passages.append(Passage(rows))
        elif stand_ins is not None:
            scored = [row for passage in passages for row in passage.rows.objects()]
            stand_ins, top_logprobs = None, [*[None] * unscored, *scored, *generated]
    if stand_ins is None:
        return original(serving, token_ids, top_logprobs, **options)

    first = []
    if unscored:
        nothing = [None] * unscored
        first = original(serving, token_ids[:unscored], nothing, **options).tokens
    top_limit = completion_top_logprobs_limit(
        options["num_output_top_logprobs"], bool(options.get("logprob_token_ids"))
    )
    form = completion_json.CompletionForm(top_limit, as_ids, stand_ins.encode)
    offset = options.get("initial_text_offset", 0)
    mark = stand_ins.mark(
        lambda: completion_json.completion_logprobs(first, passages, form, offset)
    )
    if not stand_ins.streamed:
        return CompletionLogProbs(tokens=[mark])
    # vLLM starts the next event's offsets at the end of this one's last token.
    end = offset + sum(map(len, first))
    end += sum(
        completion_json.token_lengths(passage.rows, as_ids) for passage in passages
    )
    return CompletionLogProbs(text_offset=[end - len(mark)], tokens=[mark])


def chat_logprobs(original: Callable[..., Any], serving: Any, **options: Any) -> Any:
    positions, as_ids = options["top_logprobs"], _as_ids(serving, options)
    if (rows := _writable(options["token_ids"], positions, as_ids)) is None:
        return original(serving, **options)
    top_limit = chat_top_logprobs_limit(
        options.get("num_output_top_logprobs"), bool(options.get("logprob_token_ids"))
    )
    stand_ins: StandIns = positions[0].generation.stand_ins
    write = functools.partial(
        chat_json.content, rows, as_ids, top_limit, stand_ins.encode
    )
    stand_in = chat.ChatCompletionLogProbsContent(token=stand_ins.mark(write))
    return chat.ChatCompletionLogProbs(content=[stand_in])


def _writable(token_ids: Sequence[int], positions: Any, as_ids: bool) -> Rows | None:
    rows = rows_of(token_ids, positions) if isinstance(positions, list) else None
    if rows is None or (rows.token_text is None and not as_ids):
        return None
    return rows if json_text.can_write(rows) else None


def _as_ids(serving: Any, options: dict[str, Any]) -> bool:
    asked = options.get("return_as_token_id")
    return serving.return_tokens_as_token_ids if asked is None else asked
