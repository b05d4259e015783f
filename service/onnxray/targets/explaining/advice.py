"""What to do about a refusal. Each remedy is tried against the target's facts before it is offered."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from onnxray.report.compatibility import FixKind, Issue, Operand, OperatorUse
from onnxray.targets.catalog import builtin_targets, operator_table, ort_cpu_targets, ort_release
from onnxray.targets.explaining.reasons import bounds_text, failing_types
from onnxray.targets.judging.census import Census
from onnxray.targets.judging.edges import FOLD_FIRST
from onnxray.targets.judging.kernels import by_own_kernel, on_runtime
from onnxray.targets.judging.model_issues import opsets_text
from onnxray.targets.judging.rules import Miss, Unsupported, best_entry, entry_refusal, known_failure
from onnxray.targets.rewrites import offered_rewrites
from onnxray.targets.runtimes import provider_of, runtime_of
from onnxray.targets.spec import ORT_CPU_PREFIX, Entry, Rule, Target, within
from onnxray.text.remedies import either
from onnxray.text.units import listed, plural

ADVISED_CASTS = {
    "float64": ("float32",),
    "bfloat16": ("float32", "float16"),
    "float32": ("float16",),
    "float16": ("float32",),
    "int64": ("int32", "float32"),
    "int32": ("int64", "float32"),
    "int16": ("int32", "int64", "float32"),
    "int8": ("uint8", "int32", "float32"),
    "uint64": ("int64", "int32"),
    "uint32": ("int64", "int32"),
    "uint16": ("int32", "int64", "float32"),
    "uint8": ("int8", "int32", "float32"),
    "bool": ("int32", "uint8", "float32"),
}
# A fix turns no integer into a float, narrows no float32, and changes no sign that the values may need.
CASTS_OF_A_FIX = {
    "int64": ("int32",),
    "int32": ("int64",),
    "int16": ("int32", "int64"),
    "int8": ("int32", "int64"),
    "uint32": ("int64",),
    "uint16": ("int32", "int64"),
    "uint8": ("int32", "int64"),
    "bool": ("uint8", "int32", "float32"),
    "float16": ("float32",),
    "bfloat16": ("float32",),
    "float64": ("float32",),
}


_QUANTIZED = ("Integer", "QuantizeLinear", "DequantizeLinear", "QLinear")
# No rewrite of one node mends the refusals with these codes.
BEYOND_A_REWRITE = (
    "dynamic_shape",
    "subgraph",
    "opset_range",
    "quantized",
    "edge_quantizer",
    "lone_quantizer",
)


class Remedy(NamedTuple):
    """One way to end a refusal."""

    text: str  # A sentence that opens with a verb.
    fix: FixKind = "none"  # How `onnxray fix` carries it out.


FIX_SHAPES = Remedy(
    "Fix the input shapes: export without dynamic axes, or run "
    "`python -m onnxruntime.tools.make_dynamic_shape_fixed`.",
    "dims",
)
_BY_CODE = {
    "opset_range": Remedy("Export at an opset in that range.", "convert"),
    "dynamic_shape": Remedy(
        "Pad to a fixed size, or split the model where its shapes begin to depend on the data."
    ),
    "quantized": Remedy("Leave this operator out of the quantization."),
    "edge_quantizer": Remedy(
        "Leave them there, which costs little. QNN takes them with its option offload_graph_io_quantization=0."
    ),
    "lone_quantizer": Remedy("Mend what keeps its neighbours on the CPU."),
    "subgraph": Remedy("Unroll the loop, or move the branch into the caller."),
    "invalid": Remedy(
        "Export again, or change the opset with onnx.version_converter, which rewrites the nodes too."
    ),
}


def remedies_for(refusal: Unsupported, use: OperatorUse, target: Target, census: Census) -> list[Remedy]:
    """Returns the changes that would each end the refusal, the best first."""
    if refusal.miss is Miss.UNLESS_FIXED:
        if use.op_type == "Squeeze" and refusal.rule and not use.inputs[1:] and "axes" not in use.attributes:
            return [Remedy("Name the axes to remove, as in `x.squeeze(1)`."), FIX_SHAPES]
        if refusal.failure and refusal.failure.advice:
            return [Remedy(refusal.failure.advice), FIX_SHAPES]
        return [FIX_SHAPES]
    if refusal.miss is Miss.UNDECIDED and refusal.dtype is None:
        return []
    remedies = list(_remedies(refusal, use, target, census))
    if target.id.startswith(ORT_CPU_PREFIX) and target in ort_cpu_targets():
        remedies += map(Remedy, _newer_runtime(use, target, census))
    return remedies


def best_fix(remedies: list[Remedy]) -> FixKind:
    """Returns the fix that is most likely to carry out one of the remedies."""
    kinds = {remedy.fix for remedy in remedies}
    by_preference: tuple[FixKind, ...] = ("dims", "rewrite", "convert")
    return next((kind for kind in by_preference if kind in kinds), "none")


def _remedies(refusal: Unsupported, use: OperatorUse, target: Target, census: Census) -> Iterator[Remedy]:
    culprit = refusal.use
    if use.dead:
        yield Remedy("Remove it, since no output depends on it.")
    if use.operator == "com.microsoft::EPContext" and refusal.code in ("operator", "attribute"):
        provider = use.attributes.get("source") or "the provider that compiled it"
        yield Remedy(f"Deploy the model that this one was compiled from: this one runs only on {provider}.")
        return
    if use.unsized and refusal.code in ("dynamic_shape", "operator"):
        yield Remedy(FOLD_FIRST)
        return
    if refusal.failure is not None:
        yield from _ways_out(refusal, refusal.failure, target, census)
        # A fault with its own advice may lie in the node's surroundings, which no rewrite changes.
        if not (refusal.failure.advice and refusal.is_taken):
            yield from _best_rewrite(refusal, use, target)
        return
    if refusal.code in ("opset", "dtype") and culprit.operator == use.operator:
        yield from _other_opsets(refusal, target, census)
    if refusal.code == "dtype":
        yield from _other_type(refusal, target)
    elif refusal.code in _BY_CODE:
        if refusal.rule and refusal.code == "quantized":
            yield from map(Remedy, _rule_remedy(refusal.rule, culprit))
        yield _BY_CODE[refusal.code]
    elif refusal.code == "constant_input" and target.qdq_units and _is_outside_a_unit(refusal):
        yield Remedy(
            "Quantize all its inputs and its output, so that they make one unit with it. A Relu or Clip may "
            "come before the QuantizeLinear only if the quantized range lies within its bounds."
        )
    elif refusal.rule is not None:
        yield from map(Remedy, _rule_remedy(refusal.rule, culprit))
        yield from _type_without_the_limit(culprit, target)
    elif refusal.code == "long_axis":
        longest = max(filter(None, culprit.inputs), key=lambda operand: operand.long_axis or 0)
        yield Remedy(_shorter_axis(culprit, longest, target.max_axis))
    elif refusal.code == "rank":
        yield Remedy(f"Merge axes so that no tensor has more than {target.max_rank}.")
    elif refusal.code == "operator" and target.onnx_runtime and culprit.operator not in operator_table():
        yield Remedy(
            "Register the library that implements it, with SessionOptions.register_custom_ops_library."
        )
    if refusal.code in ("operator", "opset", "dtype", "attribute", "operand", "value"):
        yield from _best_rewrite(refusal, use, target)


def _is_outside_a_unit(refusal: Unsupported) -> bool:
    """Whether the input that must be constant is a quantized weight of a node in no QDQ group."""
    operand = refusal.use.operand(refusal.rule.input or 0) if refusal.rule else None
    return operand is not None and operand.dequantized and refusal.use.qdq is None


def _best_rewrite(refusal: Unsupported, use: OperatorUse, target: Target) -> Iterator[Remedy]:
    for rewrite in offered_rewrites(use, target)[:1]:
        is_automatic = (rewrite.replacement or rewrite.opset) and refusal.code not in BEYOND_A_REWRITE
        yield Remedy(rewrite.advice, "rewrite" if is_automatic else "none")


def _ways_out(refusal: Unsupported, failure: Entry, target: Target, census: Census) -> Iterator[Remedy]:
    """Yields the changes that each undo one condition of a known failure."""
    if failure.advice:
        yield Remedy(failure.advice)
        return
    use = refusal.use
    if use.operator not in target.ops:
        return
    for rule in failure.unless:
        yield from map(Remedy, _rule_remedy(rule, use))
    for dtype in failing_types(failure, use)[:1]:
        yield from _other_type(refusal._replace(dtype=dtype), target)
    for name in dict.fromkeys(rule.attribute for rule in failure.rules if rule.attribute in use.attributes):
        unset = replace(use, attributes={key: value for key, value in use.attributes.items() if key != name})
        if name in use.defaults and known_failure(unset, target) is None:
            yield Remedy(f"Use {name}={use.defaults[name]} if the model allows.")
    oldest = max(7, (census.newest_operator or use).first_opset or 1)
    low, high = failure.opsets or (None, None)
    # Where an input is left out, a probed range marks where the evidence ends, not the failure.
    if not any(rule.must_be == "present" for rule in failure.unless):
        for opset in (low and low - 1, high and high + 1):
            if opset and opset >= oldest and known_failure(replace(use, opset=opset), target) is None:
                yield Remedy(f"Export at opset {opset}.", "convert")


def _shorter_axis(use: OperatorUse, operand: Operand, limit: int | None) -> str:
    if operand.constant != "always":
        return f"Feed the data in pieces of at most {limit:,}, or fold the long axis into two."
    if use.op_type == "Gather":
        return "Look the rows up in the caller, or leave that on the CPU: at a model's start it costs little."
    return f"Split the weight into parts of at most {limit:,}, and concatenate their results."


def _other_opsets(refusal: Unsupported, target: Target, census: Census) -> Iterator[Remedy]:
    """Advises the nearest opsets at which the node is supported and the whole model can be exported."""
    use, newest = refusal.use, census.newest_operator
    if use.opset is None or newest is None or not use.is_standard:
        return
    floor, ceiling = target.opset_range or (None, None)
    floor = max(floor or 7, 7, newest.first_opset or 1)
    spans = []
    for entry in target.ops[use.operator]:
        # A type parameter can be renamed between revisions, and then the entry says nothing of it.
        renamed = refusal.parameter and isinstance(entry.types, dict) and refusal.parameter not in entry.types
        if entry.opsets and not renamed and not within(use.opset, entry.opsets):
            low, high = max(entry.opsets[0] or floor, floor), entry.opsets[1] or ceiling
            if (high is None or low <= high) and entry_refusal(use, entry, target) is None:
                distance = low - use.opset if low > use.opset else abs(use.opset - (high or 0))
                spans.append((distance, low, high))
    if spans:
        _, low, high = min(spans, key=lambda span: span[0])
        opsets = opsets_text(low, high) if high in (None, low) else f"an opset from {low} to {high}"
        yield Remedy(f"Export at {opsets}.", "convert")


def _other_type(refusal: Unsupported, target: Target, explanation: str = "") -> Iterator[Remedy]:
    """Yields the least harmful change of type that the target accepts, if there is one."""
    use, old = refusal.use, refusal.dtype
    quantized = any(mark in use.operator for mark in _QUANTIZED)
    if use.operator.endswith("Integer") and refusal.parameter in (None, "T1"):
        return  # Dynamic quantization leaves no choice of type for the activations.
    for new in ADVISED_CASTS.get(old or "", ()):
        if new in target.refused_types or (quantized and "8" in (old or "") and "8" not in new):
            continue
        retyped = use.retyped(old, new)
        is_listed = isinstance(best_entry(retyped, target.ops.get(use.operator, ()), target), Entry)
        if is_listed and known_failure(retyped, target) is None:
            fix: FixKind = "none"
            if quantized and "8" in new:
                kind = "QUInt8" if new == "uint8" else "QInt8"
                text = f"Quantize to {new} instead of {old} (QuantType.{kind} in ONNX Runtime's quantizer)"
            elif use.op_type == "Cast":
                text = f"Use {new} in place of {old} on that side of the Cast"
            else:
                exact = old in ("bool", "float16", "bfloat16") or (new, old) == ("float32", "float64")
                text = f"Cast the {old} tensors to {new}" + ("" if exact else ", if their values fit")
                fix = "rewrite" if new in CASTS_OF_A_FIX.get(old or "", ()) else "none"
            yield Remedy(f"{text}{explanation}.", fix)
            return


def _type_without_the_limit(use: OperatorUse, target: Target) -> Iterator[Remedy]:
    """Advises a type for which the target has no such limit. The reason names no type, so this says why it helps."""
    for entry in target.ops[use.operator]:
        refusal = entry_refusal(use, entry, target)
        if refusal and refusal.code == "dtype":
            yield from _other_type(refusal, target, ": the target has no such limit for that type")
            return


def _rule_remedy(rule: Rule, use: OperatorUse) -> Iterator[str]:
    if rule.attribute is not None:
        if rule.must_be == "absent":
            yield f"Leave {rule.attribute} unset."
        elif rule.must_be == "present":
            yield f"Set {rule.attribute} explicitly."
        elif rule.must_be == "positive":
            yield f"Set {rule.attribute} above 0."
        elif rule.attribute != "to":
            yield f"Use {rule.attribute}={listed(rule.one_of or [rule.all_equal])} if the model allows."
    elif rule.rank is not None:
        yield f"Reshape so that input {rule.input} has rank {listed(rule.rank)}."
    elif rule.must_be == "constant":
        operand = use.inputs[rule.input or 0]
        if operand and operand.dequantized:
            yield "Deploy the float model: it does not read weights through DequantizeLinear here."
        elif use.op_type not in ("MatMul", "Gather", "GatherND"):  # There it is data, not a setting.
            yield f"If input {rule.input} never changes, store it as an initializer."
    elif rule.all_equal == 0 and "quantizelinear" in use.operator.lower():
        yield "Quantize symmetrically, so that every zero point is 0."
    elif rule.must_be == "positive":
        yield "Calibrate on data that reaches this tensor, or raise each such scale to a tiny positive number."
    elif rule.must_be == "non_empty":
        yield f"Remove the node, or leave out input {rule.input}: it has no elements."
    elif rule.must_be == "present":
        yield f"Give input {rule.input} explicitly, with the value that it has by default."
    elif rule.must_be == "absent":
        yield f"Leave out input {rule.input}, and apply it in nodes of its own if it matters."
    elif rule.at_most is not None:
        yield f"Lower input {rule.input} to {rule.at_most:,} or less."
    elif rule.max_axis is not None and (operand := use.operand(rule.input or 0)):
        yield _shorter_axis(use, operand, rule.max_axis)
    elif rule.must_be == "per_tensor":
        yield "Give it one scale (`per_channel=False` in ONNX Runtime's quantizer)."
    elif rule.quantized_as is not None:
        yield f"Quantize input {rule.input} as {listed(sorted(rule.quantized_as))}."
    elif rule.bounds is not None:
        yield f"Scale and shift its input so that the bounds are {listed(map(bounds_text, rule.bounds))}."
    elif rule.product is not None:
        yield "Reshape both inputs to rank 2, and the result back."
    elif rule.axis_count is not None:
        if 1 in rule.axis_count and use.axis_count:
            yield "Chain nodes of one axis each."
    elif rule.no_broadcast:
        yield "Give each input that is broadcast the shape of the output."
    elif rule.last_axis:
        yield "Move that axis to the end with a Transpose, and back afterwards."
    elif rule.equal_branch_ranks:
        yield (
            "Reshape the outputs to one rank in both branches. If the If comes from squeezing a free axis, "
            "index that axis instead (`x[:, 0]`), or fix its size."
        )
    elif rule.usual_rounding and use.op_type == "Resize":
        yield "Use nearest_mode=floor with asymmetric coordinates, as PyTorch does, if the model allows."
    elif rule.usual_rounding:
        yield "Pad the input so that the last window fits, or use ceil_mode=0 if the model allows."
    elif rule.typed_body:
        yield "Declare the types of the body's inputs."
    elif rule.no_value_info:
        yield "Remove its output from the graph's value_info."
    elif rule.max_inputs is not None:
        yield f"Chain nodes of {rule.max_inputs} inputs each."
    elif rule.max_outputs is not None:
        yield "Drop the optional outputs."


def _newer_runtime(use: OperatorUse, target: Target, census: Census) -> Iterator[str]:
    for newer in ort_cpu_targets():
        if ort_release(newer.id) <= ort_release(target.id):
            continue
        loads_opset = use.opset is None or within(use.opset, newer.opset_range)
        if loads_opset and isinstance(on_runtime(use, newer, census.uses), Entry):
            yield f"Move to ONNX Runtime {newer.release}, which takes it."
            return


# Advice for a refusal that no change of type, opset or attribute ends, and that has no rewrite.


_SPLIT = "onnx.utils.extract_model"
# Targets that serve the same devices, so that one may stand in for another.
_ALTERNATIVES = (
    ("ort-coreml", "ort-coreml-nn", "ort-xnnpack"),
    ("ort-nnapi", "ort-qnn", "ort-xnnpack"),
    ("ort-webgpu", "ort-webnn"),
    ("ort-cuda", "ort-directml"),
    ("tensorrt", "ort-cuda"),
    ("mnn", "ncnn"),
)
# By the start of an operator's name.
_BY_PURPOSE = {
    ("Random", "Bernoulli", "Multinomial"): (
        "Draw the random numbers in the caller, and pass them as an input."
    ),
    ("NonMaxSuppression", "NonZero", "TopK", "Unique", "Compress"): (
        "Let the model return its scores or mask, and make the selection in the caller."
    ),
    ("STFT", "DFT", "MelWeightMatrix"): (
        "Compute the spectrum in the caller, or write the transform as a Conv with stored sines and cosines."
    ),
    ("HannWindow", "HammingWindow", "BlackmanWindow"): "Store the window as an initializer.",
    ("Sequence", "SplitToSequence", "ConcatFromSequence"): (
        "Avoid lists of tensors in the exported code: with a fixed length, split and concatenate them directly."
    ),
    ("Loop", "Scan"): "Unroll the loop, or export its body as a model and loop in the caller.",
    ("If",): "Export a model for each branch, and choose between them in the caller.",
    ("Optional",): "Export with the optional value always given, or always left out.",
    ("String", "RegexFullMatch", "TfIdfVectorizer", "Tokenizer", "ImageDecoder", "LabelEncoder"): (
        "Do this preprocessing in the caller, and let the model start from numbers."
    ),
    ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "Ada", "Momentum", "Gradient", "Dropout"): (
        "Export in inference mode, without the loss and the optimiser."
    ),
    ("ZipMap",): "Export without it (`zipmap=False` in skl2onnx), so that the probabilities are a tensor.",
    ("TreeEnsemble", "SVM", "LinearClassifier", "LinearRegressor"): (
        "Convert the estimator into tensor operators, as Hummingbird does."
    ),
    ("QLinear", "QuantizeLinear", "DequantizeLinear", "DynamicQuantize", "DequantizePacked"): (
        "Deploy the float or float16 model here, or leave these nodes out of the quantization."
    ),
    ("MatMulInteger", "ConvInteger", "MatMulNBits", "GatherBlockQuantized", "QGemm"): (
        "Deploy the float or float16 model here, or leave these nodes out of the quantization."
    ),
}


def last_resort(issue: Issue, refusal: Unsupported, use: OperatorUse, target: Target) -> str:
    """Returns what is left to do about an issue whose nodes and cuts have been counted."""
    if refusal.miss is Miss.UNDECIDED:
        return _how_to_find_out(refusal, target)
    is_fallback = issue.effect == "falls_back"
    if is_fallback and target.id == "ort-xnnpack" and not issue.macs:
        return (
            "Leave them: XNNPACK works on the CPU too, so ONNX Runtime's own kernel takes over with no copy "
            "between devices. Time the model with and without XNNPACK, and keep the faster."
        )
    remedies = [_by_purpose(use), _of_fallback(issue) if is_fallback else _of_block(refusal, target)]
    if others := _alternatives(use, target):
        remedies.append(f"Try {listed(others)}, which can take such a node.")
    return either(*remedies)


def _how_to_find_out(refusal: Unsupported, target: Target) -> str:
    trial = "convert or load the model on the target"
    if target.probes and target.id in builtin_targets():
        trial = f"run `onnxray run MODEL --runtime {runtime_of(target.id)}`"
        if target.fallback:
            trial = f"run `onnxray run MODEL --provider {provider_of(target.id)}`"
    if refusal.code in ("dtype", "rank", "dynamic_shape") and refusal.dtype is None and not refusal.failure:
        return f"Declare the type and shape of these nodes' inputs in the model's value_info, or {trial}."
    return f"To find out, {trial}."


def _by_purpose(use: OperatorUse) -> str | None:
    if use.op_type == "Gather" and (table := use.operand(0)) and table.constant == "always":
        return "Look the rows up in the caller, and pass them as an input."
    return next((advice for starts, advice in _BY_PURPOSE.items() if use.op_type.startswith(starts)), None)


def _of_fallback(issue: Issue) -> str:
    if issue.cut_count:
        return (
            f"Move this work to the model's start or end, or split the model with {_SPLIT} and accelerate "
            "only its heavy part. Each stretch on the CPU costs a copy out and back in, and "
            f"{plural(issue.cut_count, 'node')} of these would lie between accelerated ones."
        )
    if issue.macs:
        return "Time the model with and without this provider, and keep the faster: the CPU does their MACs."
    return "Leave them on the CPU: they have no MACs, and do not come between accelerated nodes."


def _of_block(refusal: Unsupported, target: Target) -> str:
    advice = f"Split the model around these nodes with {_SPLIT}, and compute them in the caller"
    if refusal.code == "operator" and (target.onnx_runtime or target.id in ("tensorrt", "openvino")):
        advice += ", or supply the operator as a plugin"
    return f"{advice}."


def _alternatives(use: OperatorUse, target: Target) -> list[str]:
    ids = dict.fromkeys(each for group in _ALTERNATIVES if target.id in group for each in group)
    others = [builtin_targets()[each] for each in ids if each != target.id]
    return [other.id for other in others if isinstance(by_own_kernel(use, other), Entry)]
