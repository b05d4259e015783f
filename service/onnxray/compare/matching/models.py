"""Matches the nodes of two models by structure: anchor on what is unique on both sides, then grow along the edges."""

from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from operator import attrgetter

import numpy as np

from onnxray.compare.matching.growth import BothFingerprints, Growth, Neighbourhoods, fingerprints
from onnxray.compare.matching.pairing import MAX_DETOUR, Pair, Pairing, shared_groups, unique_pairs, unmatched
from onnxray.compare.matching.ports import pair_ports
from onnxray.compare.matching.side import Integers, Side, Vertex
from onnxray.compare.opsets import revisions_between
from onnxray.garbage import without_garbage_collection
from onnxray.report import Report

_REPAIR_ROUNDS = 2
Key = Callable[[int], Hashable]  # Of a vertex. Vertices with equal keys may be the same; None is no key.


@without_garbage_collection()
def match_nodes(base: Report, head: Report) -> dict[int, int]:
    """Maps the id of each head node that has a counterpart in the base to that node's id.

    This is the matching that a diff uses, so names and node order play no part. It covers subgraphs and the
    bodies of local functions; `Report.node` finds any of the ids. Two matched nodes have the same operator,
    or both call a local function, but their attributes and weights may differ. Constant nodes are left
    out, since they count as operands of the nodes that read them.
    """
    return node_ids_in_base(match_models(base, head))


def node_ids_in_base(pairing: Pairing) -> dict[int, int]:
    base_ids = {}
    for old, new in pairing.in_head.items():
        base_node = pairing.base.vertices[old].node
        head_node = pairing.head.vertices[new].node
        if base_node and head_node:
            base_ids[head_node.id] = base_node.id
    return dict(sorted(base_ids.items()))


def match_models(base: Report, head: Report) -> Pairing:
    """Matches the nodes, inputs and outputs of two models."""
    inputs = pair_ports(base.summary.inputs, head.summary.inputs)
    outputs = pair_ports(base.summary.outputs, head.summary.outputs)
    revisions = revisions_between(base, head)
    return match_graphs(Side(base, revisions, inputs, outputs), Side(head, revisions, {}, {}))


def match_graphs(base: Side, head: Side) -> Pairing:
    """Pairs the vertices of two graphs, going from the surest evidence to the weakest."""
    pairing = Pairing(base, head)

    # Two equal graphs, or two that differ only in their weights, need no more than their whole fingerprints.
    prints = []
    for label in ("exact", "form") if _share_a_weight(base, head) else ("form",):
        prints.append(_fingerprints(pairing, attrgetter(label)))
        _join(pairing, _same_hash(pairing, prints[-1].base.whole, prints[-1].head.whole))
        if pairing.is_done():
            return pairing
    _join(pairing, _same_ports(pairing))
    if pairing.is_done():
        return pairing

    if len(prints) > 1:
        _join(pairing, _same_weights(pairing))
    for each in prints:
        _join(pairing, _same_above_or_below(pairing, each))
    growth = Growth(pairing, prints)
    growth.grow(_frontier(pairing))

    if not pairing.is_done():
        _match_islands(pairing, growth)
        for each in prints:
            _join_twins(pairing, growth, each.base.whole, each.head.whole)
        _join_twins(pairing, growth, prints[0].base.above, prints[0].head.above)
        growth.grow(_frontier(pairing))  # With fewer rivals left, crowded places can be settled.
    _repair(pairing)
    return pairing


def _share_a_weight(base: Side, head: Side) -> bool:
    """After training they share none, and fingerprints of the weights' values can then match nothing."""
    olds, news = ({each.content for each in side.constants if not each.is_setting} for side in (base, head))
    return not olds.isdisjoint(news)


def _match_islands(pairing: Pairing, growth: Growth) -> None:
    """Matches what no edge leads to: stretches between large rewrites, and nodes that nothing reads."""
    base, head = pairing.base, pairing.head
    growth.grow(_join(pairing, _same_weights(pairing)))
    for reach in (4, 2):
        base_key = _by_surroundings(base, growth.around_base, reach)
        head_key = _by_surroundings(head, growth.around_head, reach)
        anchors = unique_pairs(pairing.free_in_base(), base_key, pairing.free_in_head(), head_key)
        growth.grow(_join(pairing, anchors))


