"""A refusal in words. Nodes whose reasons read the same make one issue."""

import json

from onnxray.report.compatibility import RECURRENT, OperatorUse, Trait
from onnxray.targets.catalog import builtin_targets
from onnxray.targets.judging.model_issues import opsets_text
from onnxray.targets.judging.rules import Miss, Unsupported, attribute_value
from onnxray.targets.spec import Entry, Rule, Target, short_name
from onnxray.text.units import listed, plural

SHAPE_ARITHMETIC = (
    "These nodes compute shapes at run time, with operators or types that the target does not take."
)
_FREE_DIMS = "The target needs fixed shapes here, and these depend on the model's free input dimensions."
_DATA_SHAPES = "The target needs fixed shapes here, and these depend on the data."
_QUANTIZED_SHAPES = (
    "The target needs fixed shapes here, and these are computed from quantized numbers, which ONNX Runtime "
    "does not fold."
)
_AS_TORCH_EXPORTS_IT = (
    "converts only as PyTorch exports it: with stored weights, and a Squeeze or Transpose after its sequence. "
    "Its last states can be used only all together, with the first ones given, and at a batch of 1. "
    "A larger batch must start from zeros."
)
_STATES: dict[str | None, tuple[str, str]] = {
    "constant": ("constant", "computed at run time"),
    "static_shape": ("of a fixed shape", "of a free shape"),
    "non_empty": ("not empty", "empty"),
    "per_tensor": ("quantized per tensor", "quantized per channel"),
    "unquantized": ("not quantized", "quantized"),
}
_PRODUCTS: dict[str | None, str] = {
    "matrices": "two matrices",
    "batches": "batches of matrices",
    "broadcast": "a vector, or inputs that differ in rank or in batch sizes",
}

TRAITS: dict[Trait, str] = {
    "batch": "first axis longer than 1",
    "empty_output": "empty output",
    "scalar_output": "output of rank 0",
    "vector_output": "output of rank 1",
    "output_of_rank_5": "output of rank 5",
    "output_above_rank_5": "output of a rank above 5",
    "unchanged_shape": "output in the input's shape",
    "first_input_repeated": "broadcast of the first input",
    "later_input_repeated": "broadcast of a later input",
    "last_axis_repeated": "broadcast along the last axis",
    "single_element": "input of one element",
    "mixed_ranks": "difference in the inputs' ranks",
    "vector_among_matrices": "vector beside an input of higher rank",
    "first_axis": "effect on axis 0",
    "second_axis": "effect on axis 1",
    "middle_axis": "effect between axis 1 and the last",
    "final_axis": "effect on the last axis",
    "every_axis": "effect on every axis",
    "negative_axis": "axis counted from the end",
    "axis_of_length_1": "effect on an axis of length 1",
    "padding": "padded input",
    "uneven_padding": "padding that differs between the sides",
    "depthwise": "group for each channel",
    "single_channel": "input of one channel",
    "shrinking": "axis that shrinks",
    "fractional_scale": "scale that is not a whole number",
    "uneven_parts": "split into unequal parts",
    "negative_step": "negative step",
    "long_step": "step above 1",
    "negative_position": "negative index or size",
    "size_of_zero": "zero in the new shape",
    "larger_output": "output with more elements than the data",
    "output_batch": "first axis of the output longer than 1",
    "inexact_scale": "scale that is not the ratio of the sizes",
    "dropped_window": "last window that is dropped for starting in the padding",
    "even_kernel": "kernel of an even size",
    "padded_last_axis": "padded last axis",
    "trailing_padding": "last axis padded only at its end, beside another padded at its end",
    "blank_last_input": "empty name in place of the last input",
    "int64_input": "int64 input that is one of the model's",
    "int64_output": "int64 output that is one of the model's",
    "rms_norm": "place at the end of an RMS normalization that is written with Reciprocal",
    "flattened_between_transposes": "result of rank 1 between two Transposes or Convs",
    "asymmetric_weight": "uint16 weight whose zero point is not 32768",
    "loose_channels": "weight with a scale for each channel, outside a QDQ group",
    "unread_input": "input of the model whose elements nothing reads",
    "rounded_size": "scale that gives a size that must be rounded",
    "state_read": "last state that is used",
    "truncated_input": "input that was just cast from a float to an integer",
}


