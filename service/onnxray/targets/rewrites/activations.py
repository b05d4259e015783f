"""Rewrites of activation functions."""

import math

from onnxray.report.compatibility import OperatorUse
from onnxray.report.dtypes import LARGEST_FLOAT
from onnxray.targets.rewrites.table import (
    Site,
    Tensor,
    cast,
    fixed_count,
    of_floats,
    require,
    rewrite,
    widened,
)

_GELUS = "Gelu com.microsoft::Gelu com.microsoft::BiasGelu"
_GELU_CUBIC = 0.044715


def _is_tanh_gelu(use: OperatorUse) -> bool:
    return bool(use.attributes.get("approximate") == "tanh")


def _is_exact_gelu(use: OperatorUse) -> bool:
    return not _is_tanh_gelu(use)


def _with_bias(site: Site) -> Tensor:
    bias = site.optional(1)
    return site.op("Add", site.inputs[0], bias) if bias else site.inputs[0]


def _tanh_of_cubic(site: Site, x: Tensor, linear: float, cubic: float) -> Tensor:
    factor = site.op("Add", site.op("Mul", site.op("Mul", x, x), linear * cubic), linear)
    return site.op("Tanh", site.op("Mul", x, factor))


@rewrite(_GELUS, "Erf Mul Add", when=_is_exact_gelu)
def gelu_by_erf(site: Site) -> Tensor:
    x = _with_bias(site)
    gate = site.op("Add", site.op("Erf", site.op("Mul", x, 1 / math.sqrt(2))), 1)
    return site.op("Mul", site.op("Mul", x, 0.5), gate)


@rewrite("com.microsoft::FastGelu", "Tanh Mul Add")
@rewrite("Gelu", "Tanh Mul Add", when=_is_tanh_gelu)
@rewrite(
    _GELUS,
    "Tanh Mul Add",
    "Export GELU in its tanh approximation, which changes the results slightly.",
    when=_is_exact_gelu,
    approximates=True,
)
def gelu_by_tanh(site: Site) -> Tensor:
    x = _with_bias(site)
    gate = site.op("Add", _tanh_of_cubic(site, x, math.sqrt(2 / math.pi), _GELU_CUBIC), 1)
    return site.op("Mul", site.op("Mul", x, 0.5), gate)


@rewrite(
    "Erf",
    "Tanh Mul Add",
    "Use the tanh approximation, as GELU's does, which changes the results slightly.",
    when=of_floats,
    approximates=True,
)
def erf_by_tanh(site: Site) -> Tensor:
    return _tanh_of_cubic(site, site.inputs[0], 2 / math.sqrt(math.pi), 2 * _GELU_CUBIC)


def _ramp(site: Site, slope: float, offset: float) -> Tensor:
    """Clips to [0, 1] by way of [0, 6], since NNAPI has a Clip for those bounds and not for these."""
    x = site.inputs[0]
    scaled = x if 6 * slope == 1 else site.op("Mul", x, 6 * slope)
    return site.op("Mul", site.op("Clip", site.op("Add", scaled, 6 * offset), min=0.0, max=6.0), 1 / 6)


@rewrite("Clip", "Max Min", "Write it as Min(Max(x, low), high).", when=lambda use: use.bounds is not None)
def clip(site: Site) -> Tensor:
    x = unclipped = site.inputs[0]
    for position, op_type, name in ((1, "Max", "min"), (2, "Min", "max")):
        bound = site.optional(position) if site.opset >= 11 else site.setting(name)
        if bound is not None:
            x = site.op(op_type, x, bound)
    require(x is not unclipped)
    return x


@rewrite("HardSigmoid", "Mul Add Clip")
def hard_sigmoid(site: Site) -> Tensor:
    return _ramp(site, site.setting("alpha"), site.setting("beta"))


@rewrite("HardSwish", "HardSigmoid Mul")
def hard_swish(site: Site) -> Tensor:
    return site.op("Mul", site.inputs[0], site.op("HardSigmoid", site.inputs[0], alpha=1 / 6, beta=0.5))


