"""Weights changed, added and removed. Two weights are the same one if matched nodes read them."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any

from msgspec.structs import replace

from onnxray.compare.changes.nodes import are_weights
from onnxray.compare.matching.pairing import MAX_DETOUR, Pairing, shared_groups
from onnxray.compare.matching.side import Side
from onnxray.compare.records import ChangedWeight, Weight, WeightAspect, WeightChanges
from onnxray.report import Report
from onnxray.report.graph import PACKED_WEIGHT_INPUT, StoredTensor


def as_used(report: Report, tensor: StoredTensor) -> StoredTensor:
    """Returns the tensor with the type of the elements that its reader unpacks, such as uint4."""
    if tensor.dtype != "uint8":
        return tensor
    for node in map(report.node, tensor.users):
        slot, bits = PACKED_WEIGHT_INPUT.get(node.op_type), node.attributes.get("bits", 4)
        if slot is not None and slot < len(node.inputs) and node.inputs[slot].tensor == tensor.id:
            return replace(tensor, dtype=f"uint{bits}") if bits in range(1, 8) else tensor
    return tensor


TensorPair = tuple[StoredTensor, StoredTensor]
Key = Callable[[StoredTensor], Hashable]


def weight_changes(pairing: Pairing) -> WeightChanges:
    pairs, settled_base, settled_head = _read_by_matched_nodes(pairing)
    removed, added = _other_weights(pairing.base, settled_base), _other_weights(pairing.head, settled_head)
    for base_key, head_key, in_order in _clues(pairing) if removed and added else ():
        groups = shared_groups(removed, base_key, added, head_key)
        for olds, news in groups:
            if len(olds) == len(news) and (in_order or len(olds) == 1):
                pairs.extend(zip(olds, news, strict=True))
                settled_base.update(tensor.id for tensor in olds)
                settled_head.update(tensor.id for tensor in news)
        removed = [tensor for tensor in removed if tensor.id not in settled_base]
        added = [tensor for tensor in added if tensor.id not in settled_head]

    base, head = pairing.base.report, pairing.head.report
    pairs = [(as_used(base, old), as_used(head, new)) for old, new in pairs]
    removed, added = [as_used(base, each) for each in removed], [as_used(head, each) for each in added]
    changed, unknown = [], []
    for old, new in sorted(pairs, key=lambda pair: pair[1].id):
        if aspects := _aspects(old, new):
            changed.append(_change(old, new, aspects))
        elif old.hash is None or new.hash is None:
            unknown.append(_change(old, new, []))
    unchanged = {new.id for _, new in pairs} - {change.head.id for change in changed + unknown}
    return WeightChanges(
        len(unchanged), list(map(_weight, added)), list(map(_weight, removed)), changed, unknown
    )


def _other_weights(side: Side, settled: set[int]) -> list[StoredTensor]:
    """Returns the unsettled tensors that are read as weights, and the initializers that nothing reads."""
    unsettled = [tensor for tensor in side.report.tensors if tensor.id not in settled]
    if not unsettled:
        return []
    settings = set(side.read_as_attributes)
    weights = set()
    for constant in side.constants:
        if constant.tensor and constant.is_setting:
            settings.add(constant.tensor.id)
        elif constant.tensor:
            weights.add(constant.tensor.id)
    return [
        tensor
        for tensor in unsettled
        if tensor.id in weights or (tensor.kind == "initializer" and tensor.id not in settings)
    ]


def _read_by_matched_nodes(pairing: Pairing) -> tuple[list[TensorPair], set[int], set[int]]:
    """Returns the pairs of weights, and each side's tensors that need no other partner."""
    pairs: dict[tuple[int, int], TensorPair] = {}
    settled_base, settled_head = set(), set()
    for old_index, new_index in pairing.in_head.items():
        before = pairing.base.vertices[old_index].constants
        if not before:
            continue
        after = pairing.head.vertices[new_index].constants
        for slot, old in before.items():
            if new := after.get(slot):
                if old.tensor:
                    settled_base.add(old.tensor.id)
                if new.tensor:
                    settled_head.add(new.tensor.id)
                if old.tensor and new.tensor and are_weights(old, new):
                    pairs[old.tensor.id, new.tensor.id] = old.tensor, new.tensor
    return list(pairs.values()), settled_base, settled_head


