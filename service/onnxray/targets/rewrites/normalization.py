"""Rewrites of normalization layers."""

from onnxray.report.compatibility import OperatorUse
from onnxray.targets.rewrites.table import (
    Site,
    Tensor,
    cast,
    from_the_front,
    require,
    reshape,
    rewrite,
    sizes,
    widened,
)

_BY_MOMENTS = "ReduceMean Sub Mul Add Sqrt Div"


def _is_inference(use: OperatorUse) -> bool:
    return use.output_count == 1 and not use.attributes.get("training_mode")


def _root_mean_square(site: Site, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    mean_square = site.op("ReduceMean", site.op("Mul", x, x), axes=axes)
    return site.op("Sqrt", site.op("Add", mean_square, epsilon))


def standardized(site: Site, x: Tensor, axes: list[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the input at mean 0 and variance 1, with its mean and its standard deviation."""
    wide = widened(site, x)
    mean = site.op("ReduceMean", wide, axes=axes)
    centred = site.op("Sub", wide, mean)
    deviation = _root_mean_square(site, centred, axes, epsilon)
    return cast(site, site.op("Div", centred, deviation), x.dtype), mean, deviation


def _affine(site: Site, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    scaled = site.op("Mul", x, scale)
    return site.op("Add", scaled, bias) if bias else scaled


def by_channel(site: Site, x: Tensor, rank: int, scale: Tensor, bias: Tensor) -> Tensor:
    shape = [-1] + [1] * (rank - 2)
    return _affine(site, x, *(reshape(site, cast(site, each, x.dtype), shape) for each in (scale, bias)))


def _trailing_axes(site: Site) -> list[int]:
    x, axis = site.inputs[0], site.setting("axis", -1)
    return [-1] if axis == -1 else list(range(from_the_front(axis, x), x.rank))


@rewrite("LayerNormalization", _BY_MOMENTS)
def layer_normalization(site: Site) -> list[Tensor]:
    x, scale = site.inputs[:2]
    standard, mean, deviation = standardized(site, x, _trailing_axes(site), site.setting("epsilon", 1e-5))
    results = [_affine(site, standard, scale, site.optional(2))]
    if len(site.outputs) > 1:
        results += [cast(site, each, "float32") for each in (mean, site.op("Div", 1, deviation))]
    return results


@rewrite("com.microsoft::SkipLayerNormalization", _BY_MOMENTS)
def skip_layer_normalization(site: Site) -> list[Tensor]:
    total = _with_skip(site, site.optional(4))
    standard, mean, deviation = standardized(site, total, [-1], site.setting("epsilon", 1e-12))
    normalized = _affine(site, standard, site.inputs[2], site.optional(3))
    return [normalized, mean, site.op("Div", 1, deviation), total]


def _with_skip(site: Site, bias: Tensor | None) -> Tensor:
    total = site.op("Add", *site.inputs[:2])
    return site.op("Add", total, bias) if bias else total


@rewrite("RMSNormalization SimplifiedLayerNormalization", "Mul ReduceMean Add Sqrt Div")
def rms_normalization(site: Site) -> Tensor:
    x, scale = widened(site, site.inputs[0]), site.inputs[1]
    size = _root_mean_square(site, x, _trailing_axes(site), site.setting("epsilon", 1e-5))
    return site.op("Mul", cast(site, site.op("Div", x, size), scale.dtype), scale)


@rewrite("MeanVarianceNormalization", _BY_MOMENTS)
def mean_variance_normalization(site: Site) -> Tensor:
    x, axes = widened(site, site.inputs[0]), site.setting("axes") or None
    centred = site.op("Sub", x, site.op("ReduceMean", x, axes=axes))
    variance = site.op("ReduceMean", site.op("Mul", centred, centred), axes=axes)
    deviation = site.op("Add", site.op("Sqrt", variance), site.setting("epsilon", 1e-9))
    return cast(site, site.op("Div", centred, deviation), site.inputs[0].dtype)


@rewrite("InstanceNormalization", _BY_MOMENTS)
def instance_normalization(site: Site) -> Tensor:
    x, scale, bias = site.inputs
    standard, _, _ = standardized(site, x, list(range(2, x.rank)), site.setting("epsilon"))
    return by_channel(site, standard, x.rank, scale, bias)


def _in_groups(site: Site) -> Tensor:
    return reshape(site, site.inputs[0], [0, site.setting("num_groups"), -1])


def _out_of_groups(site: Site, standard: Tensor) -> Tensor:
    x, scale, bias = site.inputs
    if site.opset < 21:  # Until then its scale was by group.
        return reshape(site, by_channel(site, standard, 3, scale, bias), sizes(site, x, 0, x.rank))
    return by_channel(site, reshape(site, standard, sizes(site, x, 0, x.rank)), x.rank, scale, bias)


@rewrite("GroupNormalization", "Reshape InstanceNormalization Mul Add")
def group_normalization_by_instance(site: Site) -> Tensor:
    groups, dtype = site.setting("num_groups"), site.inputs[0].dtype
    ones, zeros = (site.constant([number] * groups, dtype, [groups]) for number in (1, 0))
    epsilon = site.setting("epsilon")
    return _out_of_groups(
        site, site.op("InstanceNormalization", _in_groups(site), ones, zeros, epsilon=epsilon)
    )


@rewrite("GroupNormalization", f"Reshape {_BY_MOMENTS}")
def group_normalization(site: Site) -> Tensor:
    standard, _, _ = standardized(site, _in_groups(site), [2], site.setting("epsilon"))
    return _out_of_groups(site, standard)


@rewrite(
    "BatchNormalization",
    "Mul Add",
    "Fold it into the layer before it, or write it as Mul and Add.",
    when=_is_inference,
)
def batch_normalization(site: Site) -> Tensor:
    require(site.setting("spatial", 1))
    x = site.inputs[0]
    scale, bias, mean, variance = (widened(site, each) for each in site.inputs[1:])
    factor = site.op("Div", scale, site.op("Sqrt", site.op("Add", variance, site.setting("epsilon"))))
    wide = x
    if x.dtype in ("float16", "bfloat16"):
        # In 16 bits, the scaled input and the scaled mean would cancel.
        if site.inputs[3].dtype == x.dtype:
            shift = reshape(site, site.op("Mul", site.inputs[3], -1), [-1] + [1] * (x.rank - 2))
            return by_channel(site, site.op("Add", x, shift), x.rank, factor, bias)
        wide = widened(site, x)
    offset = site.op("Sub", bias, site.op("Mul", mean, factor))
    return cast(site, by_channel(site, wide, x.rank, factor, offset), x.dtype)
