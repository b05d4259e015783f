"""What an operator's specification demands of its inputs: sizes that must agree, and checks that ONNX lacks.

A check returns why the node cannot run, or None. It speaks only when no input values could make the node work.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnxray.analysis.operators.known import BROKEN_NODE_ERRORS, Call, add, divide, multiply
from onnxray.analysis.operators.shapes.microsoft import MICROSOFT
from onnxray.report.base import DEFAULT_DOMAIN

# The pairs of sizes that an operator needs to be equal, such as the inner sizes of a MatMul.
#
# Shape inference only says that a node fails. These say by how much, from which the size that fits can be worked
# out.


class Agreement(NamedTuple):
    first: int | None
    second: int | None
    broadcasts: bool = False  # A size of 1 fits any other.

    @property
    def difference(self) -> int | None:
        return None if self.first is None or self.second is None else self.first - self.second

    @property
    def is_broken(self) -> bool:
        return bool(self.difference) and not (self.broadcasts and 1 in (self.first, self.second))


def agreements(call: Call) -> list[Agreement]:
    """Return the call's agreements, in an order that depends only on the ranks of its inputs."""
    own_rule = _RULES.get(call.op_type) if call.domain == DEFAULT_DOMAIN else None
    if (call.domain, call.op_type) == (MICROSOFT, "GroupQueryAttention"):
        own_rule = _cached_heads
    try:
        return list(own_rule(call)) if own_rule else []
    except BROKEN_NODE_ERRORS:
        return []


def _shapes(call: Call) -> list[tuple[int | None, ...]]:
    return [known.shape for known in call.inputs if known and known.shape is not None]


def _reshape(call: Call) -> Iterator[Agreement]:
    source = call.shape(0)
    target = call.setting(1, "shape")
    if source is None or target is None or -1 in target:
        return
    # A 0 copies the input's size, which then cancels out.
    copied = set() if call.attribute("allowzero") else {axis for axis, size in enumerate(target) if size == 0}
    before = [size for axis, size in enumerate(source) if axis not in copied]
    after = [size for axis, size in enumerate(target) if axis not in copied]
    yield Agreement(multiply(*before), multiply(*after))


def _concat(call: Call) -> Iterator[Agreement]:
    first, *others = _shapes(call)
    joined = call.attribute("axis", 1) % len(first)
    for other in others:
        for axis, sizes in enumerate(zip(first, other, strict=True)):
            if axis != joined:
                yield Agreement(*sizes)


def _elementwise(call: Call) -> Iterator[Agreement]:
    shapes = _shapes(call)
    if call.op_type == "Expand":
        shapes = [shapes[0], tuple(call.integers(1) or ())]
    for first, second in zip(shapes, [*shapes[1:], shapes[0]], strict=True):
        for sizes in zip(reversed(first), reversed(second), strict=False):
            yield Agreement(*sizes, broadcasts=True)


def _matmul(call: Call) -> Iterator[Agreement]:
    left, right = call.shape(0), call.shape(3 if call.op_type == "QLinearMatMul" else 1)
    if left and right:
        yield Agreement(left[-1], right[-2] if len(right) > 1 else right[0])
        for sizes in zip(reversed(left[:-2]), reversed(right[:-2]), strict=False):
            yield Agreement(*sizes, broadcasts=True)


def _gemm(call: Call) -> Iterator[Agreement]:
    left, right = call.shape(0), call.shape(1)
    if left and right:
        yield Agreement(
            left[0 if call.attribute("transA") else 1], right[1 if call.attribute("transB") else 0]
        )


def _convolution(call: Call) -> Iterator[Agreement]:
    image, kernel = call.shape(0), call.shape(3 if call.op_type == "QLinearConv" else 1)
    if image and kernel:
        yield Agreement(image[1], multiply(kernel[1], call.attribute("group", 1)))


def _split(call: Call) -> Iterator[Agreement]:
    shape = call.shape(0)
    lengths = call.setting(1, "split")
    if shape and lengths:
        yield Agreement(shape[call.attribute("axis", 0)], add(*lengths))


def _squeeze(call: Call) -> Iterator[Agreement]:
    shape = call.shape(0)
    axes = call.setting(1, "axes")
    for axis in axes or ():
        if shape and axis is not None:
            yield Agreement(shape[axis], 1)


def _recurrent_sizes(call: Call) -> Iterator[Agreement]:
    data, weights, lengths = call.shape(0), call.shape(1), call.shape(4)
    if not data:
        return
    batch_axis = 0 if call.attribute("layout") else 1
    if weights:
        yield Agreement(data[2], weights[2])
    if lengths:
        yield Agreement(data[batch_axis], lengths[0])
    for state in (call.shape(5), call.shape(6)):
        if state:
            yield Agreement(data[batch_axis], state[batch_axis])


