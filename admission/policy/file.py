"""Reading a policy file, with errors that name the line, the key and the fix."""

import reprlib
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from admission.policy.model import Policy, Section
from admission.policy.parser import Document, Key, YamlError
from admission.policy.sizes import format_size

MAX_FILE_BYTES = 1 << 20
MAX_MESSAGE_LENGTH = 300


class PolicyError(ValueError):
    """A policy cannot be used. The message is one line."""


def load_policy(path: str | Path, row_bytes: int = 0) -> Policy:
    return parse_policy(read_policy_file(Path(path)), str(path), row_bytes)


def read_policy_file(path: Path) -> bytes:
    try:
        # Opening a pipe could block the engine's thread for good.
        if not stat.S_ISREG(path.stat().st_mode):
            raise PolicyError(f"{path}: not a regular file")
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PolicyError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise PolicyError(f"{path}: over the limit of {format_size(MAX_FILE_BYTES)}")
    return content


def parse_policy(content: bytes, origin: str, row_bytes: int = 0) -> Policy:
    """`row_bytes` is what sampling one token takes, if the model is known."""
    try:
        document = Document(content)
        return Policy.model_validate(document.value, context={"row_bytes": row_bytes})
    except YamlError as error:
        line, problem = error.line, str(error)
    except ValidationError as error:
        fault = error.errors()[0]
        line, problem = document.line_of(_key(fault)), _explain(fault)
    place = origin if line is None else f"{origin}, line {line}"
    raise PolicyError(f"{place}: {problem[:MAX_MESSAGE_LENGTH]}")


def flatten(policy: Policy) -> dict[str, str]:
    """The policy's values as a file spells them, by keys such as "memory.budget"."""
    return {".".join(key): text for key, text in _leaves(policy)}


def _leaves(section: Section, path: Key = ()) -> Iterator[tuple[Key, str]]:
    for name, value in section:
        if isinstance(value, Section):
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), section.spelt(name)


def _key(fault: ErrorDetails) -> Key:
    return tuple(str(name) for name in fault["loc"])


def _model_at(key: Key) -> Any:
    return Policy.model_fields[key[0]].annotation if key else Policy


def _explain(fault: ErrorDetails) -> str:
    key = _key(fault)
    name = ".".join(key)
    if fault["type"] == "extra_forbidden":
        unknown = f"unknown key {name[:80]!r}"
        for known, _ in _leaves(Policy()):
            if known[-1] == key[-1]:
                home = f"indented under '{known[0]}:'" if known[1:] else "unindented"
                return f"{unknown}; {key[-1]} belongs {home}"
        return f"{unknown}; expected one of {_names_in(key[:-1])}"
    found = _describe(fault["input"])
    if fault["type"] == "slip":
        return f"{name} is {found}; {fault['msg']}"
    if fault["type"] == "model_type":
        subject = name or "the policy"
        return f"{subject} is {found}; expected 'key: value' lines for {_names_in(key)}"
    if not key or (len(key) == 1 and key != ("mode",)):
        return f"the key {found} is not valid text"
    field = _model_at(key[:-1]).model_fields[key[-1]]
    return f"{name} is {found}; {field.json_schema_extra['errorMessage']}"


def _names_in(section: Key) -> str:
    return ", ".join(_model_at(section).model_fields)


def _describe(value: Any) -> str:
    kinds = {type(None): "empty", list: "a list", dict: "a mapping"}
    return kinds.get(type(value)) or reprlib.repr(value)
