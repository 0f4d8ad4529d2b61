"""A conversation's tokens, as vLLM would render it, and its assistant's among them."""

import copy
import re
import time
from typing import Any

import numpy as np
from transformers.utils.chat_template_utils import render_jinja_template
from vllm.renderers import ChatParams, hf

from admission.engine.frontend.front_end import FrontEnd
from admission.engine.frontend.scores.texts import Encoding
from admission.engine.frontend.scores.turns import Message, TurnFinder

Spans = list[tuple[int, int]]

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_WHOLE = {"add_generation_prompt": False, "continue_final_message": False}
_TEXT = {"tokenize": False}


class Conversations:
    def __init__(self, front: FrontEnd, template_kwargs: dict[str, Any]) -> None:
        self._renderer = renderer = front.renderer
        self._model = front.vllm_config.model_config
        if not isinstance(renderer, hf.HfRenderer):
            raise ValueError("messages need a chat template: use --tokenizer-mode hf")
        renderer.validate_request_chat_template_kwargs(template_kwargs)
        if "chat_template" in template_kwargs:  # it is code, and would run here
            raise ValueError("the chat template is the engine's: use --chat-template")
        config = getattr(renderer, "chat_template_config", None)
        self._template = getattr(config, "chat_template", None)
        self._format = getattr(config, "chat_template_content_format", "auto")
        defaults = getattr(config, "default_chat_template_kwargs", None) or {}
        self._kwargs = defaults | template_kwargs | _WHOLE
        self._tokenizer = tokenizer = renderer.get_tokenizer()
        stop_ids = np.ravel(front.generation_config.get("eos_token_id") or []).tolist()
        stops = {tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(stop_ids)}
        self._stops, self._specials = stops - {None}, tokenizer.get_added_vocab()

    def render(self, messages: Any, tools: Any) -> tuple[dict[str, Any], Spans]:
        """vLLM's prompt, with its text and media, and the characters to score."""
        kwargs, tokenizer = self._kwargs | {"tools": tools or None}, self._tokenizer
        media = getattr(self._model.multimodal_config, "media_io_kwargs", None)
        params = ChatParams(self._template, self._format, kwargs | _TEXT, media)
        conversation, prompt = self._renderer.render_messages(
            [*map(_own, messages)], params
        )
        if not any(message["role"] == "assistant" for message in conversation):
            raise ValueError("it has no assistant's turn to score")
        template = hf.resolve_chat_template(
            tokenizer, self._template, tools or None, model_config=self._model
        )
        if _GENERATION_TAG.search(template):
            options = hf.resolve_chat_template_kwargs(tokenizer, template, kwargs)
            options = tokenizer.special_tokens_map | options
            options |= {"chat_template": template, "return_assistant_tokens_mask": True}
            (text,), (spans,) = render_jinja_template([conversation], **options)
            if text == prompt["prompt"] and spans:
                return prompt, spans

        def render(messages: list[Message], add_generation_prompt: bool) -> str:
            options = params.get_apply_chat_template_kwargs()
            options["add_generation_prompt"] = add_generation_prompt
            return hf.safe_apply_chat_template(
                self._model, tokenizer, messages, **options
            )

        has_prompt = "add_generation_prompt" in template
        finder = TurnFinder(
            render, conversation, self._stops, self._specials, has_prompt
        )
        return prompt, finder.spans(prompt["prompt"])

    def with_media(
        self, prompt: dict[str, Any], encoding: Encoding, spans: Spans
    ) -> tuple[dict[str, Any], Spans]:
        """The engine's input, in which an image takes many tokens, and its spans."""
        prompt, renderer = prompt | {"prompt_token_ids": encoding.ids}, self._renderer
        # vLLM's cache of media counts on each being sent, and in this order.
        expanded = renderer._mm_executor.submit(
            renderer.process_for_engine, prompt, time.time(), skip_mm_cache=True
        ).result()
        before, after = (
            "".join(map(chr, p["prompt_token_ids"])) for p in (prompt, expanded)
        )
        moved = []
        for first, end in spans:
            turn = re.compile(f"(?={re.escape(before[first:end])})")
            old, new = (
                [m.start() for m in turn.finditer(ids)] for ids in (before, after)
            )
            if len(old) != len(new):
                raise ValueError("an assistant's turn cannot be told from its media")
            moved.append((place := new[old.index(first)], place + end - first))
        return expanded, moved


def _own(message: Message) -> Message:
    """vLLM edits tool calls in place, and renames the reasoning only on its routes."""
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    calls = copy.deepcopy(message.get("tool_calls"))
    return {**message, "reasoning": reasoning, "tool_calls": calls}
