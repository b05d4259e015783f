"""What changed in an operator between opsets, beyond its signature, and how to say the same in the older one.

The source is the specification's changelog. A run cannot show these changes, since ONNX Runtime mostly gives an
old operator its newest behaviour, and other engines do not.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxray.analysis.reading.dtypes import Array
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import is_standard, stored_tensor
from onnxray.fixing.draft.model import Draft
from onnxray.report.dtypes import DTYPES
from onnxray.targets.rewrites.table import Rewrite, Site, Tensor, always, require

REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
)
WITH_AXES = (
    f"ArgMax ArgMin Compress Concat Flatten Gather Hardmax LogSoftmax OneHot {REDUCTIONS} Slice Softmax Split "
    "Squeeze TopK Unsqueeze"
)
_NEVER_NEGATIVE = ("Abs", "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size")
_MOVING_THE_FIRST_INPUT = (
    "Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split()
)
_END = 2**31 - 1
_OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}


class NoOlderFormError(Exception):
    """The node cannot be one node at the older opset. `rewrite` writes it with several, if one is known."""

    def __init__(self, cause: str, rewrite: Rewrite | None = None) -> None:
        super().__init__(cause)
        self.rewrite = rewrite


class OlderForm:
    """A copy of a node's attributes and inputs, to be edited for an older opset, or for an engine that misreads it."""

    def __init__(self, draft: Draft, facts: DraftAnalysis, node: ir.Node, opset: int) -> None:
        self.draft, self.facts, self.node, self.opset = draft, facts, node, opset
        self.attributes = dict(node.attributes)
        self.inputs = list(node.inputs)
        self.new_inputs: dict[int, Array] = {}
        self.further_edits: list[Callable[[], None]] = []  # Those that add nodes, once the form is applied.

    @property
    def has_changed(self) -> bool:
        is_same = self.attributes == dict(self.node.attributes) and self.inputs == list(self.node.inputs)
        return bool(self.new_inputs or self.further_edits) or not is_same

    def apply(self) -> None:
        node = self.node
        for slot, array in self.new_inputs.items():
            self.inputs += [None] * (slot + 1 - len(self.inputs))
            self.inputs[slot] = self.draft.constant_for(node, array)
        node.resize_inputs(len(self.inputs))
        for slot, value in enumerate(self.inputs):
            node.replace_input_with(slot, value)
        node.attributes.clear()
        node.attributes.update(self.attributes)
        for edit in self.further_edits:
            edit()

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes[name].value if name in self.attributes else default

    def set(self, name: str, value: int | str | list[int]) -> None:
        self.attributes[name] = ir.convenience.convert_attribute(name, value)

    def input(self, slot: int) -> ir.Value | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def constant(self, slot: int) -> Array | None:
        if slot in self.new_inputs:
            return self.new_inputs[slot]
        tensor = stored_tensor(self.input(slot))
        return None if tensor is None else self.draft.weights.array(tensor)

    def rank(self, slot: int = 0) -> int | None:
        value = self.input(slot)
        shape = self.facts.value(value).shape if value else None
        return None if shape is None else len(shape)

    def size(self, axis: int, slot: int = 0) -> int | None:
        """Returns the size of an input's axis, if it is fixed."""
        value = self.input(slot)
        return self.facts.fixed_size(value, axis) if value else None


Restate = Callable[[OlderForm], None]
_REVISIONS: list[tuple[int, list[str], Restate]] = []


def keep_meaning(form: OlderForm) -> None:
    """Undoes each revision between the draft's opset and the form's, the newest first. Raises NoOlderFormError."""
    for opset, operators, restate in sorted(_REVISIONS, key=lambda revision: -revision[0]):
        if form.node.op_type in operators and form.opset < opset <= form.draft.opset:
            restate(form)


def _since(opset: int, operators: str) -> Callable[[Restate], Restate]:
    """Registers the function that undoes what `opset` changed in these operators."""

    def register(restate: Restate) -> Restate:
        _REVISIONS.append((opset, operators.split(), restate))
        return restate

    return register


@_since(8, "Max Mean Min Sum")
def _broadcasting(form: OlderForm) -> None:
    first, *others = (form.facts.value(value).shape for value in form.inputs if value)
    if any(shape != first for shape in others):
        raise NoOlderFormError("it does not broadcast there")