def _fingerprints(pairing: Pairing, label: Callable[[Vertex], int]) -> BothFingerprints:
    base, head = (
        fingerprints(side, list(map(label, side.vertices))) for side in (pairing.base, pairing.head)
    )
    return BothFingerprints(base, head)


def _same_hash(pairing: Pairing, base_hashes: Integers, head_hashes: Integers) -> list[Pair]:
    """Returns the pairs of unmatched vertices that alone have their hash on each side."""
    olds, news = unmatched(pairing.base, pairing.in_head), unmatched(pairing.head, pairing.in_base)
    shared = np.intersect1d(
        _unrepeated(base_hashes[olds]), _unrepeated(head_hashes[news]), assume_unique=True
    )
    olds, news = olds[np.isin(base_hashes[olds], shared)], news[np.isin(head_hashes[news], shared)]
    olds, news = olds[np.argsort(base_hashes[olds])], news[np.argsort(head_hashes[news])]  # Now they line up.
    return sorted(zip(olds.tolist(), news.tolist(), strict=True))


def _unrepeated(hashes: Integers) -> Integers:
    values, counts = np.unique(hashes, return_counts=True)
    unrepeated: Integers = values[counts == 1]
    return unrepeated


def _same_weights(pairing: Pairing) -> list[Pair]:
    """Returns the pairs of unmatched vertices that alone read their weights on each side."""
    olds, news = _weight_keys(pairing.base, pairing.in_head), _weight_keys(pairing.head, pairing.in_base)
    if set(olds.values()).isdisjoint(news.values()):
        return []
    return unique_pairs(olds, olds.get, news, news.get)


def _same_ports(pairing: Pairing) -> list[Pair]:
    """Returns the pairs of unmatched inputs and outputs that have one name."""
    base, head = pairing.base, pairing.head
    olds = [index for index in (*base.inputs, *base.outputs) if index not in pairing.in_head]
    news = [index for index in (*head.inputs, *head.outputs) if index not in pairing.in_base]
    return unique_pairs(olds, lambda old: base.vertices[old].kind, news, lambda new: head.vertices[new].kind)


def _join(pairing: Pairing, pairs: list[Pair]) -> list[Pair]:
    """Joins the pairs whose vertices are of one kind, and returns those."""
    base, head = pairing.base.vertices, pairing.head.vertices
    pairs = [(old, new) for old, new in pairs if base[old].kind == head[new].kind]
    for old, new in pairs:
        pairing.join(old, new)
    return pairs


def _frontier(pairing: Pairing) -> list[Pair]:
    """Returns the pairs next to an unmatched vertex of the base."""
    free, edges = unmatched(pairing.base, pairing.in_head), pairing.base.edges
    sources, users = edges.sources[np.isin(edges.users, free)], edges.users[np.isin(edges.sources, free)]
    neighbours = np.concatenate([sources, users])
    return [
        (old, pairing.in_head[old]) for old in sorted(set(neighbours[~np.isin(neighbours, free)].tolist()))
    ]


def _same_above_or_below(pairing: Pairing, prints: BothFingerprints) -> list[Pair]:
    """Returns the pairs that agree in all that leads to them, or in all that follows them.

    A vertex is left out if the two views give it different partners.
    """
    same_above = _same_hash(pairing, prints.base.above, prints.head.above)
    same_below = _same_hash(pairing, prints.base.below, prints.head.below)
    return _not_contradicted(same_above, by=same_below) + _not_contradicted(same_below, by=same_above)


def _not_contradicted(pairs: list[Pair], by: list[Pair]) -> list[Pair]:
    partner_of_old = dict(by)
    partner_of_new = {new: old for old, new in by}
    return [
        (old, new)
        for old, new in pairs
        if partner_of_old.get(old, new) == new and partner_of_new.get(new, old) == old
    ]


def _join_twins(pairing: Pairing, growth: Growth, base_hashes: Integers, head_hashes: Integers) -> None:
    """Pairs off vertices that share a hash. Nothing tells them apart, so any pairing will do.

    Each pair is grown before the next is made, so that what hangs on a twin follows it.
    """
    twins = shared_groups(pairing.free_in_base(), base_hashes.item, pairing.free_in_head(), head_hashes.item)
    for olds, news in twins:
        free_news = (new for new in news if new not in pairing.in_base)
        for old in olds:
            if old in pairing.in_head:
                continue
            new = next(free_news, None)
            if new is not None:
                growth.grow(_join(pairing, [(old, new)]))


