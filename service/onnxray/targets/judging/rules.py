"""Whether one of a target's entries supports one use of an operator, and if not, how near it came."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from onnxray.report.base import Json
from onnxray.report.compatibility import Operand, OperatorUse
from onnxray.report.graph import Fixity
from onnxray.targets.spec import Entry, Rule, Scalar, Target, within


class Miss(IntEnum):
    """How far a use is from being supported, the nearest first."""

    UNDECIDED = 1  # The facts, or what is known of the node, do not decide.
    UNLESS_FIXED = 2  # It would be supported if the model's input shapes were fixed.
    CERTAIN = 3


class Unsupported(NamedTuple):
    code: str
    miss: Miss
    use: OperatorUse
    rule: Rule | None = None
    parameter: str | None = None  # The type parameter at fault; None for input 0.
    dtype: str | None = None
    failure: Entry | None = None  # The entry under `failures` that the use matches.
    in_converter: bool = False  # It is the refusal of the target's `converter_runtime`.

    @property
    def is_wrong_answer(self) -> bool:
        """Whether the target takes the node, and computes it wrongly."""
        return self.failure is not None and self.failure.wrong_answer

    @property
    def is_taken(self) -> bool:
        """Whether the target takes the node and fails on it later, so that no CPU steps in."""
        return self.failure is not None and self.failure.is_taken


_FIXITY_MISS: dict[Fixity, Miss | None] = {
    "always": None,
    "when_fixed": Miss.UNLESS_FIXED,
    "never": Miss.CERTAIN,
}
# Among certain refusals, the entry that got furthest explains the most.
_PROGRESS = {"opset": 2, "dtype": 1, "broadcast": 1}


def best_entry(use: OperatorUse, entries: Sequence[Entry], target: Target) -> Entry | Unsupported:
    """Returns the first entry that supports the use, or else the refusal of the one that came nearest."""
    opset = use.opset
    nearest: Unsupported | None = None
    for entry in entries:
        if entry.opsets is not None and opset is not None:
            low, high = entry.opsets
            if (high is not None and opset > high) or (low is not None and opset < low):
                continue
        refusal = entry_refusal(use, entry, target)
        if refusal is None:
            return entry
        if nearest is None or _distance(refusal) < _distance(nearest):
            nearest = refusal
    return nearest or Unsupported("opset", Miss.CERTAIN, use)


def entry_refusal(use: OperatorUse, entry: Entry, target: Target) -> Unsupported | None:
    """Returns the gravest way in which the use misses the entry's types and rules, if it does."""
    worst = None
    allowed = entry.types
    if isinstance(allowed, dict):
        for parameter, dtype in use.types.items():
            if parameter in allowed and dtype not in allowed[parameter]:
                worst = _type_refusal(use, parameter, dtype, target)
                if worst.miss is Miss.CERTAIN:
                    return worst
    elif allowed is not None and use.inputs and (first := use.inputs[0]) and first.dtype not in allowed:
        worst = _type_refusal(use, None, first.dtype, target)
    for rule in entry.rules:
        miss = rule_miss(rule, use, target)
        if miss and (worst is None or miss > worst.miss):
            worst = Unsupported(rule_code(rule), miss, use, rule)
    return worst


def attribute_value(use: OperatorUse, name: str) -> Json:
    return use.attributes[name] if name in use.attributes else use.defaults.get(name)


def has_last_axis(use: OperatorUse) -> bool | None:
    """Whether the attribute `axis` names the last axis of input 0, or None if that is not known."""
    axis, data = attribute_value(use, "axis"), use.operand(0)
    if axis == -1:
        return True
    return axis == data.rank - 1 if isinstance(axis, int) and data and data.rank is not None else None


def _distance(refusal: Unsupported) -> tuple[int, int]:
    return refusal.miss, _PROGRESS.get(refusal.code, 0)


def _type_refusal(use: OperatorUse, parameter: str | None, dtype: str | None, target: Target) -> Unsupported:
    miss = Miss.CERTAIN if dtype is not None and target.exact_types else Miss.UNDECIDED
    return Unsupported("dtype", miss, use, None, parameter, dtype)


