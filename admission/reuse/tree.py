"""A prefix tree over token ids, which says which run has each row."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from admission.reuse.run import Prompt, Run

# A node, its key and its place in the table.
_NODE_BYTES = 400


@dataclass(slots=True, eq=False)
class Node:
    """Rows [start, end), which are the same for every prompt that passes through."""

    node_id: int
    start: int
    end: int
    # The latest runs to compute these rows' KV, and their scores.
    kv: Run
    scores: Run | None = None


class ScoreTree:
    """Least recently used out, bounded in bytes.

    Eviction drops only the tree's reference: a request keeps what it has borrowed.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        # Keyed by a node's parent and first token. A parent is always more recent
        # than its children, so the oldest node is a leaf.
        self._nodes: OrderedDict[Hashable, Node] = OrderedDict()
        self._references: Counter[Run] = Counter()
        self._node_ids = itertools.count()

    def path(self, prompt: Prompt) -> list[tuple[Node, int]]:
        """The nodes that the prompt enters, each with the row where it leaves."""
        path: list[tuple[Node, int]] = []
        node, row = None, 0
        while row < prompt.end_row and (node is None or row == node.end):
            if (node := self._nodes.get(_key(node, prompt, row))) is None:
                break
            row = _parting_row(node, prompt)
            path.append((node, row))
        return path

    def add(self, run: Run, kv_start: int) -> None:
        """Point at the run for its KV from `kv_start` on, and any scores it lends."""
        prompt, keys = run.prompt, []
        parent, row = None, 0
        while row < prompt.end_row:
            keys.append(key := _key(parent, prompt, row))
            if (node := self._nodes.get(key)) is None:
                node = Node(next(self._node_ids), row, prompt.end_row, run)
                self._put(key, node)
            # A node is the run's whole or not at all.
            end = _parting_row(node, prompt)
            if node.kv is not run:
                end = min(e for e in (end, kv_start, run.first_row) if e > row)
            if end < node.end:
                node = self._split(key, node, end)
            self._hold(node, -1)
            if end > kv_start:
                node.kv = run
            if end > run.first_row and run.lends_scores:
                node.scores = run
            self._hold(node, 1)
            parent, row = node, end
        for key in reversed(keys):
            self._nodes.move_to_end(key)
        self.resize(self.capacity_bytes)

    def resize(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        while self.used_bytes > capacity_bytes:
            self._hold(self._nodes.popitem(last=False)[1], -1)

    def clear(self) -> None:
        self._nodes.clear()
        self._references.clear()
        self.used_bytes = 0

    def _split(self, key: Hashable, node: Node, row: int) -> Node:
        """The node keeps its children and the rows from `row` on. Gives its parent."""
        parent = replace(node, node_id=next(self._node_ids), end=row)
        node.start = row
        self._put(key, parent)
        self._nodes[_key(parent, node.kv.prompt, row)] = node
        return parent

    def _put(self, key: Hashable, node: Node) -> None:
        self._nodes[key] = node
        self._hold(node, 1)

    def _hold(self, node: Node, change: int) -> None:
        """A run takes memory for as long as any node points at it."""
        self.used_bytes += change * _NODE_BYTES
        for run in filter(None, (node.kv, node.scores)):
            before = self._references.pop(run, 0)
            if after := before + change:
                self._references[run] = after
            if not (before and after):
                self.used_bytes += change * run.size_bytes


def _key(parent: Node | None, prompt: Prompt, row: int) -> Hashable:
    if parent is None:
        return prompt.scope, *prompt.keys[:2].tolist()
    return parent.node_id, prompt.keys.item(row + 1)


def _parting_row(node: Node, prompt: Prompt) -> int:
    """The first of the node's rows whose target is not the prompt's."""
    end = min(node.end, prompt.end_row)
    targets = slice(node.start + 1, end + 1)
    differs = node.kv.prompt.keys[targets] != prompt.keys[targets]
    # The first target is in the node's key, so index 0 can only mean "none".
    return node.start + (int(differs.argmax()) or len(differs))
