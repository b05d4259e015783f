"""The exact ways to write a node otherwise, for an engine that has its operator and still gets it wrong.

A target's own rewrites avoid an operator. These also keep it, and only spell out what the engine misreads.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxray.fixing.draft.graphs import standard_schema
from onnxray.fixing.targeting import revisions
from onnxray.fixing.targeting.revisions import OlderForm, Restate
from onnxray.fixing.targeting.rewriting import Rewriter
from onnxray.report.compatibility import OperatorUse
from onnxray.targets.rewrites import REWRITES, Rewrite
from onnxray.targets.rewrites.normalization import by_channel, standardized
from onnxray.targets.rewrites.table import (
    Replacement,
    Site,
    Tensor,
    always,
    cast,
    of_floats,
    require,
    reshape,
)
from onnxray.targets.spec import short_name

Form = Callable[[Rewriter, ir.Node], bool]  # Returns whether it changed the node.

_LARGEST_WINDOW = 64
_END = 2**31 - 1


def forms_of(use: OperatorUse) -> Iterator[tuple[object, Form]]:
    """Yields each form with a key that tells it from the others, the smallest change first."""
    op_type = short_name(use.operator)
    for operators, text, restate in _RESTATEMENTS:
        if op_type in operators.split():
            yield restate, partial(Rewriter.restate, restate=restate, text=text)
    if "float16" in use.types.values() and op_type != "Cast":
        yield "float32", partial(Rewriter.compute_in, old="float16", new="float32")
    for rewrite in (*REWRITES.get(op_type, ()), *_rewrites(op_type)):
        if rewrite.replacement and rewrite.applies(use) and not (rewrite.approximates or rewrite.is_costly):
            yield rewrite.needs, partial(Rewriter.apply, rewrite=rewrite)
    yield "body", Rewriter.expand


# One node, with other attributes or inputs.


def _swapped_operands(form: OlderForm) -> None:
    form.inputs.reverse()


def _every_axis(form: OlderForm) -> None:
    axes, rank = form.constant(1) if form.input(1) else np.array(form.get("axes", [])), form.rank()
    if axes is None or axes.size or not rank or form.get("noop_with_empty_axes"):
        return
    schema = standard_schema(form.node, form.opset)
    if schema and "axes" in schema.attributes:
        form.set("axes", list(range(rank)))
    else:
        form.new_inputs[1] = np.arange(rank, dtype=np.int64)


def _explicit_pads(form: OlderForm) -> None:
    auto_pad, count = form.get("auto_pad", "NOTSET"), (form.rank() or 2) - 2
    if auto_pad == "NOTSET" or not count or form.get("ceil_mode"):
        return
    kernel = form.get("kernel_shape") or [form.size(axis + 2, slot=1) for axis in range(count)]
    strides, dilations = (form.get(name, [1] * count) for name in ("strides", "dilations"))
    totals = [0] * count
    for axis in range(count) if auto_pad != "VALID" else ():
        size = form.size(axis + 2) if strides[axis] > 1 else 1
        if size is None or kernel[axis] is None:
            return
        totals[axis] = max((kernel[axis] - 1) * dilations[axis] - (size - 1) % strides[axis], 0)
    form.set("pads", revisions.split_pads(totals, auto_pad))
    del form.attributes["auto_pad"]


def _every_output(form: OlderForm) -> None:
    """MNN counts only the outputs that have names."""
    for value in form.node.outputs[:-1]:
        if not value.name:
            form.further_edits.append(
                partial(setattr, value, "name", form.draft.unique_name(f"{form.node.name}_unused"))
            )


def _never_constant(form: OlderForm) -> None:
    """MNN divides by the input's range. This parts one element of each row from the others, by a rounding error."""
    node, draft, rank = form.node, form.draft, form.rank()
    if not rank or (width := form.size(rank - 1) or 0) < 2:
        return
    first = np.eye(1, width, dtype=np.float32)[0]

    def add_nodes() -> None:
        scaled = draft.add_before(node, "Mul", node.inputs[0], draft.constant_for(node, 1 - first * 1e-6))
        node.replace_input_with(
            0, draft.add_before(node, "Add", scaled, draft.constant_for(node, first * 1e-30))
        )

    form.further_edits.append(add_nodes)