@_since(11, WITH_AXES)
def negative_axes(form: OlderForm) -> None:
    op_type = form.node.op_type
    name = "axis" if "axis" in form.attributes else "axes"
    slot = 3 if op_type == "Slice" else 1
    is_input = name not in form.attributes and op_type.startswith(("Reduce", "Slice", "Squeeze", "Unsqueeze"))
    given = form.constant(slot) if is_input else form.get(name)
    if given is None or not (np.array(given) < 0).any():
        return
    axes, rank = np.array(given), form.rank()
    if rank is None:
        raise NoOlderFormError("an axis cannot count from the end there, and the rank is not known")
    if op_type in ("OneHot", "Unsqueeze"):  # Their axes are those of the output.
        rank += axes.size
    axes = np.where(axes < 0, axes + rank, axes)
    if is_input:
        form.new_inputs[slot] = axes
    else:
        form.set(name, axes.tolist())


@_since(11, "Gather")
def negative_indices(form: OlderForm) -> None:
    axis = form.get("axis", 0)
    indices, size = form.constant(1), form.size(axis)
    if not _may_be_negative(form, form.input(1)):
        return
    if indices is not None and size is not None:
        form.new_inputs[1] = np.asarray(indices.astype(np.int64) % size, indices.dtype)
        return
    dtype = form.facts.dtype(form.input(1))
    if dtype is None or (size is None and axis < 0):
        raise NoOlderFormError("an index cannot count from the end there, and too little is known of it")
    form.further_edits.append(partial(_count_from_the_front, form.draft, form.node, axis, size, dtype))


def _count_from_the_front(draft: Draft, gather: ir.Node, axis: int, size: int | None, dtype: str) -> None:
    """Adds the axis's size to each negative index. Less compares only floats at the oldest opsets."""
    add, (data, indices), code = partial(draft.add_before, gather), gather.inputs, DTYPES[dtype].code
    if size is None:
        length = add("Gather", add("Shape", data), draft.constant_for(gather, np.array(axis, np.int64)))
        length = length if dtype == "int64" else add("Cast", length, to=code)
    else:
        length = draft.constant_for(gather, np.array(size, dtype))
    zero = draft.constant_for(gather, np.array(0, np.float32))
    is_negative = add("Less", add("Cast", indices, to=DTYPES["float32"].code), zero)
    gather.replace_input_with(1, add("Add", indices, add("Mul", add("Cast", is_negative, to=code), length)))


def _may_be_negative(form: OlderForm, value: ir.Value | None) -> bool:
    while value is not None:
        if (tensor := stored_tensor(value)) is not None:
            return bool((form.draft.weights.array(tensor) < 0).any())
        if (form.facts.dtype(value) or "").startswith(("uint", "bool")):
            return False
        node = value.producer()
        if node is None or not is_standard(node):
            break
        if node.op_type in _NEVER_NEGATIVE or (node.op_type == "TopK" and value.index() == 1):
            return False
        is_widened = node.op_type == "Cast" and form.facts.dtype(value) in ("int32", "int64")
        if not is_widened and node.op_type not in _MOVING_THE_FIRST_INPUT:
            break
        value = node.inputs[0]
    return True


@_since(11, "OneHot")
def _negative_classes(form: OlderForm) -> None:
    if _may_be_negative(form, form.input(0)):
        raise NoOlderFormError("a negative index selects no class there")


@_since(11, "ConvTranspose")
def derived_padding(form: OlderForm) -> None:
    """The odd unit of padding changed sides, so the pads are written out."""
    auto_pad, wanted = form.get("auto_pad", "NOTSET"), form.get("output_shape")
    if not wanted and not auto_pad.startswith("SAME"):
        return
    count, totals = (form.rank(1) or 2) - 2, []
    for axis in range(count):
        kernel, size = form.size(axis + 2, slot=1), form.size(axis + 2) if wanted else 1
        if kernel is None or size is None:
            break
        stride, dilation = (form.get(name, [1] * count)[axis] for name in ("strides", "dilations"))
        full = (
            stride * (size - 1) + form.get("output_padding", [0] * count)[axis] + (kernel - 1) * dilation + 1
        )
        totals.append(full - (wanted[axis - count] if wanted else size * stride))
    if len(totals) < count or not totals:
        raise NoOlderFormError("it derives other pads from the output's shape there")
    if min(totals) < 0:  # The output is longer than the windows reach, at its end.
        extra = np.array(form.get("output_padding", [0] * count)) - np.minimum(totals, 0)
        if not wanted or (extra >= form.get("strides", [1] * count)).any():
            raise NoOlderFormError("it derives other pads from the output's shape there")
        form.set("output_padding", extra.tolist())
    form.set("pads", split_pads([max(total, 0) for total in totals], auto_pad))
    for name in ("auto_pad", "output_shape"):
        form.attributes.pop(name, None)


