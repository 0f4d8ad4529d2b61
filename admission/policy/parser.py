"""A policy's YAML as nested dicts of text, and the line on which a key stands."""

import re
from typing import Any

import yaml

Key = tuple[str, ...]

# An engine parses between two steps, and PyYAML is slow.
MAX_CHARACTERS = 16 << 10
_COMMENT = re.compile(r"(?<![^\s\ufeff])#[^\n\r\x85\u2028\u2029\0]*")
_NULL = "tag:yaml.org,2002:null"


class YamlError(ValueError):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class _Loader(yaml.BaseLoader):
    """Leaves every scalar but null as text, for the policy's fields to read.

    YAML's own typing would take 0512 for octal and `no` for false.
    """

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        lines: dict[str, int] = {}
        for name, _ in node.value:
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode) or name.tag == _NULL:
                raise YamlError("a key must be a plain name", line)
            if name.value in lines:
                first = lines[name.value]
                raise YamlError(f"{name.value!r} is already set on line {first}", line)
            lines[name.value] = line
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(_NULL, re.compile(r"(~|null|Null|NULL|)$"), None)
_Loader.add_constructor(_NULL, lambda loader, node: None)


class Document:
    def __init__(self, content: bytes) -> None:
        try:
            loader = _Loader(content)
            # Text that was pasted from a web page has these for spaces.
            text = loader.buffer.replace("\N{NO-BREAK SPACE}", " ")
            loader.buffer = _COMMENT.sub("", text)
            if len(loader.buffer) > MAX_CHARACTERS:
                raise YamlError(f"over {MAX_CHARACTERS:,} characters without comments")
            self._root = loader.get_single_node()
            self.value = self._root and loader.construct_document(self._root)
        except yaml.MarkedYAMLError as error:
            raise _syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            raise YamlError(f"not UTF-8 text at position {error.position}") from None
        except RecursionError:
            raise YamlError("nested too deeply") from None
        except YamlError:
            raise
        except Exception as error:
            # PyYAML lets Python's own errors out, as for the escape \U00110000.
            raise YamlError(f"not valid YAML: {error}", loader.line + 1) from None

    def line_of(self, key: Key) -> int | None:
        """The line of the key, or of as much of it as the document has."""
        node, line = self._root, None
        for part in key:
            for name, value in node.value if isinstance(node, yaml.MappingNode) else ():
                if name.value == part:
                    node, line = value, name.start_mark.line + 1
                    break
        return line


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
