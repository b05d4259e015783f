"""Scores pairs of vertices by their surroundings, and extends a pairing along edges, likeliest pair first.

It steps over what was added or removed.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from onnxray.compare.figures import size_mismatch
from onnxray.compare.matching.pairing import MAX_DETOUR, Pair, Pairing, unique_pairs
from onnxray.compare.matching.side import Integers, Side, Slot, Vertex, VertexEdge, integers, mixed
from onnxray.report.base import Record
from onnxray.report.graph import Value

_REACHES = (1, 3)
_COMPARED_SHAPES = 3
_SAME_RANK = 0.875  # Just short of an equal shape, which still wins a tie.
_MAX_GAP = 6  # Steps through unmatched vertices; a quantized MatMul takes five.
_MAX_RIVALS = 64  # Pairs that are weighed against each other at one place.
_CONVINCING = 3
_MARGIN = 2  # A pair waits for better evidence while a rival scores within this of it.

_SEVERAL = -1  # In place of a vertex, where there is not exactly one.

_CLEAR, _CLOSE, _LEVEL = range(3)  # Ambiguity: no rival is near; one is; one is level, or went unseen.

# Hashes of what surrounds a vertex. They only suggest matches, so a collision cannot hide a change.


_LONGEST_REACH = 4


class Fingerprints(NamedTuple):
    """For each vertex, `above` covers all that it depends on, `below` all that depends on it, and `whole` both.

    An edit spoils `above` for what follows it and `below` for what leads to it, so every other vertex
    keeps at least one.
    """

    above: Integers
    below: Integers
    whole: Integers


class BothFingerprints(NamedTuple):
    base: Fingerprints
    head: Fingerprints


def fingerprints(side: Side, labels: list[int]) -> Fingerprints:
    """Returns the fingerprints that follow from each vertex's hash of itself."""
    edges = side.edges
    ports = mixed(mixed(edges.slots) + edges.outputs)
    above = _passed_along(labels, edges.sources, edges.users, ports)

    # A holder depends on the vertices in its subgraphs, as if it read them all.
    sources = np.concatenate([edges.sources, integers(side.holders)])
    users = np.concatenate([edges.users, integers(side.holders.values())])
    ports = np.pad(ports, (0, len(side.holders)))
    last_first = np.argsort(-sources, kind="stable")
    below = _passed_along(labels, users[last_first], sources[last_first], ports[last_first])
    return Fingerprints(above, below, mixed(above) + below)


def _passed_along(labels: list[int], starts: Integers, ends: Integers, ports: Integers) -> Integers:
    """Takes the edges in turn, and adds what each one's start has gathered so far to its end."""
    hashes = labels.copy()
    for start, end, port in zip(starts.data, ends.data, ports.data, strict=True):
        hashes[end] += hash((hashes[start] ^ port,))  # A tuple's hash mixes the bits; an integer's does not.
    return np.fromiter(map(hash, hashes), np.int64, len(hashes))


class Neighbourhoods:
    """Hashes of the operators within a few steps of each vertex.

    `above[2][index]` covers two steps from that vertex towards the inputs, and `below` goes towards the outputs.
    """

    def __init__(self, side: Side) -> None:
        own = integers([vertex.operator.hash for vertex in side.vertices])
        slots = mixed(side.edges.slots)
        self.above = _by_reach(own, side.edges.sources, side.edges.users, slots)
        self.below = _by_reach(own, side.edges.users, side.edges.sources, slots)


def _by_reach(own: Integers, starts: Integers, ends: Integers, slots: Integers) -> list[memoryview]:
    """Each round adds the last round's hash at the start of every edge to the vertex at its end."""
    rounds = [own]
    for _ in range(_LONGEST_REACH):
        hashes = own.copy()
        np.add.at(hashes, ends, mixed(rounds[-1][starts] + slots))
        rounds.append(hashes)
    return [hashes.data for hashes in rounds]  # A memoryview gives plain integers, which compare faster.