def split_pads(totals: list[int], auto_pad: str) -> list[int]:
    """Returns the pads at the start and at the end of each axis, given their sums."""
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if auto_pad == "SAME_UPPER" else larger + smaller


@_since(11, "Resize")
def _sampling(form: OlderForm) -> None:
    raise NoOlderFormError("it samples in one fixed way there")


@_since(13, "Resize")
def _optional_scales(form: OlderForm) -> None:
    form.inputs += [None] * (3 - len(form.inputs))
    form.new_inputs |= {slot: np.zeros(0, np.float32) for slot in (1, 2) if form.inputs[slot] is None}


@_since(13, "Hardmax LogSoftmax Softmax")
def _single_axis(form: OlderForm) -> None:
    axis, rank = form.get("axis", -1), form.rank()
    if axis != -1 and (rank is None or axis != rank - 1):
        raise NoOlderFormError("it spans its axis and all later ones there")
    form.set("axis", axis if rank is None else rank - 1)


@_since(13, "DequantizeLinear QuantizeLinear")
def _scales_by_channel(form: OlderForm) -> None:
    if form.rank(1) and form.size(0, slot=1) != 1:
        raise NoOlderFormError("it has one scale for the whole tensor there")


@_since(14, "Reshape")
def _allowzero(form: OlderForm) -> None:
    data, shape = form.input(0), form.input(1)
    if not form.get("allowzero") or data is None or shape is None:
        return
    del form.attributes["allowzero"]
    constant = form.constant(1)
    sizes = form.facts.value(shape).value if constant is None else constant.tolist()
    is_never_empty = any(
        (fixed := form.facts.fixed_shape(value)) is not None and 0 not in fixed
        for value in (data, form.node.outputs[0])
    )
    # With allowzero, the specification forbids a 0 beside a -1.
    if is_never_empty or (sizes and -1 in sizes) or (constant is not None and constant.all()):
        return
    result = form.node.outputs[0]
    if sizes and all(
        form.facts.fixed_size(result, axis) or form.facts.has_same_size(data, result, axis)
        for axis in range(len(sizes))
    ):
        return  # Each size that can be 0 is the one that would be copied.
    are_sizes = sizes is not None and all(isinstance(size, int) for size in sizes)
    rewrite = Rewrite(("Reshape", "Slice"), "", always, partial(_reshape_to_empty, may_infer=not are_sizes))
    raise NoOlderFormError("a size of 0 copies the input's size there, which breaks an empty tensor", rewrite)


def _reshape_to_empty(site: Site, may_infer: bool) -> Tensor:
    """Gives the data an empty axis wherever the shape has a 0, so that copying that size is right."""
    data, shape = site.inputs
    rank = shape.size(0)
    padded = site.op("Reshape", data, [1] * rank + [-1])
    ends = site.op("Abs", shape) if may_infer else shape
    return site.op("Reshape", site.op("Slice", padded, starts=[0] * rank, ends=ends), shape)


@_since(15, "Shape")
def _some_axes(form: OlderForm) -> None:
    if form.get("start") or "end" in form.attributes:
        raise NoOlderFormError(
            "it has no start or end there", Rewrite(("Shape", "Slice"), "", always, _sliced_shape)
        )


def _sliced_shape(site: Site) -> Tensor:
    shape = site.op("Shape", site.inputs[0])
    return site.op("Slice", shape, starts=[site.setting("start")], ends=[site.setting("end", _END)])


@_since(16, "RoiAlign")
def _pixel_shift(form: OlderForm) -> None:
    if form.get("coordinate_transformation_mode") != "output_half_pixel":
        raise NoOlderFormError("it does not shift by half a pixel there")
    del form.attributes["coordinate_transformation_mode"]


@_since(18, "ScatterElements ScatterND")
def _extreme_reductions(form: OlderForm) -> None:
    if form.get("reduction") in ("max", "min"):
        raise NoOlderFormError(f"it has no reduction {form.get('reduction')} there")


@_since(18, "Split")
def _uneven_parts(form: OlderForm) -> None:
    if form.attributes.pop("num_outputs", None) is None:
        return
    size, count = form.size(form.get("axis", 0)), len(form.node.outputs)
    if size is None:
        raise NoOlderFormError("its axis must divide evenly there, and that size is dynamic")
    if size % count:
        length = math.ceil(size / count)
        lengths = [length] * (count - 1) + [size - length * (count - 1)]
        if form.opset < 13:
            form.set("split", lengths)
        else:
            form.new_inputs[1] = np.array(lengths, np.int64)


