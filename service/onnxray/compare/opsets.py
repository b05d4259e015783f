"""What a node means in its own opset, in terms that compare with a node of another opset."""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from onnxray.report import Report
from onnxray.report.base import DEFAULT_DOMAIN, Json
from onnxray.report.graph import Node, Value

# Resize. Opset 10 samples in one fixed way, which the defaults of opset 11 do not keep.


_COORDINATES = "coordinate_transformation_mode"
_COMPARED_PIXELS = 1024
# From a position in the output and the scale, the position in the input. The other modes need the size.
_SOURCE_POSITIONS: dict[str, Callable[[int, float], float]] = {
    "asymmetric": lambda position, scale: position / scale,
    "half_pixel": lambda position, scale: (position + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda position, scale: (position + 0.5) / scale - 0.5,
    "tf_half_pixel_for_nn": lambda position, scale: (position + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda position: math.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: math.floor(position + 0.5),
}


def spell_out_sampling(report: Report, node: Node, is_older: bool) -> None:
    """States how the node samples, and drops the attributes that have no effect in its mode."""
    attributes = node.attributes
    mode = attributes.get("mode", "nearest")
    scales = _known_scales(attributes.get("scales"))
    if is_older or (mode == "nearest" and _picks_as_opset_10(attributes, scales)):
        attributes[_COORDINATES] = "asymmetric"
        attributes["nearest_mode"] = " and ".join(_roundings_of_opset_10(scales))
    if mode != "nearest":
        attributes.pop("nearest_mode", None)
    if mode != "cubic":
        attributes.pop("cubic_coeff_a", None)
        attributes.pop("exclude_outside", None)
    if attributes.get(_COORDINATES) != "tf_crop_and_resize":
        attributes.pop("roi", None)
        attributes.pop("extrapolation_value", None)


def _known_scales(scales: Json) -> list[float]:
    """Empty if they are computed, or make no sense."""
    are_valid = isinstance(scales, list) and all(isinstance(each, float) and each > 0 for each in scales)
    return list(scales) if are_valid else []


def _rounding_of_opset_10(scale: float) -> str:
    """The specification is silent. This is what ONNX Runtime does."""
    return "ceil" if scale < 1 else "floor"


def _roundings_of_opset_10(scales: list[float]) -> list[str]:
    roundings = {_rounding_of_opset_10(scale) for scale in scales if scale != 1}
    return sorted(roundings) or ["floor"]


def _picks_as_opset_10(attributes: dict[str, Json], scales: list[float]) -> bool:
    """Whether other settings pick the same pixels, as the new defaults do when the size is doubled."""
    coordinates = str(attributes.get(_COORDINATES, "half_pixel"))
    rounding = str(attributes.get("nearest_mode", "round_prefer_floor"))
    if not scales or coordinates not in _SOURCE_POSITIONS or rounding not in _ROUNDINGS:
        return False
    return all(
        _picked(scale, coordinates, rounding) == _picked(scale, "asymmetric", _rounding_of_opset_10(scale))
        for scale in scales
        if scale != 1
    )


@lru_cache(maxsize=64)
def _picked(scale: float, coordinates: str, rounding: str) -> list[int]:
    """The input pixel that each of the first output pixels is copied from."""
    source_position, to_pixel = _SOURCE_POSITIONS[coordinates], _ROUNDINGS[rounding]
    # A scale is a float32, so a third is not quite a third.
    positions = [round(source_position(pixel, scale), 3) for pixel in range(_COMPARED_PIXELS)]
    return [max(to_pixel(position), 0) for position in positions]


# Softmax, LogSoftmax and Hardmax. Before opset 13 they span their axis and all later ones together.


_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")


def spell_out_axes(report: Report, node: Node, is_older: bool) -> None:
    """Sets `axis` to the axis that the node spans, or to a list if that is not just one."""
    axis = node.attributes.get("axis", 1 if is_older else -1)
    if not isinstance(axis, int) or not node.inputs:
        return
    value = node.inputs[0]
    if not value.shape:
        spans_more = is_older and axis != -1
        node.attributes["axis"] = f"{axis} and all later axes" if spans_more else axis
        return
    rank = len(value.shape)
    first = axis % rank
    spanned = range(first, rank) if is_older else [first]
    axes = [each for each in spanned if not _is_always_one(report, value, each)]
    node.attributes["axis"] = axes[0] if len(axes) == 1 else axes


def _is_always_one(report: Report, value: Value, axis: int) -> bool:
    """Whether an axis has size 1 for every input, and not just at the sizes that were analysed."""
    if value.shape is None or value.shape[axis] != 1:
        return False
    if value.static == "always":
        return True
    if axis >= 2 and value.producer is not None and report.node(value.producer).op_type in _GLOBAL_POOLS:
        return True
    return axis > 0 and value.static == "when_fixed" and value.shape[0] == _sole_free_batch(report)


def _sole_free_batch(report: Report) -> int | None:
    """The analysed batch size, if that is the model's only free dimension."""
    for port in report.summary.inputs:
        if port.shape is None or not all(isinstance(size, int) for size in port.shape[1:]):
            return None
    sizes = list(report.summary.dims.values())
    return sizes[0] if len(sizes) == 1 else None


# The opsets at which an operator changed its meaning, or the way in which it is written.
#
# An attribute that was added with a default that keeps the old meaning needs no entry, and that is most of them.


@dataclass(frozen=True)
class Revision:
    opset: int  # The first with the new form.
    operators: tuple[str, ...]
    # Inputs of the new form that compare as attributes: by their place, the attribute's name.
    settings: Mapping[int, str] = field(default_factory=dict)
    # Edits a node's attributes to say what it means. It is told whether the node has the older form.
    spell_out: Callable[[Report, Node, bool], None] | None = None
    new_places: tuple[int, ...] = ()  # Where each input of the older form went, if any moved.


def _drop_early_flags(report: Report, node: Node, is_older: bool) -> None:
    """These flags asked for what has been the only behaviour since."""
    for name in ("broadcast", "is_test"):
        if node.attributes.get(name) == 1:
            del node.attributes[name]


def _slice_defaults(report: Report, node: Node, is_older: bool) -> None:
    starts = node.attributes.get("starts")
    if isinstance(starts, list):
        if node.attributes.get("axes") == list(range(len(starts))):
            del node.attributes["axes"]
        if node.attributes.get("steps") == [1] * len(starts):
            del node.attributes["steps"]


def _idle_dropout(report: Report, node: Node, is_older: bool) -> None:
    """Outside training it copies its input, whatever the ratio."""
    may_train = node.attributes.get("training_mode") or (len(node.inputs) > 2 and node.inputs[2].name)
    if not may_train:
        for name in ("ratio", "seed", "training_mode"):
            node.attributes.pop(name, None)


def _roi_align_coordinates(report: Report, node: Node, is_older: bool) -> None:
    if is_older:
        node.attributes["coordinate_transformation_mode"] = "output_half_pixel"


def _even_split(report: Report, node: Node, is_older: bool) -> None:
    if node.attributes.get("num_outputs") == len(node.outputs):
        del node.attributes["num_outputs"]


def _grid_sample_mode(report: Report, node: Node, is_older: bool) -> None:
    mode = node.attributes.get("mode", "linear")
    node.attributes["mode"] = mode.removeprefix("bi") if isinstance(mode, str) else mode


def _fourier_axis(report: Report, node: Node, is_older: bool) -> None:
    if len(node.inputs) > 2 and node.inputs[2].name:
        return  # The axis is computed.
    axis = node.attributes.get("axis", 1 if is_older else -2)
    shape = node.inputs[0].shape if node.inputs else None
    node.attributes["axis"] = axis % len(shape) if shape and isinstance(axis, int) else axis


def _group_norm_scale(report: Report, node: Node, is_older: bool) -> None:
    shape = node.inputs[0].shape if node.inputs else None
    one_channel_each = shape is not None and shape[1:2] == [node.attributes.get("num_groups")]
    node.attributes["scale"] = "per group" if is_older and not one_channel_each else "per channel"


def _hamming_coefficients(report: Report, node: Node, is_older: bool) -> None:
    if is_older:
        node.attributes |= {"alpha": _as_float32(25 / 46), "beta": _as_float32(21 / 46)}


def _as_float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Gemm", "And", "Or", "Xor", "Equal", "Greater", "Less")
_REDUCTIONS = tuple(
    f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)

REVISIONS = (
    Revision(5, ("Reshape",), {1: "shape"}),
    Revision(7, (*_ARITHMETIC, "BatchNormalization", "Dropout"), spell_out=_drop_early_flags),
    Revision(9, ("Upsample",), {1: "scales"}),
    Revision(10, ("Slice",), {1: "starts", 2: "ends", 3: "axes", 4: "steps"}, _slice_defaults),
    Revision(10, ("TopK",), {1: "k"}),
    Revision(11, ("Clip",), {1: "min", 2: "max"}),
    Revision(11, ("Pad",), {1: "pads", 2: "value"}),
    Revision(11, ("Resize",), {1: "roi", 2: "scales"}, spell_out_sampling, new_places=(0, 2)),
    Revision(12, ("Dropout",), {1: "ratio", 2: "training_mode"}, _idle_dropout),
    Revision(13, ("Resize",), {1: "roi", 2: "scales"}),  # Both became optional.
    Revision(13, ("Softmax", "LogSoftmax", "Hardmax"), spell_out=spell_out_axes),
    Revision(13, ("Split",), {1: "split"}),
    Revision(13, ("Squeeze", "Unsqueeze", "ReduceSum"), {1: "axes"}),
    Revision(16, ("RoiAlign",), spell_out=_roi_align_coordinates),
    Revision(18, _REDUCTIONS, {1: "axes"}),
    Revision(18, ("Split",), spell_out=_even_split),
    Revision(20, ("DFT",), {2: "axis"}, _fourier_axis),
    Revision(20, ("GridSample",), spell_out=_grid_sample_mode),
    Revision(21, ("GroupNormalization",), spell_out=_group_norm_scale),
    Revision(29, ("HammingWindow",), spell_out=_hamming_coefficients),
)


Revisions = Mapping[str, list[Revision]]  # By operator.

_OMITTED = Value("")
# Attributes that hold one number. The inputs that took their place may be vectors of one element.
_SCALARS = ("axis", "k", "max", "min", "ratio", "training_mode", "value")


def revisions_between(base: Report, head: Report) -> Revisions:
    """Returns the revisions of operators that lie between the opsets of two models."""
    opsets = _opsets(base) | _opsets(head)
    between: dict[str, list[Revision]] = {}
    for revision in REVISIONS:
        if opsets and min(opsets) < revision.opset <= max(opsets):
            for op_type in revision.operators:
                between.setdefault(op_type, []).append(revision)
    return between


def restate(report: Report, node: Node, revisions: Revisions) -> Node:
    """Returns a copy of the node in the terms of these revisions, or the node itself if none applies."""
    if node.op_type not in revisions or node.domain != DEFAULT_DOMAIN or node.opset is None:
        return node
    restated = replace(node, attributes=dict(node.attributes), inputs=list(node.inputs))
    for revision in revisions[node.op_type]:
        is_older = node.opset < revision.opset
        if is_older and revision.new_places:
            restated.inputs = _moved(restated.inputs, revision.new_places)
        _read_as_attributes(report, restated, revision.settings)
        if revision.spell_out:
            revision.spell_out(report, restated, is_older)
    return restated


def _opsets(report: Report) -> set[int]:
    """A local function may import another opset than the model does."""
    opsets = {node.opset for node in report.function_nodes if node.domain == DEFAULT_DOMAIN}
    return {opset for opset in (report.summary.opset, *opsets) if opset is not None}


def _moved(inputs: list[Value], new_places: tuple[int, ...]) -> list[Value]:
    by_place = dict(zip(new_places, inputs, strict=False))
    return [by_place.get(place, _OMITTED) for place in range(max(new_places) + 1)]


def _read_as_attributes(report: Report, node: Node, settings: Mapping[int, str]) -> None:
    """Turns each of these inputs into an attribute, if it is a stored constant whose elements are known."""
    for slot, name in settings.items():
        elements = _stored_elements(report, node.inputs[slot]) if slot < len(node.inputs) else None
        if elements is None:
            continue
        node.inputs[slot] = _OMITTED
        if elements:  # An empty tensor is another way to omit an input.
            node.attributes[name] = elements[0] if name in _SCALARS and len(elements) == 1 else elements


def _stored_elements(report: Report, value: Value) -> list[Json] | None:
    from_constant_node = value.producer is not None and report.node(value.producer).is_constant_node
    return value.value if value.tensor is not None or from_constant_node else None