def _clues(pairing: Pairing) -> Iterator[tuple[Key, Key, bool]]:
    """Yields ways to recognise a weight whose reader was replaced, the surest first.

    Each is a key for the base, one for the head, and whether weights with one key pair off in their order.
    """

    def content(tensor: StoredTensor) -> Hashable:
        return tensor.dtype, tuple(tensor.shape), tensor.hash

    def name(tensor: StoredTensor) -> Hashable:
        return tensor.name.removesuffix("_quantized"), tensor.parameters

    def shape(tensor: StoredTensor) -> Hashable:
        return tuple(tensor.shape) if tensor.parameters > 1 else None

    yield content, content, True
    in_base = _destinations(pairing.base, pairing.in_head)
    in_head = _destinations(pairing.head, {index: index for index in pairing.in_base})
    for size in (lambda tensor: tuple(tensor.shape), lambda tensor: tensor.parameters):
        yield _keyed(in_base, size), _keyed(in_head, size), False
    yield name, name, False
    in_module = _keyed(lambda tensor: tensor.module or None, shape)
    yield in_module, in_module, False
    # Where every operator was replaced, as by its QLinear form, only shape and order are left.
    if len(pairing.in_head) * 2 < len(pairing.base.vertices):
        yield shape, shape, True


def _keyed(place: Key, size: Key) -> Key:
    def key(tensor: StoredTensor) -> Hashable:
        both = place(tensor), size(tensor)
        return None if None in both else both

    return key


def _destinations(side: Side, in_head: dict[int, int]) -> Key:
    """Returns a key: the matched vertex that a weight first flows into, by the head's numbering."""

    @cache
    def after(reader: int) -> int | None:
        reached = [reader]
        for index in reached:
            if index in in_head:
                return in_head[index]
            if len(reached) < MAX_DETOUR:
                reached.extend(edge.user for edge in side.vertices[index].uses[:MAX_DETOUR])
        return None

    def destination(tensor: StoredTensor) -> int | None:
        found = (after(side.vertex_of[user]) for user in tensor.users if user in side.vertex_of)
        return min((index for index in found if index is not None), default=None)

    return destination


def _aspects(old: StoredTensor, new: StoredTensor) -> list[WeightAspect]:
    aspects: list[WeightAspect] = []
    if old.dtype != new.dtype:
        aspects.append("dtype")
    elif old.hash and new.hash and old.hash != new.hash and old.parameters == new.parameters:
        aspects.append("values")
    if old.shape != new.shape:
        aspects.append("shape")
    return aspects


def _change(old: StoredTensor, new: StoredTensor, aspects: list[WeightAspect]) -> ChangedWeight:
    return ChangedWeight(new.name, new.module, _weight(old), _weight(new), aspects, _distance(old, new))


def _weight(tensor: StoredTensor) -> Weight:
    return Weight(
        tensor.id, tensor.name, tensor.dtype, tensor.shape, tensor.bytes, tensor.module, tensor.users
    )


def _distance(old: StoredTensor, new: StoredTensor) -> float | None:
    # Quantized integers mean nothing beside floats without their scale.
    if old.shape != new.shape or (old.dtype != new.dtype and not (_is_float(old) and _is_float(new))):
        return None
    if len(old.sample) != len(new.sample):
        return None
    before: list[Any] = old.sample
    after: list[Any] = new.sample
    try:
        size, moved = math.hypot(*before), math.dist(before, after)
    except TypeError:  # An element that is not finite is None. Leave its place out on both sides.
        places = [place for place, pair in enumerate(zip(before, after, strict=True)) if None not in pair]
        before, after = [before[place] for place in places], [after[place] for place in places]
        size, moved = math.hypot(*before), math.dist(before, after)
    distance = moved / size if size else math.inf
    # A sample that missed the change says nothing of its size.
    if not math.isfinite(distance) or (distance == 0 and len(before) < new.parameters):
        return None
    return distance


def _is_float(tensor: StoredTensor) -> bool:
    return "float" in (tensor.dtype or "")
