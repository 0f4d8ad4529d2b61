"""A prefix tree over token ids, which says which run has each row."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from admission.reuse.run import Prompt, Run

# A node, its key and its place in the table.
_NODE_BYTES = 400


@dataclass(slots=True, eq=False)
class Node:
    """Rows [start, end), which are the same for every prompt that passes through."""

    node_id: int
    key: Hashable
    start: int
    end: int
    # The latest runs that have, or plan to compute, these rows' KV and their scores.
    kv: Run
    scores: Run | None = None


# The nodes that a prompt enters, in order, each with the row where it leaves. A list
# of pairs would set off the garbage collector, which walks every queued prompt.
Path = dict[Node, int]


class ScoreTree:
    """Least recently used out, bounded in bytes.

    Eviction drops only the tree's reference: a request keeps what it has borrowed.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        # Keyed by a node's parent and first target. A parent is always more recent
        # than its children, so the oldest node is a leaf.
        self._nodes: OrderedDict[Hashable, Node] = OrderedDict()
        self._node_ids = itertools.count()

    def path(self, prompt: Prompt) -> Path:
        path: Path = {}
        find, key_at, end_row = self._nodes.get, prompt.keys.item, prompt.end_row
        node = find(_root_key(prompt))
        while node:
            # The first target is in the key, so one row needs no comparing.
            row = node.end if node.end - node.start == 1 else _parting_row(node, prompt)
            path[node] = row
            if row < node.end or row == end_row:
                break
            node = find((node.node_id, key_at(row + 1)))
        return path

    def add(self, run: Run, path: Path, kv_start: int) -> None:
        """Point at the run for its KV from `kv_start` on, and any scores it lends."""
        prompt, nodes = run.prompt, []
        first_own = min(kv_start, run.first_row)
        for node, end in path.items():
            if end <= first_own and end == node.end:
                nodes.append(node)
                continue
            # A node is the run's whole or not at all.
            for row in sorted({kv_start, run.first_row, end}):
                if node.start < row <= end:
                    nodes.append(node if row == node.end else self._split(node, row))
                    self._give(nodes[-1], run, kv_start)
                    if nodes[-1] is node:
                        break
        row = nodes[-1].end if nodes else 0
        for end in sorted({run.first_row, prompt.end_row}):
            if end > row:
                key = _key(nodes[-1], prompt) if nodes else _root_key(prompt)
                nodes.append(self._put(Node(next(self._node_ids), key, row, end, run)))
                self._give(nodes[-1], run, kv_start)
                row = end
        touch = self._nodes.move_to_end
        for node in reversed(nodes):
            touch(node.key)
        self.resize(self.capacity_bytes)

    def resize(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        while self.used_bytes > capacity_bytes:
            node = self._nodes.popitem(last=False)[1]
            self.used_bytes -= _NODE_BYTES
            self._replace(node.kv, None)
            self._replace(node.scores, None)

    def clear(self) -> None:
        self._nodes.clear()
        self.used_bytes = 0

    def _give(self, node: Node, run: Run, kv_start: int) -> None:
        if node.end > kv_start and node.kv is not run:
            self._replace(node.kv, run)
            node.kv = run
        if node.end > run.first_row and run.lends_scores:
            self._replace(node.scores, run)
            node.scores = run

    def _split(self, node: Node, row: int) -> Node:
        """The node keeps its children and the rows from `row` on. Gives its parent."""
        parent = self._put(replace(node, node_id=next(self._node_ids), end=row))
        node.start, node.key = row, _key(parent, node.kv.prompt)
        self._nodes[node.key] = node
        return parent

    def _put(self, node: Node) -> Node:
        self._nodes[node.key] = node
        self.used_bytes += _NODE_BYTES
        self._replace(None, node.kv)
        self._replace(None, node.scores)
        return node

    def _replace(self, old: Run | None, new: Run | None) -> None:
        """A run takes memory for as long as any node points at it."""
        if new:
            self.used_bytes += 0 if new.num_nodes else new.size_bytes
            new.num_nodes += 1
        if old:
            old.num_nodes -= 1
            self.used_bytes -= 0 if old.num_nodes else old.size_bytes


def _root_key(prompt: Prompt) -> Hashable:
    return prompt.scope, *prompt.keys[:2].tolist()


def _key(parent: Node, prompt: Prompt) -> Hashable:
    return parent.node_id, prompt.keys.item(parent.end + 1)


def _parting_row(node: Node, prompt: Prompt) -> int:
    """The first of the node's rows whose target is not the prompt's."""
    end = min(node.end, prompt.end_row)
    targets = slice(node.start + 1, end + 1)
    theirs, ours = node.kv.prompt.keys[targets], prompt.keys[targets]
    if theirs.tobytes() == ours.tobytes():  # the usual case, and several times quicker
        return end
    differs = theirs != ours
    # The first target is in the node's key, so index 0 can only mean "none".
    return node.start + (int(differs.argmax()) or len(differs))