class Likeness:
    """Scores how strongly the evidence says that a vertex of the base and one of the head are the same."""

    def __init__(
        self,
        pairing: Pairing,
        prints: Sequence[BothFingerprints],
        around_base: Neighbourhoods,
        around_head: Neighbourhoods,
    ) -> None:
        self._pairing = pairing
        self._base, self._head = pairing.base.vertices, pairing.head.vertices
        self._own_scores: dict[Pair, float] = {}  # A pair is scored several times.
        # What equal hashes are worth, with each side's hashes by vertex.
        self._clues: list[tuple[float, Sequence[int], Sequence[int]]] = []
        for base, head in prints:
            # Unequal weights, so that a run of look-alikes is followed from one end rather than from both.
            self._clues += [(2, base.above.data, head.above.data), (1.5, base.below.data, head.below.data)]
        for reach in _REACHES:
            self._clues.append((1, around_base.above[reach], around_head.above[reach]))
            self._clues.append((1, around_base.below[reach], around_head.below[reach]))
        self._at_other_sizes = size_mismatch(pairing.base.report, pairing.head.report) is not None

    def score(self, old: int, new: int) -> float:
        """Returns the score of a pair. It changes as the pair's neighbours are matched."""
        own = self._own_scores.get((old, new))
        if own is None:
            own = self._own_scores[old, new] = self._own_score(old, new)
        return own + self._neighbours_score(old, new)

    def _own_score(self, old: int, new: int) -> float:
        """Returns the part of the score that no other pair changes."""
        before, after = self._base[old], self._head[new]
        score = _operand_likeness(before, after, self._at_other_sizes)
        if before.operator.attributes == after.operator.attributes:
            score += 1
        if before.form == after.form:
            score += 2
        for worth, base_hashes, head_hashes in self._clues:
            if base_hashes[old] == head_hashes[new]:
                score += worth
        if before.node and after.node and before.node.name and before.node.name == after.node.name:
            score += 0.25
        return score

    def _neighbours_score(self, old: int, new: int) -> int:
        """Returns what the pairs made so far say for and against this one."""
        before, after = self._base[old], self._head[new]
        in_head, in_base = self._pairing.in_head, self._pairing.in_base
        score = 0
        for edge in before.reads.values():
            if edge.source in in_head and (other := after.reads.get(edge.slot)) and other.source in in_base:
                score += 3 if in_head[edge.source] == other.source else -3
        for edge in before.uses[:MAX_DETOUR]:
            if edge.user in in_head:
                other = self._head[in_head[edge.user]].reads.get(edge.slot)
                if other and other.source == new:
                    score += 3
        if before.holder in in_head and in_head[before.holder] != after.holder:
            score -= 3
        return score


def _operand_likeness(before: Vertex, after: Vertex, at_other_sizes: bool) -> float:
    """Counts equal shapes and constants. Shapes outlast a quantization, which changes all else."""
    score = 0.0
    if before.node and after.node:
        for olds, news in (
            (before.node.inputs, after.node.inputs),
            (before.node.outputs, after.node.outputs),
        ):
            for old, new in zip(olds[:_COMPARED_SHAPES], news, strict=False):
                score += _shape_likeness(old, new, at_other_sizes)
    for slot, constant in before.constants.items():
        if other := after.constants.get(slot):
            score += constant.same_as(other)
    return score


def _shape_likeness(old: Value, new: Value, at_other_sizes: bool) -> float:
    if old.shape is None or new.shape is None:
        return 0
    if old.shape == new.shape:
        return 1
    # Where the two sides were analysed at different input sizes, an activation keeps only its rank.
    follows_the_inputs = at_other_sizes and "always" not in (old.constant, new.constant)
    return _SAME_RANK if follows_the_inputs and len(old.shape) == len(new.shape) else 0


class _Route(Record):
    """A way from a matched vertex to an unmatched one."""

    vertex: int
    gap: int  # How many unmatched vertices lie between the two.
    slot: Slot  # The input at the end that is nearer the model's outputs.


class _Candidate(NamedTuple):
    """A pair that waits to be joined. The least is taken first."""

    ambiguity: int
    cost: float
    old: int
    new: int
    route: float  # The part of its score that is due to how it was reached.


