"""Rewrites of elementwise arithmetic and reductions."""

import math

from onnxray.report.compatibility import OperatorUse
from onnxray.targets.rewrites.table import (
    Site,
    Tensor,
    has_constant_second_input,
    of_floats,
    require,
    rewrite,
)

_LARGEST_EXPONENT = 8


def _is_signed(use: OperatorUse) -> bool:
    return not (use.types.get("T") or "").startswith("uint")


@rewrite("Abs", "Max Mul", "Write it as Max(x, -1 * x).", when=_is_signed)
def absolute(site: Site) -> Tensor:
    return site.op("Max", site.inputs[0], site.op("Mul", site.inputs[0], -1))


@rewrite("Neg", "Mul", "Write it as a Mul by -1.")
def negative(site: Site) -> Tensor:
    return site.op("Mul", site.inputs[0], -1)


@rewrite("Sub", "Add Mul", "Write it as Add(a, -1 * b).", when=_is_signed)
def difference(site: Site) -> Tensor:
    return site.op("Add", site.inputs[0], site.op("Mul", site.inputs[1], -1))


@rewrite("Reciprocal", "Div", "Write it as Div(1, x).")
def reciprocal(site: Site) -> Tensor:
    return site.op("Div", 1, site.inputs[0])


@rewrite(
    "Pow",
    "Mul",
    "Write it with Mul, if the exponent is a small whole number.",
    when=has_constant_second_input,
)
def power(site: Site) -> Tensor:
    x, exponents = site.inputs
    require(math.prod(exponents.shape) == 1 and (exponents.rank == 0 or exponents.rank <= x.rank))
    (exponent,) = exponents.numbers()
    if abs(exponent) == 0.5:
        result = site.op("Sqrt", x)
    else:
        require(abs(exponent) in range(1, _LARGEST_EXPONENT + 1))
        result = x
        for _ in range(int(abs(exponent)) - 1):
            result = site.op("Mul", result, x)
    require(exponent > 0 or "float" in x.dtype)
    return result if exponent > 0 else site.op("Div", 1, result)


@rewrite("IsNaN", "Equal Not", "Write it as Not(Equal(x, x)).")
def is_nan(site: Site) -> Tensor:
    return site.op("Not", site.op("Equal", site.inputs[0], site.inputs[0]))


@rewrite("Sum", "Add", "Write it as a chain of Add.")
def total(site: Site) -> Tensor:
    result = site.inputs[0]
    for term in site.inputs[1:]:
        result = site.op("Add", result, term)
    return result


@rewrite("Mean", "Add Mul")
def mean(site: Site) -> Tensor:
    return site.op("Mul", total(site), 1 / len(site.inputs))


def _reduced(site: Site, op_type: str, x: Tensor) -> Tensor:
    """Reduces over the node's own axes."""
    axes = site.setting("axes")
    require(axes or not site.setting("noop_with_empty_axes", 0))
    return site.op(op_type, x, axes=axes or None, keepdims=site.setting("keepdims"))


def _reduced_count(site: Site) -> int:
    x = site.inputs[0]
    count = math.prod(x.size(axis) for axis in site.setting("axes") or range(x.rank))
    require(count)
    return count


@rewrite("ReduceL2", "Mul ReduceSum Sqrt", when=of_floats)
def l2_norm(site: Site) -> Tensor:
    x = site.inputs[0]
    return site.op("Sqrt", _reduced(site, "ReduceSum", site.op("Mul", x, x)))


@rewrite(
    "ReduceSum", "ReduceMean Mul", "Write it as a ReduceMean times the number of elements.", when=of_floats
)
def sum_by_mean(site: Site) -> Tensor:
    return site.op("Mul", _reduced(site, "ReduceMean", site.inputs[0]), _reduced_count(site))


@rewrite(
    "ReduceMean",
    "ReduceSum Mul",
    "Write it as a ReduceSum divided by the number of elements.",
    when=of_floats,
)
def mean_by_sum(site: Site) -> Tensor:
    return site.op("Mul", _reduced(site, "ReduceSum", site.inputs[0]), 1 / _reduced_count(site))


@rewrite("GlobalAveragePool", "AveragePool", "Write it as an AveragePool whose window is the whole input.")
def pool_by_window(site: Site) -> Tensor:
    x = site.inputs[0]
    return site.op("AveragePool", x, kernel_shape=[x.size(axis) for axis in range(2, x.rank)])


@rewrite("GlobalAveragePool", "ReduceMean", "Write it as a ReduceMean over the spatial axes.")
def pool_by_mean(site: Site) -> Tensor:
    return site.op("ReduceMean", site.inputs[0], axes=list(range(2, site.inputs[0].rank)))


@rewrite("GlobalMaxPool", "ReduceMax", "Write it as a ReduceMax over the spatial axes.")
def pool_by_max(site: Site) -> Tensor:
    return site.op("ReduceMax", site.inputs[0], axes=list(range(2, site.inputs[0].rank)))
