"""The attributes that exporters get wrong, and their usual values. To add an operator, add it to `_FAMILIES`.

A value belongs here only if some framework uses it. Every further one costs time, and may fit by coincidence.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

# Attributes to set together, by name. None removes one.
Settings = dict[str, Any]

# The attributes that later opsets made inputs: the first such opset, and the input's position.
_REDUCTIONS = [f"Reduce{kind}" for kind in "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare".split()]
INPUT_FORMS: dict[str, dict[str, tuple[int, int]]] = {
    **{op_type: {"axes": (13 if op_type == "ReduceSum" else 18, 1)} for op_type in _REDUCTIONS},
    "Clip": {"min": (11, 1), "max": (11, 2)},
    "CumSum": {"axis": (11, 1)},
    "Pad": {"pads": (11, 1), "value": (11, 2)},
    "Trilu": {"k": (14, 1)},
}
_EPSILONS = (1e-5, 1e-6, 1e-12, 1e-3)
_COORDINATES = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")


@dataclass(frozen=True)
class Call:
    """What a family needs to know of a node."""

    op_type: str
    opset: int
    settings: (
        Settings  # Its attributes with their defaults, and the constant inputs that stand for attributes.
    )
    shape: Sequence[int | str | None] | None  # Of its first input.
    kernel: Sequence[int]

    @property
    def rank(self) -> int:
        return len(self.shape or ())


Family = Callable[[Call], Iterable[Settings]]


def usual_settings(call: Call) -> Iterator[Settings]:
    """Yields the usual settings of the call's operator, the commonest first. Its own may be among them."""
    for family in _FAMILIES.get(call.op_type, ()):
        yield from family(call)


def has_usual_settings(op_type: str) -> bool:
    return op_type in _FAMILIES


def _any_of(**values: Sequence[Any]) -> Family:
    """Returns the family of all combinations of these values, for those attributes that the call has."""

    def family(call: Call) -> Iterator[Settings]:
        names = [name for name in values if name in call.settings]
        for chosen in itertools.product(*(values[name] for name in names)):
            yield dict(zip(names, chosen, strict=True))

    return family


def _resize(call: Call) -> Iterator[Settings]:
    if "coordinate_transformation_mode" not in call.settings:
        yield from _any_of(mode=("nearest", "linear"))(call)
        return
    roundings = ("floor", "round_prefer_floor", "round_prefer_ceil", "ceil")
    for mode, further in (
        ("linear", {"antialias": (0, 1)}),
        ("nearest", {"nearest_mode": roundings, "antialias": (0,)}),
        ("cubic", {"cubic_coeff_a": (-0.75, -0.5), "antialias": (0, 1)}),
    ):
        yield from _any_of(mode=(mode,), coordinate_transformation_mode=_COORDINATES, **further)(call)


def _grid_sample(call: Call) -> Iterable[Settings]:
    modes = ("linear", "nearest", "cubic") if call.opset >= 20 else ("bilinear", "nearest", "bicubic")
    return _any_of(mode=modes, align_corners=(0, 1), padding_mode=("zeros", "border", "reflection"))(call)