class Growth:
    def __init__(self, pairing: Pairing, prints: Sequence[BothFingerprints]) -> None:
        self._pairing = pairing
        self._base, self._head = pairing.base.vertices, pairing.head.vertices
        self.around_base, self.around_head = Neighbourhoods(pairing.base), Neighbourhoods(pairing.head)
        # What lies one step beyond each vertex.
        self._above_base, self._above_head = self.around_base.above[1], self.around_head.above[1]
        self._below_base, self._below_head = self.around_base.below[1], self.around_head.below[1]
        self._likeness = Likeness(pairing, prints, self.around_base, self.around_head)
        self._candidates: list[_Candidate] = []

    def grow(self, seeds: Iterable[Pair]) -> None:
        """Joins all that can be reached from these pairs."""
        self._spread(list(seeds))
        while self._candidates:
            ambiguity, cost, old, new, route = heapq.heappop(self._candidates)
            if not self._pairing.are_free(old, new):
                continue
            # Pairs made since it was queued may speak against it.
            cost_now = -(self._likeness.score(old, new) + route)
            if cost_now > cost:
                heapq.heappush(
                    self._candidates, _Candidate(max(ambiguity, _CLOSE), cost_now, old, new, route)
                )
            else:
                self._pairing.join(old, new)
                self._spread([(old, new)])

    def _spread(self, pairs: list[Pair]) -> None:
        """Joins the obvious neighbours of the pairs, which are most, and queues the rest to be weighed."""
        unsettled = {}
        for old, new in pairs:
            for neighbour, partner in self._free_neighbours(self._base[old], self._head[new]):
                if partner is not None and self._agrees(neighbour, partner):
                    self._pairing.join(neighbour, partner)
                    pairs.append((neighbour, partner))
                else:
                    unsettled[old] = new
        for old, new in unsettled.items():
            self._propose_around(self._base[old], self._head[new])

    def _free_neighbours(self, before: Vertex, after: Vertex) -> list[tuple[int, int | None]]:
        """Returns the unmatched neighbours in the base, each with its obvious partner if it has one.

        That is a neighbour in the head that is alike, also in what lies just beyond it, and has no rival.
        Users that look like each other are listed once, as _SEVERAL.
        """
        in_head = self._pairing.in_head
        found: list[tuple[int, int | None]] = []
        for edge in before.reads.values():
            if edge.source not in in_head:
                other = after.reads.get(edge.slot)
                old, new = edge.source, other.source if other else None
                is_alike = (
                    new is not None
                    and self._base[old].form == self._head[new].form
                    and self._above_base[old] == self._above_head[new]
                )
                found.append((old, new if is_alike else None))
        if len(before.uses) == len(after.uses) == 1:  # The usual case needs no search for look-alikes.
            edge, other = before.uses[0], after.uses[0]
            if edge.user not in in_head:
                old, new = edge.user, other.user
                is_alike = (
                    edge.slot == other.slot
                    and edge.output == other.output
                    and self._base[old].form == self._head[new].form
                    and self._below_base[old] == self._below_head[new]
                )
                found.append((old, new if is_alike else None))
        elif old_users := _sole_users(self._base, in_head, before.uses):
            new_users = _sole_users(self._head, self._pairing.in_base, after.uses)
            for manner, old in old_users.items():
                new = new_users.get(manner, _SEVERAL)
                is_alike = _SEVERAL not in (old, new) and self._below_base[old] == self._below_head[new]
                found.append((old, new if is_alike else None))
        return found

    def _agrees(self, old: int, new: int) -> bool:
        """Whether both are unmatched, and no pair made so far speaks against this one."""
        in_head, in_base = self._pairing.in_head, self._pairing.in_base
        if old in in_head or new in in_base:
            return False
        before, after = self._base[old], self._head[new]
        if before.kind != after.kind or (before.holder in in_head and in_head[before.holder] != after.holder):
            return False
        for edge in before.reads.values():
            other = after.reads.get(edge.slot)
            if other is None:
                return False
            partner = in_head.get(edge.source)
            if partner != other.source and (partner is not None or other.source in in_base):
                return False
        return True

    def _propose_around(self, before: Vertex, after: Vertex) -> None:
        in_head, in_base = self._pairing.in_head, self._pairing.in_base
        for edge in before.reads.values():
            if edge.source in in_head:
                continue
            other = after.reads.get(edge.slot)
            if other and other.source not in in_base:
                olds, news = [_Route(edge.source, 0, edge.slot)], [_Route(other.source, 0, edge.slot)]
                self._propose(olds, news, upward=True)
        if (olds := _to_free_users(before, in_head)) and (news := _to_free_users(after, in_base)):
            self._propose(olds, news, upward=False)

    def _propose(self, olds: list[_Route], news: list[_Route], upward: bool) -> None:
        pairing = self._pairing
        is_lone_pair = len(olds) == len(news) == 1
        if not (is_lone_pair and self._continue_alike(olds[0].vertex, news[0].vertex, upward)):
            olds = _beyond(pairing.base, pairing.in_head, olds, upward)
            news = _beyond(pairing.head, pairing.in_base, news, upward)
        search_was_cut_short = max(len(olds), len(news)) >= MAX_DETOUR
        new_groups = _by_kind(self._head, news)
        for kind, old_group in _by_kind(self._base, olds).items():
            new_group = new_groups.get(kind, [])
            if len(old_group) * len(new_group) > _MAX_RIVALS:
                self._queue(self._standing_out(old_group, new_group), crowded=True)
            elif new_group:
                self._queue(product(old_group, new_group), crowded=search_was_cut_short)

    def _queue(self, rivals: Iterable[tuple[_Route, _Route]], crowded: bool) -> None:
        scored: dict[Pair, tuple[float, float]] = {}
        for to_old, to_new in rivals:
            old, new, gap = to_old.vertex, to_new.vertex, to_old.gap + to_new.gap
            route = (to_old.slot == to_new.slot) - gap / 2
            score = self._likeness.score(old, new) + route
            # Across a gap, a shared operator alone says too little.
            if not gap or score >= _CONVINCING:
                scored[old, new] = max((score, route), scored.get((old, new), (score, route)))
        leads = _leads(scored) if len(scored) > 1 else {}
        for (old, new), (score, route) in scored.items():
            lead = leads.get((old, new), _MARGIN)
            if crowded or lead <= 0:
                ambiguity = _LEVEL
            elif lead < _MARGIN or score < _CONVINCING:
                ambiguity = _CLOSE
            else:
                ambiguity = _CLEAR
            heapq.heappush(self._candidates, _Candidate(ambiguity, -score, old, new, route))

    def _continue_alike(self, old: int, new: int, upward: bool) -> bool:
        if upward:
            return self.around_base.above[3][old] == self.around_head.above[3][new]
        return self.around_base.below[3][old] == self.around_head.below[3][new]

    def _standing_out(self, olds: list[_Route], news: list[_Route]) -> list[tuple[_Route, _Route]]:
        """Pairs those among the many readers of one value that stand out. The rest are reached from elsewhere."""
        return unique_pairs(
            olds,
            lambda route: (self._base[route.vertex].form, self.around_base.below[3][route.vertex]),
            news,
            lambda route: (self._head[route.vertex].form, self.around_head.below[3][route.vertex]),
        )


