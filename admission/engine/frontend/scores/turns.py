"""Where the assistant's turns are in a conversation, for any chat template.

A template may render a turn differently once others follow it, so the renderings of
a conversation's beginnings do not say. Marks in the messages' texts do.
"""

import re
import secrets
from collections.abc import Callable, Collection
from typing import Any

Message = dict[str, Any]
# Given messages, and whether to add the generation prompt.
Render = Callable[[list[Message], bool], str]

_TAG = "q" + secrets.token_hex(8)
_MARK = re.compile(rf"({_TAG}(?:begin|end)\d+x)")
_PROBE = f"{_TAG}probe"
_SAID = {"role": "assistant", "content": _PROBE}
# What may follow a turn's history: the generation prompt, a plain turn that is not the
# last, and a turn with a thought. Each shows one way in which a turn can begin.
_SEQUELS: dict[str, list[Message]] = {
    "prompt": [],
    "plain": [_SAID, {"role": "user", "content": "."}],
    "thought": [_SAID | {"reasoning": _PROBE, "reasoning_content": _PROBE}],
}


class TurnFinder:
    """A turn runs from the end of its generation prompt through its stop token."""

    def __init__(
        self,
        render: Render,
        messages: list[Message],
        stops: Collection[str],
        specials: Collection[str],
        has_generation_prompt: bool,
    ) -> None:
        self._sequels = [s for s in _SEQUELS if has_generation_prompt or s != "prompt"]
        self._render, self._messages, self._specials = render, messages, specials
        self._stop = re.compile("|".join(map(re.escape, stops)) or "(?!)")
        self._turns = [i for i, m in enumerate(messages) if m["role"] == "assistant"]
        self._marked = list(messages)
        turns = set(self._turns)
        for index in {*turns, *(turn - 1 for turn in turns if turn)}:
            self._marked[index] = _with_mark(messages[index], _mark("end", index))
        for index in {turn + 1 for turn in turns} - turns - {len(messages)}:
            self._marked[index] = _with_mark(self._marked[index], _mark("begin", index))
        self._text, self._places = "", {"": 0}
        self._surroundings: dict[Any, tuple[str, str]] = {}

    def spans(self, whole: str) -> list[tuple[int, int]]:
        """Of the characters in `whole`, which is the conversation as rendered."""
        first, *rest = _MARK.split(self._render(self._marked, False))
        place, self._text = len(first), "".join([first, *rest[1::2]])
        for mark, piece in zip(rest[::2], rest[1::2], strict=True):
            _require(mark not in self._places, "it repeats a message")
            self._places[mark], place = place, place + len(piece)
        _require(self._text == whole, "it rewrites a message")
        starts = [self._start(turn) for turn in self._turns]
        limits = zip(self._turns, starts, [*starts[1:], len(whole)], strict=True)
        return [(start, self._end(turn, start, limit)) for turn, start, limit in limits]

    def _start(self, turn: int) -> int:
        for sequel in self._sequels:
            mark, lead, _ = self._around(turn, sequel)
            place = self._places.get(mark)
            if place is not None and self._text.startswith(lead, place):
                return place + len(lead)
        raise _uncertain(f"message {turn} does not follow a generation prompt")

    def _end(self, turn: int, start: int, limit: int) -> int:
        message, text = self._messages[turn], self._text
        limit = self._places.get(_mark("begin", turn + 1), limit)
        said = self._places.get(_mark("end", turn), start)
        _require(start <= said <= limit, f"message {turn} is not in one piece")
        calls = message.get("tool_calls")
        unmarked = calls, said == start and message.get("reasoning")
        _require(
            not self._stop.search(str(unmarked)), f"message {turn} has a stop token"
        )
        is_dropped = said == start and not calls and message != self._marked[turn]
        _require(not is_dropped, f"it drops message {turn}")
        if stop := self._stop.search(text, said, limit):
            return stop.end()
        # The model's config may not name the token that this template ends turns with.
        after = self._around(turn, "plain")[2].lstrip()
        closers = [t for t in self._specials if t.strip() and after.startswith(t)]
        closer = max(closers, key=len, default="")
        if closer and (place := text.find(closer, said, limit)) >= 0:
            is_clear = not calls or text.count(closer, said, limit) == 1
            _require(is_clear, f"message {turn} has several ends")
            return place + len(closer)
        is_last = turn == len(self._messages) - 1
        _require(is_last or not calls, f"nothing ends message {turn}")
        return len(text.rstrip()) if calls else said

    def _around(self, turn: int, sequel: str) -> tuple[str, str, str]:
        """The last mark before a turn, and the template's text before and after it."""
        _require(turn > 0, "the assistant speaks first")
        before, mark = self._marked[turn - 1], _mark("end", turn - 1)
        # Turns after like messages have like surroundings, and rendering takes time.
        key = sequel, before["role"], str(before.get("content")).partition(mark)[2]
        is_alike = mark in self._places and not before.get("tool_calls")
        if is_alike and key in self._surroundings:
            return mark, *self._surroundings[key]
        messages, is_prompt = self._marked[:turn] + _SEQUELS[sequel], sequel == "prompt"
        head, probe, after = self._render(messages, is_prompt).partition(_PROBE)
        _require(is_prompt or bool(probe), "it drops the assistant's words")
        *_, last_mark, lead = "", *_MARK.split(head if is_prompt else head.rstrip(" "))
        if is_alike and last_mark == mark:
            self._surroundings[key] = lead, after
        return last_mark, lead, after


def _mark(side: str, index: int) -> str:
    return f"{_TAG}{side}{index}x"


def _with_mark(message: Message, mark: str) -> Message:
    """Inside the text's outer spaces, which a template may trim."""
    is_end, content = "end" in mark, message.get("content")
    if isinstance(content, list) and content:
        parts, side = list(content), -1 if is_end else 0
        text = _with_mark({"content": parts[side].get("text")}, mark)["content"]
        parts[side] = parts[side] | {"text": text} if text else parts[side]
        return message | {"content": parts}
    if not isinstance(content, str) or not content.strip():
        return message
    place = len(content.rstrip()) if is_end else len(content) - len(content.lstrip())
    return message | {"content": content[:place] + mark + content[place:]}


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise _uncertain(otherwise)


def _uncertain(cause: str) -> ValueError:
    return ValueError(
        f"the assistant's turns cannot be found for certain with this chat template, "
        f"as {cause}; send token_ids and spans, or give it {{% generation %}} tags"
    )