def reason(refusal: Unsupported, use: OperatorUse, target: Target) -> str:
    if refusal.in_converter and target.converter_runtime:
        inner = builtin_targets()[target.converter_runtime]
        there = reason(refusal._replace(in_converter=False), use, inner)
        return f"Its converter loads the model in ONNX Runtime {inner.release}. There: {there}"
    text = _cause(refusal, target)
    if refusal.use.operator == use.operator or refusal.code in ("dynamic_shape", "subgraph"):
        return text
    return f"{short_name(use.operator)} has no kernel for this node and is expanded into its function. {text}"


def bounds_text(bounds: tuple[float | None, float | None]) -> str:
    return "[{}, {}]".format(*("none" if bound is None else f"{bound:g}" for bound in bounds))


def _cause(refusal: Unsupported, target: Target) -> str:
    use, undecided = refusal.use, refusal.miss is Miss.UNDECIDED
    name = short_name(use.operator)
    if refusal.failure is not None and use.op_type in RECURRENT and "torch_recurrence" in target.patterns:
        return f"{name} {_AS_TORCH_EXPORTS_IT}"  # Any rule that was learnt only stands in for that.
    if refusal.failure is not None and undecided:
        circumstances = _circumstances(refusal.failure, use)
        doubt = refusal.failure.doubt or "that was seen only in nodes that differ from this one"
        if refusal.failure.failed_share is not None:
            doubt = f"{refusal.failure.failed_share:.0%} of such probes did"
        outcome = "give wrong answers" if refusal.is_wrong_answer else "be refused"
        if refusal.failure.fatal:
            outcome = (
                "fail or give wrong answers"
                if refusal.is_wrong_answer
                else "be taken and then fail to compile or run"
            )
        return f"{name} may {outcome}{circumstances}: {doubt}."
    if refusal.failure is not None and refusal.code != "operator":
        return _failure_cause(name, refusal.failure, use)
    match refusal.code:
        case "operator":
            return (
                f"{name} is not in the target's list, which is incomplete."
                if undecided
                else f"{name} is not supported."
            )
        case "opset":
            return f"{name} is not supported at opset {use.opset}."
        case "opset_range":
            return f"The target takes only {opsets_text(*target.opset_range or (None, None))}."
        case "dtype":
            return _type_cause(refusal, name, target)
        case "invalid":
            return f"{name} is not valid at opset {use.opset}: {use.invalid}."
        case "long_axis" if refusal.rule is None:
            return f"The target takes no tensor with an axis longer than {target.max_axis:,}."
        case "quantized" if refusal.rule and refusal.rule.must_be != "unquantized":
            return f"{name} is not supported with {_condition(refusal.rule, use, holds=False)}."
        case "quantized":
            return f"{name} is not supported between DequantizeLinear and QuantizeLinear."
        case "edge_quantizer":
            return "It leaves quantizing the model's inputs, and dequantizing its outputs, to the CPU."
        case "lone_quantizer":
            return f"It makes no partition for a {name} whose neighbours are on the CPU."
        case "subgraph":
            return "The target does not take nodes inside If, Loop or Scan."
        case "dynamic_shape" if use.unsized:
            return _QUANTIZED_SHAPES
        case "dynamic_shape":
            if undecided:
                return "The target needs fixed shapes here, and these could not be inferred."
            if refusal.rule and (most := refusal.rule.max_free_axes):
                return f"{name} takes at most {plural(most, 'free dimension')} in input {refusal.rule.input}."
            return _FREE_DIMS if refusal.miss is Miss.UNLESS_FIXED else _DATA_SHAPES
        case "rank" if undecided:
            return "The target limits the rank here, and the rank could not be inferred."
    if refusal.rule is None:
        return f"The target takes no tensor of a rank above {target.max_rank}."
    return f"{name} {_rule_cause(refusal.rule, use, undecided)}."