_PADS = "Wrote out the pads of {}."
_RESTATEMENTS: list[tuple[str, str, Restate]] = [
    ("Add And Equal Max Min Mul Or Sum Xor", "Swapped the operands of {}.", _swapped_operands),
    (revisions.REDUCTIONS, "Listed the axes of {} over all axes.", _every_axis),
    (revisions.WITH_AXES, "Counted the axes of {} from the front.", revisions.negative_axes),
    ("Gather", "Counted the indices of {} from the front.", revisions.negative_indices),
    ("AveragePool Conv LpPool MaxPool", _PADS, _explicit_pads),
    ("AveragePool LpPool MaxPool", _PADS, revisions.windows_in_the_padding),
    ("GRU LSTM RNN", "Named the unused outputs of {}.", _every_output),
    ("DynamicQuantizeLinear", "Kept the range of {} above 0.", _never_constant),
    ("ConvTranspose", _PADS, revisions.derived_padding),
]


# Several nodes.


def _rewrites(op_type: str) -> Iterator[Rewrite]:
    def of(needs: str, replacement: Replacement) -> Rewrite:
        return Rewrite(tuple(needs.split()), "", of_floats, replacement)

    if op_type == "MaxPool":
        yield of("Slice Max", _max_pool)
    elif op_type == "AveragePool":
        yield of("Slice Add Mul", _average_pool)
    elif op_type == "Resize":
        yield of("Gather Mul Add", _resize)
    elif op_type == "Mod":
        yield of("Abs Mod Sign Mul", _truncated_remainder)
    elif op_type == "Shrink":
        yield of("Greater Add Where", _shrink)
    elif op_type == "BatchNormalization":
        yield of("ReduceMean Sub Mul Add Sqrt Div", _by_the_batchs_statistics)
    elif op_type in revisions.REDUCTIONS.split():
        yield Rewrite((op_type, "Reshape"), "", always, partial(_keeping_axes, op_type=op_type))
    elif op_type in ("Add", "Div", "Max", "Min", "Mul", "Pow", "Sub"):
        if op_type == "Pow":
            yield of("Sign Abs Sub Add Pow Mul", _power_without_zeros)
        yield of(f"Reshape {op_type}", partial(_as_rows, op_type=op_type))


def _window_elements(site: Site, padding: float | None) -> list[Tensor]:
    """Returns, for each place in a pool's window, the tensor of that element of every window."""
    x, kernel = site.inputs[0], site.setting("kernel_shape")
    count = len(kernel)
    require(site.setting("auto_pad") in ("NOTSET", "VALID") and not site.setting("ceil_mode", 0))
    require(math.prod(kernel) <= _LARGEST_WINDOW)
    strides, dilations = (site.setting(name) or [1] * count for name in ("strides", "dilations"))
    if any(pads := site.setting("pads") or ()):
        require(padding is not None and site.opset >= 11)
        x = site.op("Pad", x, [0, 0, *pads[:count], 0, 0, *pads[count:]], padding)
    return [
        site.op(
            "Slice",
            x,
            starts=[at * gap for at, gap in zip(place, dilations, strict=True)],
            ends=[
                (at + 1 - size) * gap or _END for at, size, gap in zip(place, kernel, dilations, strict=True)
            ],
            axes=list(range(2, count + 2)),
            steps=strides if max(strides) > 1 else None,
        )
        for place in itertools.product(*map(range, kernel))
    ]


def _max_pool(site: Site) -> Tensor:
    result, *others = _window_elements(site, -math.inf)
    for other in others:
        result = site.op("Max", result, other)
    return result


def _average_pool(site: Site) -> Tensor:
    """Scales each term first, since their sum can overflow."""
    elements = _window_elements(site, 0.0 if site.setting("count_include_pad", 0) else None)
    result, *others = (site.op("Mul", each, 1 / len(elements)) for each in elements)
    for other in others:
        result = site.op("Add", result, other)
    return result