def _weight_keys(side: Side, matched: dict[int, int]) -> dict[int, Hashable]:
    """Returns, for each unmatched vertex that reads large weights, its kind and their hashes."""
    keys: dict[int, Hashable] = {}
    for index, vertex in enumerate(side.vertices):
        if vertex.constants and index not in matched:
            key: tuple[Hashable, ...] = vertex.kind
            for constant in vertex.constants.values():
                # Values too many to list are too many to be equal by chance.
                if constant.listed is None and constant.tensor and constant.content:
                    key += (constant.content,)
                    keys[index] = key
    return keys


def _by_surroundings(side: Side, around: Neighbourhoods, reach: int) -> Key:
    def key(index: int) -> Hashable:
        return side.vertices[index].form, around.above[reach][index], around.below[reach][index]

    return key


def _repair(pairing: Pairing) -> None:
    """Wherever a pair looks rewired, tries an unmatched neighbour in place of a vertex next to it.

    A Relu inserted beside a Relu is easily taken for the old one.
    """
    base, head, with_other_edges = pairing.base.vertices, pairing.head.vertices, pairing.with_other_edges()
    troubled = [
        old
        for old, new in pairing.in_head.items()
        if (old in with_other_edges or base[old].form != head[new].form) and pairing.rewired_slots(old, new)
    ]
    for _ in range(_REPAIR_ROUNDS):
        for old in troubled:
            if old in pairing.in_head and pairing.rewired_slots(old, pairing.in_head[old]):
                for pair, replacement in list(_alternatives(pairing, old)):
                    if _replace_if_better(pairing, pair, replacement):
                        break


def _alternatives(pairing: Pairing, troubled: int) -> Iterator[tuple[Pair, Pair]]:
    """Yields a pair near the troubled vertex, and another that could take its place."""
    base, head = pairing.base.vertices, pairing.head.vertices
    old_sources = _sources(base[troubled])
    new_sources = _sources(head[pairing.in_head[troubled]])
    suspects = [troubled, *old_sources]
    suspects += [pairing.in_base[source] for source in new_sources if source in pairing.in_base]
    for old, new in zip(old_sources, new_sources, strict=False):
        only_one_is_matched = (old in pairing.in_head) != (new in pairing.in_base)
        if base[old].kind == head[new].kind and only_one_is_matched:
            taken = pairing.in_base.get(new, old)
            yield (taken, pairing.in_head[taken]), (old, new)
    for old in dict.fromkeys(suspects):
        if old not in pairing.in_head:
            continue
        new = pairing.in_head[old]
        if max(len(base[old].uses), len(head[new].uses)) > MAX_DETOUR:
            continue
        for other in _neighbours(base[old]):
            if other not in pairing.in_head and base[other].kind == base[old].kind:
                yield (old, new), (other, new)
        for other in _neighbours(head[new]):
            if other not in pairing.in_base and head[other].kind == head[new].kind:
                yield (old, new), (old, other)


def _replace_if_better(pairing: Pairing, pair: Pair, replacement: Pair) -> bool:
    """Makes the replacement if it leaves less to report, and returns whether it did."""
    olds, news = zip(pair, replacement, strict=True)
    affected = {*olds, *(user for old in olds for user in _users(pairing.base.vertices[old]))}
    for new in news:
        affected.update(pairing.in_base.get(user, pair[0]) for user in _users(pairing.head.vertices[new]))
    before = _cost(pairing, affected)
    pairing.separate(pair[0])
    pairing.join(*replacement)
    if _cost(pairing, affected) < before:
        return True
    pairing.separate(replacement[0])
    pairing.join(*pair)
    return False


def _cost(pairing: Pairing, olds: set[int]) -> int:
    """Weighs what a diff would report of these vertices. Other values of a weight count half."""
    cost = 0
    for old in olds & pairing.in_head.keys():
        new = pairing.in_head[old]
        before, after = pairing.base.vertices[old], pairing.head.vertices[new]
        cost += 2 * len(pairing.rewired_slots(old, new))
        if before.form != after.form:
            cost += 2
        if before.exact != after.exact:
            cost += 1
    return cost


def _sources(vertex: Vertex) -> list[int]:
    return [edge.source for edge in islice(vertex.reads.values(), MAX_DETOUR)]


def _users(vertex: Vertex) -> list[int]:
    return [edge.user for edge in vertex.uses[:MAX_DETOUR]]


def _neighbours(vertex: Vertex) -> list[int]:
    return _sources(vertex) + _users(vertex)