def _failure_cause(name: str, failure: Entry, use: OperatorUse) -> str:
    if failure.wrong_answer:
        detail = f": {failure.caveat}" if failure.caveat else _circumstances(failure, use)
        return f"{name} {'fails or' if failure.fatal else 'loads, but'} gives wrong answers{detail}."
    if failure.fatal and failure.caveat:
        return f"{name} makes the whole model fail: {failure.caveat}."
    if failure.fatal:
        return f"{name} is taken, and then fails to compile or run{_circumstances(failure, use)}."
    if failure.caveat:
        return f"{name} is known to fail here: {failure.caveat}."
    return f"{name} is not supported{_circumstances(failure, use)}."


def _circumstances(failure: Entry, use: OperatorUse) -> str:
    """Returns what makes the use match the failure, as words to follow a verb."""
    typed = {rule.input for rule in failure.rules if rule.quantized_as}
    unsaid = [rule for rule in failure.unless if rule.must_be != "unquantized" or rule.input not in typed]
    conditions = [_condition(rule, use, holds=False) for rule in unsaid]
    # A rule that something is present only guards the one that tests it.
    tested = {(rule.input, rule.attribute) for rule in failure.rules if rule.must_be != "present"}
    conditions += [
        _condition(rule, use, holds=True)
        for rule in failure.rules
        if rule.must_be != "present" or (rule.input, rule.attribute) not in tested
    ]
    text = ""
    if dtypes := failing_types(failure, use):
        text += f" for {listed(dtypes, 'and')}"
    if conditions:
        text += f" with {listed(conditions, 'and')}"
    if failure.opsets and not text:
        text += f" at {opsets_text(*failure.opsets)}"
    return text


def failing_types(failure: Entry, use: OperatorUse) -> list[str]:
    """Returns those of the use's types that the failure depends on."""
    if isinstance(failure.types, dict):
        found = [use.types.get(parameter) for parameter in failure.types]
    else:
        found = [operand.dtype for operand in use.inputs[:1] if operand and failure.types]
    return list(dict.fromkeys(filter(None, found)))


def _condition(rule: Rule, use: OperatorUse, *, holds: bool) -> str:
    """Returns what is so of the use, given that it meets the rule or breaks it."""
    if rule.attribute is not None:
        if rule.must_be in ("present", "absent"):
            return f"{rule.attribute} {'set' if rule.attribute in use.attributes else 'unset'}"
        if holds and rule.all_equal is not None:
            return f"all {rule.attribute} {rule.all_equal}"
        return _setting(use, rule.attribute)
    if rule.without is not None:
        words = TRAITS[rule.without]
        return f"{'no' if holds else 'an' if words[0] in 'aeio' else 'a'} {words}"
    if rule.typed_body and not holds:
        return "a body whose inputs have no declared types"
    if rule.usual_rounding and not holds:
        if use.op_type == "Resize":
            return "a mode that reads other pixels than is usual at these sizes"
        return "ceil_mode=1 at sizes where the last window overhangs"
    if rule.no_value_info and not holds:
        return "a type for its output in value_info"
    if rule.bounds is not None and use.bounds is not None:
        return f"the bounds {bounds_text(use.bounds)}"
    if rule.product is not None:
        return _PRODUCTS.get(use.product, "these shapes")
    if rule.axis_count is not None:
        return "`axes` of unknown length" if use.axis_count is None else f"`axes` of length {use.axis_count}"
    if rule.same_type:
        return "no change of type" if holds else "a change of type"
    if rule.no_broadcast:
        return "no input that is broadcast" if holds else "an input that is broadcast"
    if rule.last_axis:
        return "the last axis" if holds else "an axis other than the last"
    if rule.input is None:
        if rule.max_outputs is not None:
            return plural(use.output_count, "output")
        return plural(len(use.inputs), "input") if rule.max_inputs is not None else "these neighbours"
    operand = use.operand(rule.input)
    if operand is None or rule.must_be in ("present", "absent"):
        return f"input {rule.input} {'given' if operand else 'omitted'}"
    if rule.rank is not None:
        return f"input {rule.input} of rank {operand.rank}"
    if rule.quantized_as is not None and operand.quantized_as:
        return f"input {rule.input} quantized as {operand.quantized_as}"
    if rule.max_free_axes is not None:
        count = "at most" if holds else "more than"
        return f"{count} {plural(rule.max_free_axes, 'free dimension')} in input {rule.input}"
    met, broken = _STATES.get(rule.must_be, ("at these values", "at these values"))
    return f"input {rule.input} {met if holds else broken}"