_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(site: Site) -> Tensor:
    """Picks the source's elements at positions that are worked out beforehand, one axis at a time."""
    x = result = site.inputs[0]
    require(site.opset >= 11 and site.setting("mode") in ("nearest", "linear"))
    require(not site.setting("antialias", 0) and not site.setting("axes"))
    require(site.setting("keep_aspect_ratio_policy", "stretch") == "stretch")
    scales, sizes = site.setting("scales"), site.setting("sizes")
    for axis in range(x.rank):
        if scales and scales[axis] == 1:
            continue
        old, new = x.size(axis), sizes[axis] if sizes else site.outputs[0].size(axis)
        if not scales and old == new:
            continue
        positions = _source_positions(site, old, new, scales[axis] if scales else new / old).clip(0, old - 1)
        if site.setting("mode") == "nearest":
            result = _picked(site, result, axis, _ROUNDINGS[site.setting("nearest_mode")](positions))
            continue
        shares, shape = positions % 1, [new] + [1] * (x.rank - axis - 1)
        terms = [
            site.op(
                "Mul", _picked(site, result, axis, picks), site.constant(weights.tolist(), x.dtype, shape)
            )
            for picks, weights in ((np.floor(positions), 1 - shares), (np.ceil(positions), shares))
        ]
        result = site.op("Add", *terms)
    return result


def _source_positions(site: Site, old: int, new: int, scale: float) -> np.typing.NDArray[np.floating]:
    """Computes in float32, as ONNX Runtime does, so that a position on a boundary falls on the same side."""
    mode, places = site.setting("coordinate_transformation_mode"), np.arange(new, dtype=np.float32)
    if mode == "asymmetric":
        return places / np.float32(scale)
    if mode == "align_corners":
        return places * (old - 1) / max(new - 1, 1)
    require(mode in ("half_pixel", "pytorch_half_pixel"))
    return places if mode == "pytorch_half_pixel" and new == 1 else (places + 0.5) / np.float32(scale) - 0.5


def _picked(site: Site, x: Tensor, axis: int, positions: np.typing.NDArray[np.floating]) -> Tensor:
    return site.op("Gather", x, [int(each) for each in positions], axis=axis)


def _truncated_remainder(site: Site) -> Tensor:
    """Every kind of remainder agrees on positive operands."""
    require(site.setting("fmod"))
    remainder = site.op("Mod", *(site.op("Abs", each) for each in site.inputs), fmod=1)
    return site.op("Mul", remainder, site.op("Sign", site.inputs[0]))


def _power_without_zeros(site: Site) -> Tensor:
    """An engine that computes exp(y log x) has no answer for a base of 0, so that becomes 1 meanwhile."""
    base, exponent = site.inputs
    require(exponent.is_finite and min(exponent.numbers(), default=0) > 0)
    is_nonzero = site.op("Abs", site.op("Sign", base))
    power = site.op("Pow", site.op("Add", base, site.op("Sub", 1, is_nonzero)), exponent)
    return site.op("Mul", power, is_nonzero)


def _shrink(site: Site) -> Tensor:
    x, limit, bias = site.inputs[0], site.setting("lambd"), site.setting("bias")
    zero = site.constant([0], x.dtype, [])
    above = site.op("Where", site.op("Greater", x, limit), site.op("Add", x, -bias), zero)
    return site.op("Where", site.op("Greater", -limit, x), site.op("Add", x, bias), above)


def _by_the_batchs_statistics(site: Site) -> Tensor:
    require(site.setting("training_mode", 0))
    x, scale, bias = site.inputs[:3]
    standard, _, _ = standardized(site, x, [0, *range(2, x.rank)], site.setting("epsilon"))
    return by_channel(site, standard, x.rank, scale, bias)


def _keeping_axes(site: Site, op_type: str) -> Tensor:
    require(not site.setting("keepdims") and site.setting("axes") and 0 not in site.outputs[0].shape)
    reduced = site.op(op_type, site.inputs[0], axes=site.setting("axes"), keepdims=1)
    return reshape(site, reduced, site.outputs[0].shape)


def _as_rows(site: Site, op_type: str) -> Tensor:
    """OpenCV holds some vectors as columns and others as rows, and broadcasts the two to a matrix."""
    require(all(each.rank == 1 for each in site.inputs) and site.inputs[0].has_fixed_shape)
    result, *others = (reshape(site, cast(site, each, site.inputs[0].dtype), [1, -1]) for each in site.inputs)
    for other in others:
        result = site.op(op_type, result, other)
    return reshape(site, result, [-1])
