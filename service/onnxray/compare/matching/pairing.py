"""Which vertex of the base is which of the head."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from onnxray.compare.matching.side import Integers, Side, Slot, VertexEdge, integers

T = TypeVar("T")
Pair = tuple[int, int]
_Origin = tuple[int, Slot]  # A vertex, and which of its outputs.

# How many unmatched vertices a search passes through. A bound keeps the whole diff linear.
MAX_DETOUR = 32
_A_CONSTANT: _Origin = (-1, "constant")


class Pairing:
    """The pairs made so far. `in_head` maps a base vertex to its partner, and `in_base` the reverse."""

    def __init__(self, base: Side, head: Side) -> None:
        self.base, self.head = base, head
        self.in_head: dict[int, int] = {}
        self.in_base: dict[int, int] = {}

    def join(self, old: int, new: int) -> None:
        self.in_head[old], self.in_base[new] = new, old

    def separate(self, old: int) -> None:
        del self.in_base[self.in_head.pop(old)]

    def are_free(self, old: int, new: int) -> bool:
        return old not in self.in_head and new not in self.in_base

    def is_done(self) -> bool:
        return len(self.in_head) == min(len(self.base.vertices), len(self.head.vertices))

    def free_in_base(self) -> list[int]:
        free: list[int] = unmatched(self.base, self.in_head).tolist()
        return free

    def free_in_head(self) -> list[int]:
        free: list[int] = unmatched(self.head, self.in_base).tolist()
        return free

    def with_other_edges(self) -> set[int]:
        """Returns the matched base vertices whose edges do not lead in exactly as their partners' do.

        Those are few, and only they or a vertex with other constants can have `rewired_slots`.
        """
        base, head = self.base.edges, self.head.edges
        partners = np.full(len(self.base.vertices), -1)
        partners[integers(self.in_head)] = integers(self.in_head.values())
        # How many edges lead into each vertex, and in which row they start.
        base_counts = np.bincount(base.users, minlength=len(self.base.vertices))
        head_counts = np.bincount(head.users, minlength=len(self.head.vertices))
        base_starts, head_starts = base_counts.cumsum() - base_counts, head_counts.cumsum() - head_counts
        matched = np.flatnonzero(partners >= 0)
        is_different = np.zeros(len(partners), bool)
        is_different[matched] = base_counts[matched] != head_counts[partners[matched]]

        # Of the rest, compare the first edge with the partner's first, and so on.
        rows = np.flatnonzero(((partners >= 0) & ~is_different)[base.users])
        users = base.users[rows]
        head_rows = head_starts[partners[users]] + rows - base_starts[users]
        is_same = partners[base.sources[rows]] == head.sources[head_rows]
        is_same &= (base.outputs[rows] == head.outputs[head_rows]) & (
            base.slots[rows] == head.slots[head_rows]
        )
        is_different[users[~is_same]] = True
        return set(np.flatnonzero(is_different).tolist())

    def rewired_slots(self, old: int, new: int) -> list[Slot]:
        """Returns the operands of a pair that come from elsewhere, unless added or removed nodes account for that."""
        before, after = self.base.vertices[old], self.head.vertices[new]
        slots = []
        for slot in before.reads | after.reads | before.constants | after.constants:
            was, now = before.reads.get(slot), after.reads.get(slot)
            if was and now and self.in_head.get(was.source) == now.source and was.output == now.output:
                continue
            is_on_both_sides = (was or slot in before.constants) and (now or slot in after.constants)
            is_computed = was or now  # Two constants are compared elsewhere.
            if not is_on_both_sides or (is_computed and not self._is_detour(was, now)):
                slots.append(slot)
        return slots

    def _is_detour(self, was: VertexEdge | None, now: VertexEdge | None) -> bool:
        """Whether an operand still comes from the same place, only through added or removed nodes."""
        if was and now and self.are_free(was.source, now.source):
            return True
        before = _origins(self.base, self.in_head, was)
        after = _origins(self.head, self.in_base, now)
        if before is None or after is None:
            return True
        return any((self.in_head.get(index, index), output) in after for index, output in before)


def unmatched(side: Side, matched: dict[int, int]) -> Integers:
    """Returns the vertices of one side that have no partner, in their order."""
    is_free = np.ones(len(side.vertices), bool)
    is_free[integers(matched)] = False
    return np.flatnonzero(is_free)


def _origins(side: Side, matched: dict[int, int], edge: VertexEdge | None) -> set[_Origin] | None:
    """Follows an operand back to matched vertices and returns those, or None if they are too far."""
    if edge is None:
        return {_A_CONSTANT}
    origins, passed, pending = set(), set(), [edge]
    while pending:
        edge = pending.pop()
        if edge.source in matched:
            origins.add((edge.source, edge.output))
        elif edge.source not in passed:
            passed.add(edge.source)
            if len(passed) > MAX_DETOUR:
                return None
            vertex = side.vertices[edge.source]
            pending.extend(vertex.reads.values())
            if vertex.constants or not vertex.reads:
                origins.add(_A_CONSTANT)
    return origins


def shared_groups(
    base: Iterable[T], base_key: Callable[[T], Hashable], head: Iterable[T], head_key: Callable[[T], Hashable]
) -> Iterator[tuple[list[T], list[T]]]:
    """Yields, for each key that both sides have, the items of each side that have it. None is no key."""
    groups: dict[Hashable, tuple[list[T], list[T]]] = {}
    for item in base:
        if (key := base_key(item)) is not None:
            groups.setdefault(key, ([], []))[0].append(item)
    for item in head:
        if group := groups.get(head_key(item)):
            group[1].append(item)
    return (group for group in groups.values() if group[1])


def unique_pairs(
    base: Iterable[T], base_key: Callable[[T], Hashable], head: Iterable[T], head_key: Callable[[T], Hashable]
) -> list[tuple[T, T]]:
    """Returns the pairs of items that alone have their key on each side. None is no key."""
    groups = shared_groups(base, base_key, head, head_key)
    return [(olds[0], news[0]) for olds, news in groups if len(olds) == len(news) == 1]