def _sole_users(
    vertices: list[Vertex], matched: dict[int, int], uses: list[VertexEdge]
) -> dict[Hashable, int]:
    """Returns the unmatched users by their form and by how they read the vertex, or _SEVERAL for look-alikes."""
    users: dict[Hashable, int] = {}
    for edge in uses:
        if edge.user not in matched:
            manner = vertices[edge.user].form, edge.slot, edge.output
            users[manner] = _SEVERAL if manner in users else edge.user
    return users


def _by_kind(vertices: list[Vertex], routes: list[_Route]) -> dict[tuple[str, str], list[_Route]]:
    groups: dict[tuple[str, str], list[_Route]] = {}
    for route in routes:
        groups.setdefault(vertices[route.vertex].kind, []).append(route)
    return groups


def _to_free_users(vertex: Vertex, matched: dict[int, int]) -> list[_Route]:
    return [_Route(edge.user, 0, edge.slot) for edge in vertex.uses if edge.user not in matched]


def _leads(scored: dict[Pair, tuple[float, float]]) -> dict[Pair, float]:
    """Returns, for each pair that shares a vertex with another, how far its score is ahead of such a rival's."""
    scores_of_old: defaultdict[int, list[float]] = defaultdict(list)
    scores_of_new: defaultdict[int, list[float]] = defaultdict(list)
    for (old, new), (score, _) in scored.items():
        scores_of_old[old].append(score)
        scores_of_new[new].append(score)
    leads = {}
    for (old, new), (score, _) in scored.items():
        # Its own score is in both lists, so the third best belongs to a rival or is beaten by one.
        scores = sorted(scores_of_old[old] + scores_of_new[new], reverse=True)
        if len(scores) > 2:
            leads[old, new] = score - scores[2]
    return leads


def _beyond(side: Side, matched: dict[int, int], routes: list[_Route], upward: bool) -> list[_Route]:
    """Returns the routes, and their extensions to the unmatched vertices a little further on."""
    reached = routes.copy()
    seen = {route.vertex for route in routes}
    for route in reached:
        if route.gap == _MAX_GAP or len(reached) >= MAX_DETOUR:
            break
        vertex = side.vertices[route.vertex]
        for edge in vertex.reads.values() if upward else vertex.uses[:MAX_DETOUR]:
            neighbour = edge.source if upward else edge.user
            if neighbour not in matched and neighbour not in seen:
                seen.add(neighbour)
                reached.append(_Route(neighbour, route.gap + 1, route.slot if upward else edge.slot))
    return reached
