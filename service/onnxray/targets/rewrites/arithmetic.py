"""Rewrites of elementwise arithmetic and reductions."""

import math

from onnxray.report.compatibility import OperatorUse
from onnxray.report.dtypes import LARGEST_FLOAT
from onnxray.targets.rewrites.table import (
    Site,
    Tensor,
    cast,
    has_constant_second_input,
    of_floats,
    require,
    rewrite,
    widened,
)

_LARGEST_EXPONENT = 8


def _is_signed(use: OperatorUse) -> bool:
    return not (use.types.get("T") or "").startswith("uint")


@rewrite("Abs", "Max Mul", "Write it as Max(x, -1 * x).", when=_is_signed)
def absolute(site: Site) -> Tensor:
    return site.op("Max", site.inputs[0], site.op("Mul", site.inputs[0], -1))


@rewrite("Abs", "Relu Mul Add", "Write it as Relu(x) + Relu(-1 * x).", when=of_floats)
def absolute_by_relu(site: Site) -> Tensor:
    x = site.inputs[0]
    return site.op("Add", site.op("Relu", x), site.op("Relu", site.op("Mul", x, -1)))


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
    require(exponent > 0 or "float" in x.dtype)
    if abs(exponent) == 0.5:
        root = site.op("Sqrt", x)
        return root if exponent > 0 else site.op("Div", 1, root)
    require(abs(exponent) in range(1, _LARGEST_EXPONENT + 1))
    # Dividing last would overflow on the way to a small result.
    result = base = x if exponent > 0 else site.op("Div", 1, x)
    for _ in range(int(abs(exponent)) - 1):
        result = site.op("Mul", result, base)
    return result


@rewrite("IsNaN", "Equal Not", "Write it as Not(Equal(x, x)).")
def is_nan(site: Site) -> Tensor:
    return site.op("Not", site.op("Equal", site.inputs[0], site.inputs[0]))


@rewrite("Sum", "Add", "Write it as a chain of Add.")
def total(site: Site) -> Tensor:
    return _added(site, site.inputs)


@rewrite("Mean", "Add Mul")
def mean(site: Site) -> Tensor:
    """Scales each term first, since their sum can overflow."""
    return _added(site, [site.op("Mul", term, 1 / len(site.inputs)) for term in site.inputs])


def _added(site: Site, terms: list[Tensor]) -> Tensor:
    result = terms[0]
    for term in terms[1:]:
        result = site.op("Add", result, term)
    return result


def _reduced(site: Site, op_type: str, x: Tensor, keeps_axes: bool = False) -> Tensor:
    """Reduces over the node's own axes."""
    axes = site.setting("axes")
    require(axes or not site.setting("noop_with_empty_axes", 0))
    return site.op(op_type, x, axes=axes or None, keepdims=1 if keeps_axes else site.setting("keepdims"))


def _narrowed(site: Site, result: Tensor) -> Tensor:
    return cast(site, result, site.inputs[0].dtype)


def _reduced_count(site: Site) -> int:
    x = site.inputs[0]
    count = math.prod(x.size(axis) for axis in site.setting("axes") or range(x.rank))
    require(count)
    return count


@rewrite("ReduceL2", "Mul ReduceSum Sqrt", when=of_floats)
def l2_norm(site: Site) -> Tensor:
    x = widened(site, site.inputs[0])
    return _narrowed(site, site.op("Sqrt", _reduced(site, "ReduceSum", site.op("Mul", x, x))))


@rewrite("ReduceLogSum", "ReduceSum Log", when=of_floats)
def log_sum(site: Site) -> Tensor:
    return _narrowed(site, site.op("Log", _reduced(site, "ReduceSum", widened(site, site.inputs[0]))))


@rewrite("ReduceLogSumExp", "ReduceMax Clip Sub Exp ReduceSum Log Add", when=of_floats)
def log_sum_exp(site: Site) -> Tensor:
    """Keeps the shift finite, so that a row which is all masked gives -inf."""
    x = widened(site, site.inputs[0])
    limit = LARGEST_FLOAT[x.dtype]
    largest = _reduced(site, "ReduceMax", x, keeps_axes=True)
    return _shifted_log_sum_exp(site, x, site.op("Clip", largest, min=-limit, max=limit))


@rewrite(
    "ReduceLogSumExp",
    "ReduceMax Sub Exp ReduceSum Log Add",
    when=of_floats,
    approximates=True,
    caveat="Where the largest element is infinite, the result is now NaN.",
)
def log_sum_exp_of_finite(site: Site) -> Tensor:
    x = widened(site, site.inputs[0])
    return _shifted_log_sum_exp(site, x, _reduced(site, "ReduceMax", x, keeps_axes=True))


def _shifted_log_sum_exp(site: Site, x: Tensor, shift: Tensor) -> Tensor:
    exponentials = _reduced(site, "ReduceSum", site.op("Exp", site.op("Sub", x, shift)))
    if not site.setting("keepdims"):
        shift = _reduced(site, "ReduceMax", shift)
    return _narrowed(site, site.op("Add", site.op("Log", exponentials), shift))


@rewrite(
    "ReduceSum", "ReduceMean Mul", "Write it as a ReduceMean times the number of elements.", when=of_floats
)
def sum_by_mean(site: Site) -> Tensor:
    average = _reduced(site, "ReduceMean", widened(site, site.inputs[0]))
    return _narrowed(site, site.op("Mul", average, _reduced_count(site)))


@rewrite(
    "ReduceMean",
    "ReduceSum Mul",
    "Write it as a ReduceSum divided by the number of elements.",
    when=of_floats,
)
def mean_by_sum(site: Site) -> Tensor:
    summed = _reduced(site, "ReduceSum", widened(site, site.inputs[0]))
    return _narrowed(site, site.op("Mul", summed, 1 / _reduced_count(site)))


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