def _window_pads(call: Call) -> Iterator[Settings]:
    """Yields PyTorch's padding, TensorFlow's, none, and for one axis a causal one."""
    ones = [1] * len(call.kernel)
    strides, dilations = (call.settings.get(name) or ones for name in ("strides", "dilations"))
    spans = [(size - 1) * step for size, step in zip(call.kernel, dilations, strict=False)]
    if not any(spans):
        return
    strided = [max(span + 1 - stride, 0) for span, stride in zip(spans, strides, strict=False)]
    choices = [
        [span // 2 for span in spans] * 2,
        *([each // 2 for each in total] + [each - each // 2 for each in total] for total in (spans, strided)),
        [0] * 2 * len(spans),
        *([[spans[0], 0]] if len(spans) == 1 else []),
    ]
    for pads in choices:
        yield {"auto_pad": "NOTSET", "pads": pads}
    if strided != spans:
        yield {"auto_pad": "SAME_UPPER", "pads": None}


def _pad(call: Call) -> Iterator[Settings]:
    yield from _any_of(mode=("constant", "reflect", "edge", *(["wrap"] if call.opset >= 19 else [])))(call)
    if call.settings.get("value"):
        yield {"value": 0.0}
    pads = call.settings.get("pads") or []
    begins, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if len(begins) > 1:  # PyTorch lists the last axis first, and each axis's ends together.
        yield {"pads": [*begins[:-2], *begins[:-3:-1], *ends[:-2], *ends[:-3:-1]]}
        yield {"pads": [*begins[:-2], begins[-2], ends[-2], *ends[:-2], begins[-1], ends[-1]]}
    if pads:
        yield {"pads": [*ends, *begins]}


def _axis(call: Call) -> Iterator[Settings]:
    own = call.settings.get("axis")
    if isinstance(own, int):
        for axis in reversed(range(call.rank)):
            if axis != own % call.rank:
                yield {"axis": -1 if axis == call.rank - 1 and call.opset >= 11 else axis}


def _axes(call: Call) -> Iterator[Settings]:
    own = call.settings.get("axes")
    if own and 0 < call.rank <= 6:
        for axes in itertools.combinations(reversed(range(call.rank)), len(own)):
            if set(axes) != {axis % call.rank for axis in own}:
                yield {
                    "axes": sorted(
                        -1 if each == call.rank - 1 and call.opset >= 11 else each for each in axes
                    )
                }


def _permutation(call: Call) -> Iterator[Settings]:
    """Yields the inverse, as between NCHW and NHWC, and the last two axes exchanged if their sizes would hide that."""
    own = call.settings.get("perm") or []
    if call.shape and call.rank > 1 and sorted(own) == list(range(call.rank)):
        yield {"perm": [own.index(axis) for axis in range(call.rank)]}
        if call.shape[own[-1]] == call.shape[own[-2]]:
            yield {"perm": [*own[:-2], own[-1], own[-2]]}


def _clip(call: Call) -> Iterator[Settings]:
    """No bound at all is a rival of every bound, so that one which the samples never reach is not guessed."""
    for low in (call.settings.get("min"), 0.0, -1.0, None):
        for high in (call.settings.get("max"), 6.0, 1.0, None):
            yield {"min": low, "max": high}


_EPSILON = _any_of(epsilon=_EPSILONS)
_FAMILIES: dict[str, Sequence[Family]] = {
    "Resize": [_resize],
    "Upsample": [_resize],
    "GridSample": [_grid_sample],
    "RoiAlign": [
        _any_of(coordinate_transformation_mode=("half_pixel", "output_half_pixel"), sampling_ratio=(0, 2))
    ],
    "DepthToSpace": [_any_of(mode=("DCR", "CRD"))],
    "Conv": [_window_pads],
    "ConvTranspose": [_window_pads],
    "MaxPool": [_any_of(ceil_mode=(0, 1)), _window_pads],
    "AveragePool": [_any_of(ceil_mode=(0, 1), count_include_pad=(0, 1)), _window_pads],
    "Pad": [_pad],
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "Concat", "Split"), (_axis,)),
    **dict.fromkeys(("ArgMax", "ArgMin"), (_axis, _any_of(select_last_index=(0, 1)))),
    **dict.fromkeys(_REDUCTIONS, (_axes, _any_of(keepdims=(0, 1)))),
    "LpNormalization": [_axis, _any_of(p=(1, 2))],
    "TopK": [_axis, _any_of(largest=(0, 1))],
    "CumSum": [_axis, _any_of(exclusive=(0, 1), reverse=(0, 1))],
    "Trilu": [_any_of(upper=(0, 1), k=(0, 1, -1))],
    "Transpose": [_permutation],
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "GroupNormalization"), (_EPSILON,)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), (_EPSILON, _axis)),
    "Add": [_EPSILON],  # In a normalization that is written out.
    "LeakyRelu": [_any_of(alpha=(0.01, 0.1, 0.2, 0.3))],
    **dict.fromkeys(("Elu", "Celu"), (_any_of(alpha=(1.0, 0.1)),)),
    "HardSigmoid": [_any_of(alpha=(1 / 6, 0.2))],
    "Gelu": [_any_of(approximate=("none", "tanh"))],
    "Clip": [_clip],
    "Gemm": [_any_of(transB=(0, 1)), _any_of(alpha=(1.0,), beta=(1.0,))],
    "GRU": [_any_of(linear_before_reset=(0, 1))],
    "Mod": [_any_of(fmod=(0, 1))],
    "NonMaxSuppression": [_any_of(center_point_box=(0, 1))],
}
