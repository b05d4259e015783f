"""The conditions that may set a refused use of an operator apart from those that load."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnx import defs

from onnxray.probing.edits import TYPE_ATTRIBUTES
from onnxray.report.base import DEFAULT_DOMAIN, Json
from onnxray.report.operator_uses import Operand, OperatorUse
from onnxray.targets.judging.failures import failure_miss
from onnxray.targets.judging.rules import attribute_value
from onnxray.targets.spec import Entry, OpsetRange, Rule, Target

ANY_PROBED_RUNTIME = Target("probe", "probe", probes=1)

_CONTROL_FLOW = ("If", "Loop", "Scan")
_LIST_NEUTRALS = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}
_LIKELY, _POSSIBLE, _UNLIKELY = 1, 2, 4


class Condition(NamedTuple):
    """One part of a failure. Of two that explain as much, the one with the lower `cost` is the likelier cause."""

    cost: int
    opsets: OpsetRange | None = None
    binding: tuple[str, str] | None = None  # A type parameter and its type.
    rules: tuple[Rule, ...] = ()
    unless: tuple[Rule, ...] = ()


def as_entry(conditions: Iterable[Condition]) -> Entry:
    parts = sorted(conditions, key=lambda each: (each.cost, repr(each)))
    ranges = [each.opsets for each in parts if each.opsets]
    low = max((low for low, _ in ranges if low), default=None)
    high = min((high for _, high in ranges if high), default=None)
    types = {each.binding[0]: frozenset([each.binding[1]]) for each in parts if each.binding}
    return Entry(
        opsets=(low, high) if ranges else None,
        types=types or None,
        rules=tuple(dict.fromkeys(rule for each in parts for rule in each.rules)),
        unless=tuple(rule for each in parts for rule in each.unless),
    )


def matches(use: OperatorUse, failure: Entry) -> bool:
    return failure_miss(use, failure, ANY_PROBED_RUNTIME) is not None


def conditions_of(use: OperatorUse, input_count: int, attributes: Iterable[str]) -> Iterator[Condition]:
    """Yields what is so of a use. The other arguments span all the uses of its operator."""
    for parameter, dtype in use.types.items():
        if dtype is not None:
            # Nearly every seed is float32, so that type goes with a failure without causing it.
            yield Condition(_UNLIKELY if dtype == "float32" else _LIKELY, binding=(parameter, dtype))
    if revision := revision_of(use):
        low, high = revision
        yield Condition(_POSSIBLE, opsets=(low, None))
        if high is not None:
            yield Condition(_POSSIBLE, opsets=(None, high))
    for position in range(input_count):
        yield from _of_input(position, use.inputs[position] if position < len(use.inputs) else None)
    for name in attributes:
        if name not in TYPE_ATTRIBUTES:  # Those repeat a type that the type parameters hold.
            yield from _of_attribute(name, use)
    if use.untyped_body:
        yield Condition(_LIKELY, unless=(Rule(typed_body=True),))
    if use.has_value_info:
        yield Condition(_POSSIBLE, unless=(Rule(no_value_info=True),))
    if use.op_type in _CONTROL_FLOW:
        return  # Its refusal may be the fault of any node inside it, which a count would only stand in for.
    for count in range(1, min(use.output_count, 4)):
        yield Condition(_POSSIBLE, unless=(Rule(max_outputs=count),))
    yield Condition(_UNLIKELY, rules=(Rule(max_outputs=use.output_count),))


def form_of(use: OperatorUse) -> str:
    """Returns what two uses share if they differ only in which inputs are stored."""
    inputs = [operand and (operand.dtype, operand.rank, operand.empty) for operand in use.inputs]
    return repr((use.opset, inputs, use.output_count, use.types, use.attributes))


def shown_to_matter(loaded: Iterable[OperatorUse], refused: Iterable[OperatorUse]) -> Iterator[Condition]:
    """Yields that an input is stored, as a likely cause, where a refused use loads once it is not."""
    loading = defaultdict(list)
    for use in loaded:
        loading[form_of(use)].append(use)
    for use in refused:
        for twin in loading[form_of(use)]:
            for position, (ours, theirs) in enumerate(zip(use.inputs, twin.inputs, strict=True)):
                if ours and theirs and (ours.constant, theirs.constant) == ("always", "never"):
                    yield _is_stored(position, _LIKELY)


def _is_stored(position: int, cost: int) -> Condition:
    rules = Rule(input=position, must_be="present"), Rule(input=position, must_be="constant")
    return Condition(cost, rules=rules)


def revision_of(use: OperatorUse) -> tuple[int, int | None] | None:
    """Returns the opsets over which a standard operator is defined as it is for this use."""
    if use.opset is None or not use.operator.startswith(f"{DEFAULT_DOMAIN}::"):
        return None
    if not defs.has(use.op_type, use.opset):
        return None
    since = defs.get_schema(use.op_type, use.opset).since_version
    later = range(use.opset, defs.onnx_opset_version() + 1)
    revised = next((each for each in later if defs.get_schema(use.op_type, each).since_version > since), None)
    return since, None if revised is None else revised - 1


def _of_input(position: int, operand: Operand | None) -> Iterator[Condition]:
    present = Rule(input=position, must_be="present")
    if operand is None:
        yield Condition(_POSSIBLE, unless=(present,))
        return
    yield Condition(_POSSIBLE, unless=(Rule(input=position, must_be="absent"),))
    constant = Rule(input=position, must_be="constant")
    if operand.constant == "never":
        yield Condition(_LIKELY if position else _POSSIBLE, unless=(constant,))
    elif operand.constant == "always":
        yield _is_stored(position, _UNLIKELY)
    if operand.empty:
        yield Condition(_LIKELY, unless=(Rule(input=position, must_be="non_empty"),))
    else:
        yield Condition(_POSSIBLE, rules=(present, Rule(input=position, must_be="non_empty")))
    if operand.free_axes:
        yield Condition(_LIKELY, unless=(Rule(input=position, max_free_axes=1),))
    if operand.rank is not None:
        yield Condition(_POSSIBLE + 1, rules=(present, Rule(input=position, rank=(operand.rank,))))
        for highest in range(operand.rank):
            yield Condition(_POSSIBLE, unless=(Rule(input=position, rank=tuple(range(highest + 1))),))


def _of_attribute(name: str, use: OperatorUse) -> Iterator[Condition]:
    present = Rule(attribute=name, must_be="present")
    value, default = attribute_value(use, name), use.defaults.get(name)
    if name not in use.defaults:
        way_out = Rule(attribute=name, must_be="absent") if name in use.attributes else present
        yield Condition(_POSSIBLE, unless=(way_out,))
    if isinstance(value, list):
        if name in _LIST_NEUTRALS and any(each != _LIST_NEUTRALS[name] for each in value):
            yield Condition(_POSSIBLE, unless=(Rule(attribute=name, all_equal=_LIST_NEUTRALS[name]),))
    elif isinstance(value, int | float | str):
        if value != default and isinstance(default, int | float):
            yield Condition(_cost(name, value) + 1, unless=(Rule(attribute=name, one_of=(default,)),))
        if not isinstance(value, float):
            equal = Rule(attribute=name, one_of=(value,))
            if value == default:
                yield Condition(_UNLIKELY, rules=(equal,))
            else:
                yield Condition(_cost(name, value), rules=(present, equal))


def _cost(name: str, value: Json) -> int:
    """A word or a flag picks a path through a runtime's code, which an axis or a size seldom does."""
    is_choice = isinstance(value, str) or (value in (0, 1) and "axis" not in name)
    return _LIKELY if is_choice else _UNLIKELY
