"""What PyTorch's functions become in ONNX, and so the likely reason that a recorded step came out wrong."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from onnxray.report.base import Json
from onnxray.report.graph import Node
from onnxray.running.runtimes.base import Array
from onnxray.samples.recording import OUTSIDE, Step

Arguments = dict[str, Json]
# An attribute's name, the value that the call asks for, and the value that ONNX assumes without it.
Attribute = tuple[str, Json, Json]


@dataclass(frozen=True)
class _Function:
    op_types: str  # The operators that do its main work, the likeliest first.
    parameters: Arguments = field(
        default_factory=dict
    )  # Those after the first, in order, with their defaults.
    attributes: Callable[[Arguments, Step], Iterator[Attribute]] | None = None  # Of the first operator.


def _window(given: Arguments, step: Step) -> Iterator[Attribute]:
    axes = int(step.function[-2])

    def per_axis(value: Json) -> Json:
        values = value if isinstance(value, list) else [value]
        return values * axes if len(values) == 1 else values

    if "kernel_size" in given:
        yield "kernel_shape", per_axis(given["kernel_size"]), None
    yield "strides", per_axis(given["stride"] or given.get("kernel_size")), [1] * axes
    if not isinstance(given["padding"], str):
        yield "pads", per_axis(given["padding"]) * 2, [0] * 2 * axes
    yield "dilations", per_axis(given.get("dilation", 1)), [1] * axes
    yield "output_padding", per_axis(given.get("output_padding", 0)), [0] * axes
    yield "group", given.get("groups", 1), 1
    yield "ceil_mode", int(bool(given.get("ceil_mode"))), 0
    if given.get("count_include_pad") is not None and (given["ceil_mode"] or any(per_axis(given["padding"]))):
        yield "count_include_pad", int(bool(given["count_include_pad"])), 0


def _resize(given: Arguments, _: Step) -> Iterator[Attribute]:
    mode = re.sub("^(bi|tri)|-exact$", "", str(given["mode"]))
    yield "mode", mode, "nearest"
    if given["mode"] == "nearest":
        yield "coordinate_transformation_mode", "asymmetric", "half_pixel"
        yield "nearest_mode", "floor", "round_prefer_floor"
    else:
        corners = "align_corners" if given["align_corners"] else "half_pixel"
        yield "coordinate_transformation_mode", corners, "half_pixel"
    yield "antialias", int(bool(given["antialias"])), 0
    if given["antialias"]:
        yield "exclude_outside", 1, 0
    if mode == "cubic":
        yield "cubic_coeff_a", -0.5 if given["antialias"] else -0.75, -0.75


def _grid_sample(given: Arguments, _: Step) -> Iterator[Attribute]:
    yield "padding_mode", given["padding_mode"], "zeros"
    yield "align_corners", int(bool(given["align_corners"])), 0


def _pad(given: Arguments, _: Step) -> Iterator[Attribute]:
    yield "mode", {"replicate": "edge", "circular": "wrap"}.get(str(given["mode"]), given["mode"]), "constant"


def _same(parameter: str, attribute: str, default: Json) -> Callable[[Arguments, Step], Iterator[Attribute]]:
    return lambda given, _: iter([(attribute, given[parameter], default)])


_EPSILON = _same("eps", "epsilon", 1e-5)
_AFFINE: Arguments = {"weight": None, "bias": None}
_STATISTICS: Arguments = {"running_mean": None, "running_var": None, **_AFFINE}
_POOL: Arguments = {"kernel_size": None, "stride": None, "padding": 0}
_CONV: Arguments = {**_AFFINE, "stride": 1, "padding": 0}
_FUNCTIONS = {
    "conv": _Function("Conv", {**_CONV, "dilation": 1, "groups": 1}, _window),
    "conv_transpose": _Function(
        "ConvTranspose", {**_CONV, "output_padding": 0, "groups": 1, "dilation": 1}, _window
    ),
    "max_pool": _Function("MaxPool", {**_POOL, "dilation": 1, "ceil_mode": False}, _window),
    "avg_pool": _Function("AveragePool", {**_POOL, "ceil_mode": False, "count_include_pad": True}, _window),
    "adaptive_avg_pool": _Function("GlobalAveragePool AveragePool ReduceMean"),
    "interpolate": _Function(
        "Resize Upsample AveragePool",
        {"size": None, "scale_factor": None, "mode": "nearest", "align_corners": None, "antialias": False},
        _resize,
    ),
    "grid_sample": _Function(
        "GridSample",
        {"grid": None, "mode": None, "padding_mode": "zeros", "align_corners": None},
        _grid_sample,
    ),
    "pad": _Function("Pad Concat", {"pad": None, "mode": "constant"}, _pad),
    "batch_norm": _Function(
        "BatchNormalization Conv ConvTranspose Gemm",
        {**_STATISTICS, "training": False, "momentum": None, "eps": 1e-5},
        _EPSILON,
    ),
    "instance_norm": _Function(
        "InstanceNormalization",
        {**_STATISTICS, "use_input_stats": True, "momentum": None, "eps": 1e-5},
        _EPSILON,
    ),
    "group_norm": _Function(
        "InstanceNormalization GroupNormalization", {"num_groups": None, **_AFFINE, "eps": 1e-5}, _EPSILON
    ),
    "layer_norm": _Function(
        "LayerNormalization ReduceMean", {"normalized_shape": None, **_AFFINE, "eps": 1e-5}, _EPSILON
    ),
    "softmax": _Function("Softmax", {"dim": None}, _same("dim", "axis", -1)),
    "log_softmax": _Function("LogSoftmax Softmax", {"dim": None}, _same("dim", "axis", -1)),
    "cat": _Function("Concat", {"dim": 0}, _same("dim", "axis", None)),
    "gelu": _Function("Gelu Erf Tanh", {"approximate": "none"}, _same("approximate", "approximate", "none")),
    "leaky_relu": _Function("LeakyRelu", {"negative_slope": 0.01}, _same("negative_slope", "alpha", 0.01)),
    "elu": _Function("Elu", {"alpha": 1.0}, _same("alpha", "alpha", 1.0)),
    "hardsigmoid": _Function("HardSigmoid", {}, lambda *_: iter([("alpha", 1 / 6, 0.2)])),
    "hardswish": _Function("HardSwish HardSigmoid"),
    "hardtanh": _Function("Clip"),
    "relu": _Function("Relu"),
    "sigmoid": _Function("Sigmoid"),
    "silu": _Function("Sigmoid Swish"),
    "tanh": _Function("Tanh"),
    "add": _Function("Add Sum"),
    "sub": _Function("Sub"),
    "mul": _Function("Mul"),
    "div": _Function("Div"),
    "linear": _Function("Gemm MatMul MatMulInteger"),
    "matmul": _Function("MatMul Gemm MatMulInteger"),
    "embedding": _Function("Gather"),
    "scaled_dot_product_attention": _Function("Attention Softmax"),
    "multi_head_attention_forward": _Function("Attention Softmax"),
    "pixel_shuffle": _Function("DepthToSpace Transpose", {}, lambda *_: iter([("mode", "CRD", "DCR")])),
}
_WITH_WEIGHTS = (
    "Conv",
    "ConvTranspose",
    "Gemm",
    "MatMul",
    "Gather",
    "BatchNormalization",
    "LayerNormalization",
)
TRANSPOSING = ("transpose", "permute", "T", "mT")
PRODUCTS = ("matmul", "bmm", "scaled_dot_product_attention")
SELECTING = "__getitem__ chunk gather index_select narrow select split unbind".split()
# What takes many nodes, of which the main one need not be the first.
_COMPOSITE = (
    "gelu group_norm interpolate multi_head_attention_forward pad scaled_dot_product_attention".split()
)
_REARRANGING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def _function(step: Step) -> _Function | None:
    return _FUNCTIONS.get(re.sub("[123]d$", "", step.function.strip("_")))


def leading_nodes(step: Step, nodes: list[Node]) -> list[Node]:
    """Returns those of the nodes that can stand for the step, when the later ones belong to later steps."""
    if step.function in _COMPOSITE:
        return nodes
    for count, node in enumerate(nodes, 1):
        is_float = any("float" in (value.dtype or "") and value.constant == "never" for value in node.outputs)
        if is_float and node.op_type not in (*_REARRANGING, "Pad", "Transpose"):
            return nodes[:count]
    return nodes


def main_node(step: Step, nodes: list[Node]) -> Node:
    """Returns the one of these nodes that stands for the step."""
    if training := [node for node in nodes[:3] if is_training(node)]:
        return training[0]
    function = _function(step)
    wanted = function.op_types.lower().split() if function else [step.function.strip("_")]
    fitting = [node for op_type in wanted for node in nodes if node.op_type.lower() == op_type]
    return (fitting or [node for node in nodes if node.op_type not in _REARRANGING] or nodes)[0]


def likely_reason(step: Step, node: Node, nodes: list[Node], result: Array | None) -> str | None:
    """Says how the node differs from the step, as export → PyTorch. `result` is the sketch of what `nodes` give."""
    if step.kwargs.get("training") or step.kwargs.get("dropout_p"):
        return "PyTorch ran it in training mode: call eval() before recording and exporting"
    if is_training(node):
        return "it was exported in training mode: call eval() before exporting"
    if step.function == OUTSIDE:
        return "it was computed outside PyTorch's functions, as with numpy, and tracing stores such a result"
    function = _function(step)
    op_types = function.op_types.split() if function else []
    if function and node.op_type == op_types[0] and (changes := _changed_attributes(step, function, node)):
        return "; ".join(changes)
    if step.escape_line:
        return f"{step.escape_line} reads a tensor's value in Python, and tracing keeps the example's"
    if function and node.op_type not in op_types:
        return f"the export has {node.op_type} in place of {step.function}"
    if result is not None and (factor := _factor(step.sketch_values, result)):
        return f"its result is {factor:.4g} times PyTorch's"
    if step.function == "gelu" and node.op_type in ("Erf", "Tanh"):
        asked, exported = step.kwargs.get("approximate", "none"), "tanh" if node.op_type == "Tanh" else "none"
        return f"approximate {exported} → {asked}" if asked != exported else None
    has_weights = any(value.tensor is not None and "float" in (value.dtype or "") for value in node.inputs)
    if function and has_weights and node.op_type in _WITH_WEIGHTS and len(nodes) <= 2:
        fused = ", or those of a BatchNorm that was fused into it," if "Conv" in node.op_type else ""
        return f"its weights{fused} probably differ"
    return None


def is_training(node: Node) -> bool:
    if node.op_type == "Dropout":
        return len(node.inputs) > 2 and any(node.inputs[2].value or ())
    return node.op_type == "BatchNormalization" and bool(node.attributes.get("training_mode"))


def _changed_attributes(step: Step, function: _Function, node: Node) -> list[str]:
    given = function.parameters | dict(zip(function.parameters, step.args[1:], strict=False)) | step.kwargs
    changes = []
    try:
        attributes = list(function.attributes(given, step)) if function.attributes else []
    except (TypeError, ValueError):  # The recording holds arguments that PyTorch would not have taken.
        return []
    for name, asked, default in attributes:
        exported = node.attributes.get(name, default)
        is_unknown = asked is None or (isinstance(asked, list) and None in asked)
        is_padded_apart = name == "pads" and node.attributes.get("auto_pad", "NOTSET") != "NOTSET"
        if not is_unknown and not is_padded_apart and not _is_same(name, asked, exported, step.rank):
            changes.append(f"{name} {_in_words(exported)} → {_in_words(asked)}")
    if given.get("divisor_override"):
        changes.append("AveragePool has no divisor_override")
    return changes


def _is_same(name: str, asked: Json, exported: Json, rank: int) -> bool:
    if isinstance(asked, int | float) and isinstance(exported, int | float):
        return (
            (asked - exported) % rank == 0
            if name == "axis" and rank
            else math.isclose(asked, exported, rel_tol=1e-5)
        )
    return bool(asked == exported or (asked, exported) == ("half_pixel", "pytorch_half_pixel"))


def _in_words(value: Json) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _factor(recorded: Array, result: Array) -> float | None:
    """Returns the number by which the result is a multiple of the recorded one, if it is. Sketches are linear."""
    if not recorded.any() or np.count_nonzero(recorded) <= 4:  # Any one number is a multiple of another.
        return None
    factor = float(result @ recorded / (recorded @ recorded))
    is_multiple = np.linalg.norm(result - factor * recorded) < 0.01 * np.linalg.norm(result - recorded)
    return factor if is_multiple else None