def rule_code(rule: Rule) -> str:
    if rule.attribute is not None or rule.axis_count is not None or rule.last_axis:
        return "attribute"
    if rule.usual_rounding:
        return "attribute"
    if rule.rank is not None:
        return "rank"
    if rule.max_axis is not None:
        return "long_axis"
    if rule.must_be == "constant":
        return "constant_input"
    if rule.is_about_free_shapes:
        return "dynamic_shape"
    if rule.equal_branch_ranks or rule.typed_body:
        return "control_flow"
    if rule.must_be in ("per_tensor", "unquantized") or rule.quantized_as is not None:
        return "quantized"
    if rule.product is not None or rule.no_broadcast:
        return "broadcast"
    if rule.must_be == "positive" or rule.at_most is not None or rule.bounds is not None:
        return "value"
    return "pattern" if rule.follows is not None else "operand"


def rule_miss(rule: Rule, use: OperatorUse, target: Target) -> Miss | None:
    if rule.input is not None:
        operand = use.operand(rule.input)
        if rule.must_be == "present":
            return Miss.CERTAIN if operand is None else None
        return None if operand is None else _input_miss(rule, operand, use, target)
    if rule.attribute is not None:
        return _attribute_miss(rule, rule.attribute, use)
    if rule.axis_count is not None:
        if use.axis_count is None:
            return Miss.UNDECIDED
        holds = use.axis_count in rule.axis_count
    elif rule.last_axis is not None:
        is_last = has_last_axis(use)
        if rule.last_axis and is_last is None:
            return Miss.UNDECIDED
        holds = bool(is_last) or not rule.last_axis
    elif rule.without is not None:
        has_trait = use.has_trait(rule.without)
        if has_trait is None:
            return Miss.UNDECIDED
        holds = not has_trait
    elif rule.no_broadcast is not None:
        holds = not (rule.no_broadcast and use.broadcasts)
    elif rule.same_type is not None:
        if rule.same_type and None in use.types.values():
            return Miss.UNDECIDED
        holds = len(set(use.types.values())) < 2 or not rule.same_type
    elif rule.max_inputs is not None:
        holds = len(use.inputs) <= rule.max_inputs
    elif rule.max_outputs is not None:
        holds = use.output_count <= rule.max_outputs
    elif rule.equal_branch_ranks is not None:
        holds = not (rule.equal_branch_ranks and use.uneven_branches)
    elif rule.typed_body is not None:
        holds = not (rule.typed_body and use.untyped_body)
    elif rule.no_value_info is not None:
        holds = not (rule.no_value_info and use.has_value_info)
    elif rule.usual_rounding is not None:
        holds = not (rule.usual_rounding and use.unusual_rounding)
    elif rule.bounds is not None:
        holds = use.bounds is None or use.bounds in rule.bounds
    elif rule.product is not None:
        holds = use.product is None or use.product in rule.product
    else:
        holds = use.follows in (rule.follows or ())
    return None if holds else Miss.CERTAIN


def _input_miss(rule: Rule, operand: Operand, use: OperatorUse, target: Target) -> Miss | None:
    if rule.rank is not None:
        if operand.rank is None:
            return Miss.UNDECIDED
        return None if operand.rank in rule.rank else Miss.CERTAIN
    if rule.must_be == "constant":
        # A delegate sees through DequantizeLinear only as part of a unit.
        if operand.dequantized and target.kind == "delegate" and not (target.qdq_units and use.qdq):
            return Miss.CERTAIN
        return _FIXITY_MISS[operand.constant]
    if rule.must_be == "static_shape":
        return static_miss(operand)
    if rule.must_be == "absent":
        return Miss.CERTAIN
    if rule.must_be == "positive":
        return Miss.CERTAIN if operand.not_positive or operand.fill == "zeros" else None
    if rule.must_be == "non_empty":
        return Miss.CERTAIN if operand.empty else None
    if rule.must_be == "per_tensor":
        return Miss.CERTAIN if operand.scales == "per_channel" else None
    if rule.quantized_as is not None:
        return None if operand.quantized_as in (None, *rule.quantized_as) else Miss.CERTAIN
    if rule.must_be == "unquantized":
        return Miss.CERTAIN if operand.scales else None
    if rule.at_most is not None:
        return Miss.CERTAIN if (operand.large_value or 0) > rule.at_most else None
    if rule.max_axis is not None:
        return Miss.CERTAIN if (operand.long_axis or 0) > rule.max_axis else None
    if rule.max_free_axes is not None:
        return Miss.UNLESS_FIXED if operand.free_axes > rule.max_free_axes else None
    if operand.fill is None:
        return Miss.UNDECIDED
    return None if operand.fill == ("ones" if rule.all_equal else "zeros") else Miss.CERTAIN