@_since(19, "Pad")
def _wrapping(form: OlderForm) -> None:
    if form.get("mode") == "wrap":
        raise NoOlderFormError(
            "it has no mode wrap there", Rewrite(("Slice", "Concat"), "", always, _wrapped)
        )


def _wrapped(site: Site) -> Tensor:
    x = result = site.inputs[0]
    axes, pads = site.setting("axes") or range(x.rank), site.setting("pads")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        require(min(before, after) >= 0 and (max(before, after) <= 1 or max(before, after) <= x.size(axis)))
        head = [site.op("Slice", result, starts=[-before], ends=[_END], axes=[axis])] if before else []
        tail = [site.op("Slice", result, starts=[0], ends=[after], axes=[axis])] if after else []
        if head or tail:
            result = site.op("Concat", *head, result, *tail, axis=axis)
    return result


@_since(19, "Resize")
def _symmetric_pixels(form: OlderForm) -> None:
    """It equals half_pixel where the output's size was not rounded."""
    if form.get("coordinate_transformation_mode") != "half_pixel_symmetric":
        return
    scales = form.constant(2)
    if form.input(3):
        is_whole = form.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    else:
        is_whole = scales is not None and all(
            (scale * (form.size(axis) or 1)).is_integer()
            for axis, scale in zip(form.get("axes", range(scales.size)), scales.tolist(), strict=True)
        )
    if not is_whole:
        raise NoOlderFormError("it has no half_pixel_symmetric there")
    form.set("coordinate_transformation_mode", "half_pixel")


@_since(20, "DFT")
def _default_axis(form: OlderForm) -> None:
    form.set("axis", -2)  # The default was 1. An axis that is given replaces it.


@_since(20, "GridSample")
def _any_rank(form: OlderForm) -> None:
    if form.rank() != 4:
        raise NoOlderFormError("it takes only images there")
    if "mode" in form.attributes:
        form.set("mode", _OLD_GRID_MODES[form.get("mode")])


@_since(21, "GroupNormalization")
def _scale_by_channel(form: OlderForm) -> None:
    raise NoOlderFormError("its scale is by group there")


@_since(22, "AveragePool LpPool MaxPool")
def windows_in_the_padding(form: OlderForm) -> None:
    """With ceil_mode, a last window that starts beyond the input used to count. This writes pads that have none."""
    if not form.get("ceil_mode") or form.get("auto_pad", "NOTSET") != "NOTSET":
        return
    count = len(form.get("kernel_shape"))
    strides, dilations = (np.array(form.get(name, [1] * count)) for name in ("strides", "dilations"))
    spans = (np.array(form.get("kernel_shape")) - 1) * dilations + 1
    before, after = np.array(form.get("pads", [0] * 2 * count)).reshape(2, count)
    if (after + strides <= spans).all():
        return
    fixed = [form.size(axis + 2) for axis in range(count)]
    if None not in fixed:
        ends = np.array(fixed) + before
        room = ends + after - spans
        last = np.minimum(-(-room // strides), (ends - 1) // strides)
        if (last == -(-room // strides)).all():
            return
        if (last == room // strides).all():
            form.set("ceil_mode", 0)
            return
    if form.get("count_include_pad"):
        if before.any() or after.any():
            raise NoOlderFormError("with ceil_mode, a window that starts in the padding counts there")
        form.set("count_include_pad", 0)
    if (strides <= spans).all():
        after = np.minimum(after, spans - strides)
    else:
        after = np.minimum(after + strides - 1, spans - 1)
        form.set("ceil_mode", 0)
    form.set("pads", [*before.tolist(), *after.tolist()])


@_since(28, "Mod")
def _floored_floats(form: OlderForm) -> None:
    if not form.get("fmod") and "float" in (form.facts.dtype(form.input(0)) or ""):
        raise NoOlderFormError("it needs fmod=1 for floats there")


@_since(29, "Gemm")
def _batches(form: OlderForm) -> None:
    if form.rank() != 2:
        raise NoOlderFormError("it takes only matrices there")


@_since(29, "HammingWindow")
def _coefficients(form: OlderForm) -> None:
    for name, old in (("alpha", 25 / 46), ("beta", 21 / 46)):
        if form.get(name) != float(np.float32(old)):
            raise NoOlderFormError("it has other coefficients there")
        del form.attributes[name]
