"""A conversation's tokens, as vLLM would render it, and its assistant's among them."""

import copy
import functools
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


class Conversations:
    def __init__(self, front: FrontEnd, template_kwargs: dict[str, Any]) -> None:
        self._renderer = renderer = front.renderer
        self._model = front.vllm_config.model_config
        if not isinstance(renderer, hf.HfRenderer):
            raise ValueError("messages need a chat template: use --tokenizer-mode hf")
        renderer.validate_request_chat_template_kwargs(template_kwargs)
        if "chat_template" in template_kwargs:  # it is code, and would run here
            raise ValueError("the chat template is the engine's: use --chat-template")
        setting = functools.partial(
            getattr, getattr(renderer, "chat_template_config", None)
        )
        self._template = setting("chat_template", None)
        self._format = setting("chat_template_content_format", "auto")
        self._kwargs = (
            setting("default_chat_template_kwargs", None) or {}
        ) | template_kwargs
        self._kwargs |= {
            "add_generation_prompt": False,
            "continue_final_message": False,
        }
        self._tokenizer = tokenizer = renderer.get_tokenizer()
        stop_ids = np.ravel(front.generation_config.get("eos_token_id") or []).tolist()
        stops = tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(stop_ids)
        self._stops, self._specials = (
            set(filter(None, stops)),
            tokenizer.get_added_vocab(),
        )

    def render(self, messages: Any, tools: Any) -> tuple[dict[str, Any], Spans]:
        """vLLM's prompt, with its text and media, and the characters to score."""
        kwargs = (
            self._kwargs | {"tokenize": False} | ({"tools": tools} if tools else {})
        )
        media = getattr(self._model.multimodal_config, "media_io_kwargs", None)
        params = ChatParams(self._template, self._format, kwargs, media)
        conversation, prompt = self._renderer.render_messages(_own(messages), params)
        if not any(message["role"] == "assistant" for message in conversation):
            raise ValueError("it has no assistant's turn to score")
        del kwargs["tokenize"]
        template = hf.resolve_chat_template(
            self._tokenizer,
            self._template,
            kwargs.get("tools"),
            model_config=self._model,
        )
        if _GENERATION_TAG.search(template):
            options = hf.resolve_chat_template_kwargs(self._tokenizer, template, kwargs)
            options = self._tokenizer.special_tokens_map | options
            options |= {"chat_template": template, "return_assistant_tokens_mask": True}
            (text,), (spans,) = render_jinja_template([conversation], **options)
            if text == prompt["prompt"] and spans:
                return prompt, spans

        def render(messages: list[Message], add_generation_prompt: bool) -> str:
            options = params.get_apply_chat_template_kwargs() | {"tokenize": False}
            options["add_generation_prompt"] = add_generation_prompt
            return hf.safe_apply_chat_template(
                self._model, self._tokenizer, messages, **options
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


def _own(messages: Any) -> list[Message]:
    """vLLM edits tool calls in place, and renames the reasoning only on its routes."""
    own = [copy.deepcopy(m) if m.get("tool_calls") else dict(m) for m in messages]
    for message in own:
        message["reasoning"] = message.get("reasoning") or message.get(
            "reasoning_content"
        )
    return own
