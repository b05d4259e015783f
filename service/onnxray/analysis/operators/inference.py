"""Infer one call: by our rule for its operator if there is one, else by ONNX's, and then evaluate it if small."""

import re
from dataclasses import dataclass
from typing import Literal

from onnxray.analysis.operators.checks import find_problem
from onnxray.analysis.operators.evaluation import with_values
from onnxray.analysis.operators.known import (
    ALWAYS,
    BROKEN_NODE_ERRORS,
    CARRIED_ELEMENTS,
    NEVER,
    RULES,
    WHEN_FIXED,
    Call,
    InvalidNodeError,
    Known,
)
from onnxray.analysis.operators.shapes import microsoft, partial, standard, stricter  # noqa: F401 - they register rules
from onnxray.analysis.operators.shapes.standard import infer_standard, output_dtype
from onnxray.analysis.reading.attributes import LARGEST_INTEGER

RANDOM_GENERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Operators whose output shape comes from the values of their inputs, from this input on.
_SHAPED_FROM = (
    dict.fromkeys(
        "AffineGrid CenterCropPad Col2Im Compress DFT Expand OneHot Pad Reshape Resize STFT Slice Split "
        "SplitToSequence Squeeze Tile TopK Unsqueeze Upsample".split(),
        1,
    )
    | dict.fromkeys("BlackmanWindow ConstantOfShape HammingWindow HannWindow NonZero Range Unique".split(), 0)
    | {"MaxUnpool": 2}
)
# Operators whose output's rank does not follow from that of their first input.
_OF_OWN_RANK = frozenset({"Conv", "ConvTranspose", "Flatten", "Gemm", "NonZero", "Reshape", "Shape", "Size"})
_COUNTING = re.compile(
    r"NonMaxSuppression|ImageDecoder|MelWeightMatrix|^Reduce|^String|Sequence|Optional|Attention$"
)


def is_shaped_by_values(op_type: str) -> bool:
    """Whether the values of an operator's inputs, and not only their shapes, can decide its output's shape."""
    return op_type in _SHAPED_FROM or _COUNTING.search(op_type) is not None


def is_shaping_input(op_type: str, position: int) -> bool:
    """Whether the values of that input give the output's shape."""
    return op_type in _SHAPED_FROM and position >= _SHAPED_FROM[op_type]


def constant_level(call: Call) -> int:
    inputs = [known for known in call.inputs if known]
    if call.op_type in ("Shape", "Size") and inputs:
        return inputs[0].static
    if call.op_type in RANDOM_GENERATORS or (call.op_type == "Dropout" and _is_training(call)):
        return NEVER
    if call.op_type == "CastLike":
        inputs = inputs[:1]
    return min([known.constant for known in inputs], default=ALWAYS)


def static_level(call: Call, output: Known) -> int:
    if not output.complete:
        return NEVER
    inputs = [known for known in call.inputs if known]
    if call.op_type == "Shape":  # Its length is its input's rank.
        return WHEN_FIXED if any(known.free_rank for known in inputs) else ALWAYS
    if output.shape == () or _has_literal_target(call):
        return ALWAYS
    level = min([known.static for known in inputs], default=ALWAYS)
    if call.op_type in _SHAPED_FROM:
        shaping = [
            known for known in call.inputs[_SHAPED_FROM[call.op_type] :] if known and known.data is not None
        ]
        level = min([level, *(max(known.constant, WHEN_FIXED) for known in shaping)])
    return level


def has_free_rank(call: Call) -> bool:
    """Whether the rank of a node's outputs is open until the model's input shapes are fixed."""
    first = call.input(0)
    if first is None or call.op_type in _OF_OWN_RANK:
        return False
    if call.op_type == "Squeeze" and not call.input(1) and not call.attribute("axes"):
        return first.static != ALWAYS  # It drops whichever axes turn out to be 1.
    return first.free_rank


def _has_literal_target(call: Call) -> bool:
    target = call.input(1) if call.op_type == "Reshape" else None
    if not target or target.constant != ALWAYS or target.data is None:
        return False
    return all(size and size > 0 for size in target.integers() or ())


def _is_training(call: Call) -> bool:
    return call.input(2) is not None and call.integers(2) != [0]


@dataclass(frozen=True, slots=True)
class Gap:
    reason: Literal["data_dependent", "unknown_operator", "invalid"]
    detail: str | None = None
    by_assumption: bool = False  # The node is invalid only because an unbound dimension was taken as 1.


def infer(call: Call, most_elements: int = CARRIED_ELEMENTS) -> tuple[list[Known], Gap | None]:
    """One Known for each output, and why they fall short if the inputs are not to blame."""
    count = len(call.outputs)
    try:
        outputs = _by_rule(call)
        if outputs is None and call.schema is None:
            return [Known()] * count, Gap("unknown_operator")
        if outputs is None:
            assert call.schema is not None
            outputs = infer_standard(call, call.schema)
    except InvalidNodeError as error:
        dtypes = [output_dtype(call, call.schema, index) if call.schema else None for index in range(count)]
        return [Known(dtype) for dtype in dtypes], Gap("invalid", str(error))
    outputs = (outputs + [Known()] * count)[:count]
    if problem := find_problem(call):
        return outputs, Gap("invalid", problem)
    if outputs:
        outputs = with_values(call, outputs, most_elements)
    lost = any(used and not known.complete for known, used in zip(outputs, call.outputs, strict=True))
    if lost and all(known.complete for known in call.inputs if known):
        return outputs, Gap("data_dependent" if is_shaped_by_values(call.op_type) else "unknown_operator")
    return outputs, None


def _by_rule(call: Call) -> list[Known] | None:
    own_rule = RULES.get((call.domain, call.op_type))
    if own_rule is None:
        return None
    try:
        outputs = own_rule(call)
    except BROKEN_NODE_ERRORS:
        raise InvalidNodeError("its inputs or attributes do not fit the operator") from None
    for known in outputs or ():
        for size in known.shape or ():
            if size is not None and (type(size) is not int or not 0 <= size <= LARGEST_INTEGER):
                raise InvalidNodeError("an output would have a size that is negative or too large")
    return outputs