def static_miss(operand: Operand) -> Miss | None:
    if operand.dtype is None and operand.static == "never":
        return Miss.UNDECIDED  # It comes from an operator that the target may know better than we do.
    return _FIXITY_MISS[operand.static]


def _attribute_miss(rule: Rule, name: str, use: OperatorUse) -> Miss | None:
    if rule.must_be in ("present", "absent"):
        return None if (name in use.attributes) == (rule.must_be == "present") else Miss.CERTAIN
    value = attribute_value(use, name)
    if value is None:
        return Miss.UNDECIDED if name in use.attributes else None
    if rule.must_be == "positive":
        return Miss.CERTAIN if isinstance(value, int | float) and value <= 0 else None
    allowed = rule.one_of if rule.one_of is not None else (rule.all_equal,)
    if name == "equation" and isinstance(value, str):
        return None if _relettered(value) in [_relettered(str(each)) for each in allowed] else Miss.CERTAIN
    for element in value if isinstance(value, list) else (value,):
        if element not in allowed and not any(_same_float(element, choice) for choice in allowed):
            return Miss.CERTAIN
    return None


def _relettered(equation: str) -> list[int | str]:
    """Numbers an Einsum's letters as they first appear, since which ones it uses makes no difference."""
    letters = list(dict.fromkeys(filter(str.isalpha, equation)))
    return [letters.index(each) if each.isalpha() else each for each in equation if each != " "]


def _same_float(stored: Json, choice: Scalar | None) -> bool:
    """Attributes are float32, so 0.1 in a target must match 0.10000000149."""
    return (
        isinstance(stored, float) and isinstance(choice, float) and abs(stored - choice) <= abs(choice) * 1e-7
    )


def known_failure(use: OperatorUse, target: Target) -> Unsupported | None:
    """Returns the refusal under the failure that the use matches most certainly, if it matches any."""
    entries = target.failures.get(use.operator, ())
    refusal = _gravest_match(use, [entry for entry in entries if not entry.is_taken], target)
    # A node that a delegate may leave to the CPU may be computed rightly there.
    if refusal and (refusal.miss is Miss.CERTAIN or target.fallback):
        return refusal
    later = _gravest_match(use, [entry for entry in entries if entry.is_taken], target)
    return max(filter(None, (refusal, later)), key=lambda each: each.miss, default=None)


def _gravest_match(use: OperatorUse, entries: Sequence[Entry], target: Target) -> Unsupported | None:
    """A failure with a doubt outranks the others, since some node that it matches is known to work."""
    worst = None
    for entry in entries:
        miss = failure_miss(use, entry, target)
        if miss and entry.doubt:
            code = "wrong_answer" if entry.wrong_answer else "known_failure"
            return Unsupported(code, Miss.UNDECIDED, use, failure=entry)
        if miss and entry.certain_for is not None and not failure_miss(use, entry.certain_for, target):
            miss = Miss.UNDECIDED
        if miss and entry.failed_share is not None:
            miss = Miss.UNDECIDED
        if miss and (worst is None or miss > worst.miss):
            worst = Unsupported(_code(entry), miss, use, failure=entry)
    return worst


def failure_miss(use: OperatorUse, entry: Entry, target: Target) -> Miss | None:
    """Returns None unless the use is known to meet all the entry's conditions and none of its ways out."""
    if use.opset is not None and not within(use.opset, entry.opsets):
        return None
    if entry_refusal(use, entry, target) is not None:
        return None
    # A probed failure says nothing of a revision, or a node, that lacks the type parameter.
    if target.probes and isinstance(entry.types, dict) and not entry.types.keys() <= use.types.keys():
        return None
    miss = Miss.CERTAIN
    for rule in entry.unless:
        missed = rule_miss(rule, use, target)
        # Runtimes compute on free dimensions symbolically, so a value made of them may count as a constant.
        if missed is Miss.UNLESS_FIXED and rule.is_about_free_shapes:
            miss = missed
        elif missed is not Miss.CERTAIN:
            return None
    return miss


def _code(entry: Entry) -> str:
    if entry.wrong_answer:
        return "wrong_answer"
    if entry.caveat or entry.fatal:
        return "known_failure"
    if entry.unless:
        return rule_code(entry.unless[0])
    if entry.rules:
        return "attribute" if any(rule.attribute for rule in entry.rules) else "known_failure"
    if entry.types:
        return "dtype"
    return "opset" if entry.opsets else "operator"