def _cached_heads(call: Call) -> Iterator[Agreement]:
    """A head has the same size in the query and in the cache, where two 4-bit elements share a byte."""
    query, heads = call.shape(0), call.attribute("num_heads")
    if not call.input(1):
        heads += 2 * call.attribute("kv_num_heads")
    per_element = 2 if call.attribute("kv_cache_bit_width") == 4 else 1
    for cache in (call.shape(3), call.shape(4)):
        if query and cache:
            yield Agreement(divide(query[2], heads * per_element), cache[3])


_RULES: dict[str, Callable[[Call], Iterator[Agreement]]] = {
    "Reshape": _reshape,
    "Concat": _concat,
    "Gemm": _gemm,
    "Split": _split,
    "Squeeze": _squeeze,
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul"), _matmul),
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv"), _convolution),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent_sizes),
    **dict.fromkeys(
        ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Where", "Expand"), _elementwise
    ),
}


GATHERING = ("Gather", "GatherElements")


def find_problem(call: Call) -> str | None:
    """Return why the call cannot run, if its operator has a check and it fails."""
    own_check = _CHECKS.get(call.op_type) if call.domain == DEFAULT_DOMAIN and call.schema else None
    if (call.domain, call.op_type) == (MICROSOFT, "GroupQueryAttention"):
        own_check = _grouped_attention
    try:
        return own_check(call) if own_check else None
    except BROKEN_NODE_ERRORS:
        return None


def index_problem(call: Call, lowest: int, highest: int) -> str | None:
    """Return why one of GATHERING cannot take indices from `lowest` to `highest`."""
    shape, axis = call.shape(0), call.attribute("axis", 0)
    if not shape or 0 in shape or not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
        return None
    size = shape[axis]
    if size is None or -size <= lowest <= highest < size:
        return None
    return f"the index {highest if highest >= size else lowest} lies outside axis {axis}, of size {size}"


def _version(call: Call) -> int:
    return call.schema.since_version if call.schema else 0


def _gather(call: Call) -> str | None:
    indices = [index for index in call.integers(1) or () if index is not None]
    return index_problem(call, min(indices), max(indices)) if indices else None


def _slice(call: Call) -> str | None:
    for position, name in enumerate(("starts", "ends", "axes", "steps"), 1):
        shape = call.shape(position)
        if shape is not None and len(shape) != 1:
            return f"its {name} have rank {len(shape)}, and must be a list"
    return None


def _mod(call: Call) -> str | None:
    if _version(call) <= 13 and "float" in (call.dtype(0) or "") and not call.attribute("fmod"):
        return "floats need the attribute fmod=1"
    return None


def _per_axis_scale(call: Call) -> str | None:
    shape, scales = call.shape(0), call.shape(1)
    if _version(call) < 13 or call.attribute("block_size") or shape is None or scales is None:
        return None
    if len(scales) != 1 or scales[0] in (None, 1):
        return None
    axis = call.attribute("axis", 1)
    if not -len(shape) <= axis < len(shape):
        return f"its {scales[0]} scales are for axis {axis}, which its input lacks"
    if shape[axis] not in (None, scales[0]):
        return f"it has {scales[0]} scales for axis {axis}, of size {shape[axis]}"
    return None


def _recurrent(call: Call) -> str | None:
    for agreement in agreements(call):
        if agreement.is_broken:
            return (
                f"its input has a size of {agreement.first} "
                f"where its weights, lengths or initial state have {agreement.second}"
            )
    return None


def _grouped_attention(call: Call) -> str | None:
    for agreement in agreements(call):
        if agreement.is_broken:
            return f"a head has a size of {agreement.first}, and of {agreement.second} in the cache"
    query, cache, total = call.shape(0), call.shape(3), call.integer(6)
    new = query[1] if query else None
    if total is None or new is None:
        return None
    if total < new:
        return f"the total length of {total} is less than the {new} new tokens"
    # A longer cache is a buffer with room to spare, and one for a sliding window drops its oldest tokens.
    keys = call.shape(1)
    if call.attribute("sliding_window_cache") or (keys and keys[1] != new):
        return None
    if cache and cache[2] is not None and total > cache[2] + new:
        return f"the total length of {total} is more than {cache[2]} past and {new} new tokens"
    return None


_CHECKS: dict[str, Callable[[Call], str | None]] = {
    "Slice": _slice,
    "Mod": _mod,
    **dict.fromkeys(GATHERING, _gather),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _per_axis_scale),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
}
