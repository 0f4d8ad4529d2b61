"""Each kind of item that `prompts` may hold, read into sequences."""

import itertools
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError

from admission.engine.frontend.front_end import FrontEnd
from admission.engine.frontend.scores import arguments
from admission.engine.frontend.scores.arguments import BadArgument, is_integer, is_list
from admission.engine.frontend.scores.conversations import Conversations
from admission.engine.frontend.scores.slots import Sequence
from admission.engine.frontend.scores.texts import Context, Encoding
from admission.engine.messages import ERROR_PREFIX

# One with media is yet to be read, since that may wait for a download.
Pending = Sequence | Callable[[], Sequence]

_KINDS = (
    'must be a text or a list of ids, or have the keys "context" and "continuations", '
    '"token_ids" and "spans", or "messages"'
)
_START_COUNTS_TOKENS = (
    "counts tokens, so it is only for lists of ids. To score the end of a text, send "
    '{"context": "The answer is", "continuations": [" Paris"]} as the prompt'
)


@dataclass
class Reader:
    front: FrontEnd
    skips: bool
    add_special_tokens: bool | None
    chat_template_kwargs: dict[str, Any] | None
    tools: Any

    def read(self, prompts: Any, start: Any) -> Iterator[Pending]:
        if self.front.vllm_config.model_config.is_encoder_decoder:
            raise BadArgument("prompts", "cannot be scored by an encoder-decoder model")
        if not is_list(prompts):
            raise BadArgument("prompts", "must be a list of texts, or of other items")
        arguments.check_count(self.front, count := len(prompts), "items")
        starts = arguments.as_python(start)
        starts = starts if is_list(starts) else [starts] * count
        if len(starts) != count:
            raise BadArgument("start", f"has {len(starts)} entries for {count} prompts")
        for index, (item, first) in enumerate(zip(prompts, starts, strict=True)):
            if isinstance(item, msgspec.Raw):  # from the route
                item = arguments.decode_json(item)
            if first != 1 and not is_list(item):
                raise BadArgument("start", _START_COUNTS_TOKENS, index)
            match item:
                case {"context": context, "continuations": ends} if len(item) == 2:
                    ends = ends if is_list(ends) else []
                    count += len(ends) - 1
                    arguments.check_count(self.front, count, "sequences")
                    yield from self._continuations(index, context, ends)
                case {"messages": messages, **rest} if rest.keys() <= {"tools"}:
                    tools = rest.get("tools", self.tools)
                    read = partial(self._try, self._chat, index, messages, tools)
                    yield read if _may_have_media(messages) else read()
                case {"token_ids": ids, "spans": spans} if len(item) == 2:
                    yield self._try(self._spans, index, ids, spans)
                case _:
                    yield self._try(self._plain, index, item, first)

    def _try(self, read: Callable[..., Sequence], index: int, *args: Any) -> Sequence:
        try:
            return read(index, *args)
        except BadArgument as error:
            bad = error
        except Exception as error:  # a template or a tokenizer may raise anything
            is_clear = isinstance(error, ValueError | VLLMValidationError)
            cause = str(error) if is_clear else repr(error)
            bad = BadArgument("prompts", f"cannot be read: {cause:.500}", index)
        if not self.skips:
            raise bad
        return Sequence(index, error=str(bad).removeprefix(ERROR_PREFIX))

    def _plain(self, index: int, prompt: Any, first: Any) -> Sequence:
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt, self.add_special_tokens)["prompt_token_ids"]
        ids = self._ids(index, prompt)
        # Nothing predicts token 0, so it has no score.
        if not is_integer(first) or not 1 <= first <= len(ids):
            problem = f"must be 1 to {len(ids)} (its length), not {reprlib.repr(first)}"
            raise BadArgument("start", problem, index)
        return Sequence(index, ids, spans=((int(first), len(ids)),))

    def _spans(self, index: int, token_ids: Any, spans: Any) -> Sequence:
        ids, spans = self._ids(index, token_ids), arguments.as_python(spans)
        are_pairs = is_list(spans) and all(is_list(s) and len(s) == 2 for s in spans)
        edges = [1, *itertools.chain(*spans), len(ids)] if are_pairs else []
        if not (edges and all(map(is_integer, edges))) or edges != sorted(edges):
            problem = f"needs spans of [first, end] from 1 to {len(ids)}, in order"
            raise BadArgument("prompts", problem, index)
        spans = tuple((int(first), int(end)) for first, end in spans if first < end)
        return Sequence(index, ids, spans=spans)

    def _continuations(self, index: int, context: Any, ends: Any) -> Iterator[Sequence]:
        text: list[Context] = []

        def read_context(index: int) -> Sequence:
            if not len(ends):
                raise BadArgument("prompts", "has no continuations in a list", index)
            if not isinstance(context, str):
                return Sequence(index, self._ids(index, context))
            text.append(Context(self._encode, context, self.add_special_tokens))
            return Sequence(index, np.array(text[0].ids, np.int32))

        def read_one(index: int, number: int, ending: Any) -> Sequence:
            kept = first = len(whole.stem)
            if isinstance(ending, str) != bool(text):
                raise BadArgument("prompts", "must be all texts or all ids", index)
            if text:
                kept, ending, first = text[0].followed_by(ending)
            ids = self._ids(index, ending, kept)
            if not 0 < first < kept + len(ids):
                lack = "no token before it" if len(ids) and not first else "no tokens"
                problem = f"has continuation {number} with {lack}"
                raise BadArgument("prompts", problem, index)
            return Sequence(index, whole.stem[:kept], ids, ((first, kept + len(ids)),))

        if (whole := self._try(read_context, index)).error:
            return itertools.repeat(whole, max(len(ends), 1))
        return (self._try(read_one, index, *each) for each in enumerate(ends))

    def _chat(self, index: int, messages: Any, tools: Any) -> Sequence:
        each = messages if is_list(messages) else [None]
        if not all(isinstance(m, Mapping) and "role" in m for m in each):
            raise BadArgument("prompts", 'needs messages, each with a "role"', index)
        prompt, turns = self._conversations.render(messages, tools)
        encoding = self._encode(prompt["prompt"], bool(self.add_special_tokens))
        spans, end = [], 1
        for turn in turns:  # a token may cover the end of one and the start of the next
            first, last = encoding.covering(*turn)
            if turn[0] < turn[1] and last > max(first, end):
                spans.append((max(first, end), end := last))
        if not prompt.get("multi_modal_data"):
            return self._spans(index, encoding.ids, spans)
        media, spans = self._conversations.with_media(prompt, encoding, spans)
        # The request's last row needs a target, though nobody reads its score.
        ending = self._ids(index, [0], len(media["prompt_token_ids"]))
        sequence = self._spans(index, media["prompt_token_ids"], spans)
        return Sequence(index, sequence.stem, ending, sequence.spans, media)

    @cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self.front, self.chat_template_kwargs or {})

    def _tokenize(self, text: str, adds: bool | None, offsets: bool = False) -> Any:
        options = _options(self.front.renderer.default_cmpl_tok_params, adds, offsets)
        return self.front.renderer.tokenize_prompt({"prompt": text}, options)

    def _encode(self, text: str, adds: bool | None) -> Encoding:
        tokens = self._tokenize(text, adds, offsets=True)
        if (offsets := tokens.get("prompt_token_offsets")) is None:
            raise ValueError("this tokenizer does not say where tokens end; send ids")
        while offsets and not offsets[-1][1]:  # an EOS that the tokenizer has added
            offsets.pop()
        return Encoding(tokens["prompt_token_ids"][: len(offsets)], offsets)

    def _ids(self, index: int, ids: Any, num_before: int = 0) -> np.ndarray:
        if not is_list(ids):
            raise BadArgument("prompts", _KINDS, index)
        length, most = num_before + len(ids), self.front.max_model_len
        if not 1 <= length <= most:
            problem = f"has {length} tokens; the model takes 1 to {most}"
            raise BadArgument("prompts", problem, index)
        return arguments.token_ids(self.front, ids, "prompts", index)


@lru_cache(maxsize=32)
def _options(default: Any, adds: bool | None, offsets: bool) -> Any:
    adds = default.add_special_tokens if adds is None else adds
    return replace(default, add_special_tokens=adds, return_token_offsets=offsets)


def _may_have_media(messages: Any) -> bool:
    try:
        contents = (message.get("content") for message in messages)
        return any(p["type"] != "text" for c in contents if is_list(c) for p in c)
    except (TypeError, AttributeError, KeyError):
        return True