def _setting(use: OperatorUse, attribute: str) -> str:
    return f"{attribute}={json.dumps(attribute_value(use, attribute), ensure_ascii=False)[:80]}"


def _type_cause(refusal: Unsupported, name: str, target: Target) -> str:
    if refusal.dtype is None:
        return "The target limits the types here, and they could not be inferred."
    if refusal.dtype in target.refused_types:
        return f"The target takes no {refusal.dtype} tensors."
    dtypes = refusal.use.types.values()
    found = refusal.dtype
    if refusal.parameter is not None and len(dtypes) > 1:
        found = listed((f"{parameter}={dtype}" for parameter, dtype in refusal.use.types.items()), "and")
    if refusal.miss is Miss.UNDECIDED:
        return f"{name} is not listed for {found}, though the target's table of types is known to have gaps."
    return f"{name} is not supported for {found}."


def _rule_cause(rule: Rule, use: OperatorUse, undecided: bool) -> str:
    if rule.attribute is not None:
        if rule.must_be == "absent":
            return f"is not supported with {rule.attribute} set"
        if rule.must_be == "present":
            return f"needs {rule.attribute} set"
        if undecided:
            return f"has a limit on {rule.attribute}, whose value is not kept in the report"
        if rule.attribute == "to" and use.types.get("T2"):
            return f"is not supported to {use.types['T2']}"
        return f"is not supported with {_setting(use, rule.attribute)}"
    if rule.input is not None:
        if rule.must_be == "present":
            return f"needs input {rule.input} given"
        operand = use.inputs[rule.input]
        if rule.rank is not None and operand is not None:
            return f"is not supported with input {rule.input} of rank {operand.rank}"
        if rule.must_be == "constant":
            return f"needs input {rule.input} to be constant"
        if rule.must_be == "absent":
            return f"is not supported with input {rule.input} given"
        if rule.must_be in ("positive", "non_empty"):
            return f"needs input {rule.input} to be {rule.must_be.replace('_', '-')}"
        if rule.max_axis is not None:
            return f"takes no input {rule.input} with an axis longer than {rule.max_axis:,}"
        if rule.at_most is not None and operand is not None:
            return (
                f"needs input {rule.input} to be at most {rule.at_most:,}, not {operand.large_value or 0:,}"
            )
        demand = f"needs input {rule.input} to be all {rule.all_equal}"
        return f"{demand}, which is not known" if undecided else demand
    is_about_axes = rule.axis_count is not None or rule.last_axis
    if is_about_axes and undecided:
        return "has a limit on its axes, which are not known"
    if rule.same_type:
        return "is supported only where it is known to change nothing"
    if is_about_axes or rule.no_broadcast or rule.bounds is not None or rule.product is not None:
        return f"is not supported with {_condition(rule, use, holds=False)}"
    if rule.usual_rounding or rule.without:
        return f"is not supported with {_condition(rule, use, holds=False)}"
    if rule.typed_body:
        return "needs a declared type for each input of its body"
    if rule.no_value_info:
        return "is not supported with a type for its output in value_info"
    if rule.equal_branch_ranks:
        return "needs both branches to give each output the same rank"
    if rule.follows is not None:
        return f"is supported only straight after {listed(rule.follows)}"
    if rule.max_inputs is not None:
        return f"is not supported with more than {rule.max_inputs} inputs"
    if rule.max_outputs == 1:
        return "is not supported with outputs beyond the first"
    return f"is not supported with outputs beyond the first {rule.max_outputs}"