@rewrite("HardSwish", "Add Clip Mul")
def hard_swish_by_clip(site: Site) -> Tensor:
    return site.op("Mul", site.inputs[0], _ramp(site, 1 / 6, 0.5))


@rewrite("Relu", "Max", "Write it as Max(x, 0).")
def relu(site: Site) -> Tensor:
    return site.op("Max", site.inputs[0], 0)


@rewrite("LeakyRelu", "PRelu", "Write it as a PRelu with a constant slope.")
def leaky_relu_by_prelu(site: Site) -> Tensor:
    x = site.inputs[0]
    return site.op("PRelu", x, site.constant([site.setting("alpha")], x.dtype, [1]))


@rewrite("LeakyRelu", "Mul Max")
def leaky_relu(site: Site) -> Tensor:
    x, alpha = site.inputs[0], site.setting("alpha")
    return site.op("Max" if alpha <= 1 else "Min", x, site.op("Mul", x, alpha) if alpha else 0)


@rewrite("LogSoftmax", "ReduceMax Sub Exp ReduceSum Log")
def log_softmax(site: Site) -> Tensor:
    shifted, axes = _shifted_logits(site)
    total = site.op("ReduceSum", site.op("Exp", shifted), axes=axes)
    return cast(site, site.op("Sub", shifted, site.op("Log", total)), site.inputs[0].dtype)


@rewrite("LogSoftmax", "ReduceMax Sub Softmax Log Add")
def log_softmax_by_softmax(site: Site) -> Tensor:
    """Takes the logarithm of the largest probability alone, since a small one rounds to 0."""
    shifted, axes = _shifted_logits(site)
    largest = site.op("ReduceMax", site.op("Softmax", shifted, axis=site.setting("axis")), axes=axes)
    return cast(site, site.op("Add", shifted, site.op("Log", largest)), site.inputs[0].dtype)


@rewrite("Softmax", "ReduceMax Sub Exp ReduceSum Div")
def softmax(site: Site) -> Tensor:
    shifted, axes = _shifted_logits(site)
    weights = site.op("Exp", shifted)
    return cast(site, site.op("Div", weights, site.op("ReduceSum", weights, axes=axes)), site.inputs[0].dtype)


def _shifted_logits(site: Site) -> tuple[Tensor, list[int]]:
    """Returns the input less its maximum, and the axes. Before opset 13, those are all from `axis` on."""
    x, axis = site.inputs[0], site.setting("axis")
    axes = [axis] if site.opset >= 13 else list(range(axis % x.rank, x.rank))
    # The sum of the exponentials can be as large as their count.
    if (fixed_count(x, axes) or math.inf) > LARGEST_FLOAT["float16"]:
        x = widened(site, x)
    return site.op("Sub", x, site.op("ReduceMax", x, axes=axes)), axes


@rewrite("Mish", "Softplus Tanh Mul")
def mish(site: Site) -> Tensor:
    return site.op("Mul", site.inputs[0], site.op("Tanh", site.op("Softplus", site.inputs[0])))


@rewrite("Softplus", "Relu Abs Mul Exp Add Log")
def softplus(site: Site) -> Tensor:
    """Computes max(x, 0) + log1p(exp(-|x|)), which neither overflows nor rounds a small result to 0."""
    x = site.inputs[0]
    decay = site.op("Exp", site.op("Mul", site.op("Abs", x), -1))
    rounded = site.op("Add", decay, 1)
    lost = site.op("Add", decay, site.op("Add", site.op("Mul", rounded, -1), 1))
    return site.op("Add", site.op("Relu", x), site.op("Add", site.op("Log", rounded), lost))


@rewrite("Swish", "Sigmoid Mul")
def swish(site: Site) -> Tensor:
    return _gated(site, site.setting("alpha"))


@rewrite("com.microsoft::QuickGelu", "Sigmoid Mul")
def quick_gelu(site: Site) -> Tensor:
    return _gated(site, site.setting("alpha", 1.702))


def _gated(site: Site, alpha: float) -> Tensor:
    x = site.inputs[0]
    return site.op("Mul", x, site.op("Sigmoid", x if alpha == 1 else site.op("Mul", x, alpha)))
