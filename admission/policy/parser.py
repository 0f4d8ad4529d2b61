"""A policy's YAML as nested dicts of text, with the line of every key."""

from typing import Any

import yaml

Key = tuple[str, ...]

_NULL = "tag:yaml.org,2002:null"
_MAX_DEPTH = 2


class YamlError(ValueError):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def read_yaml(content: bytes) -> tuple[Any, dict[Key, int]]:
    """The document, and the line on which each key stands.

    Scalars other than null stay text for the policy's fields to read, since
    YAML's own typing takes 0512 for octal and `no` for false.
    """
    try:
        loader = yaml.SafeLoader(content)
        # Text that was pasted from a web page has these for spaces.
        loader.buffer = loader.buffer.replace("\N{NO-BREAK SPACE}", " ")
        root = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error) from None
    except yaml.reader.ReaderError as error:
        raise YamlError(f"not UTF-8 text at position {error.position}") from None
    except RecursionError:
        raise YamlError("nested too deeply") from None
    lines: dict[Key, int] = {}
    return (None if root is None else _value(root, (), lines)), lines


def _value(node: yaml.Node, path: Key, lines: dict[Key, int]) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL else node.value
    # No field takes a list or a deeper mapping, so a placeholder fails as well
    # as the real thing, and aliases cannot expand without bound.
    if isinstance(node, yaml.SequenceNode):
        return [...]
    if len(path) == _MAX_DEPTH:
        return {...: ...}
    mapping = {}
    for name_node, value_node in node.value:
        line = name_node.start_mark.line + 1
        if not isinstance(name_node, yaml.ScalarNode):
            raise YamlError("a key must be a plain name", line)
        key = (*path, name_node.value)
        if key in lines:
            name = ".".join(key)
            raise YamlError(f"{name!r} is already set on line {lines[key]}", line)
        lines[key] = line
        mapping[name_node.value] = _value(value_node, key, lines)
    return mapping


def _syntax_error(error: yaml.MarkedYAMLError) -> YamlError:
    mark = error.problem_mark
    line = mark.line + 1 if mark else None
    if r"'\t'" in (error.problem or ""):
        return YamlError("found a tab; YAML takes only spaces here", line)
    context = error.context
    if context and error.context_mark:
        context += f" from line {error.context_mark.line + 1}"
    problem = ", ".join(filter(None, (context, error.problem)))
    return YamlError(f"not valid YAML: {problem}", line)
