"""One rewrite, what it sees of the node that it replaces, the table of them all, and which of them a target allows."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from onnxray.report.compatibility import OperatorUse
from onnxray.targets.catalog import operator_table
from onnxray.targets.judging.rules import Miss, best_entry, failure_miss
from onnxray.targets.spec import Entry, Target, operator_key, short_name
from onnxray.text.units import listed


class DoesNotApplyError(Exception):
    """The node does not allow this rewrite, or too little is known of it. Nothing was changed."""


class Tensor(Protocol):
    """A value of the graph. Asking for what is not known raises DoesNotApplyError."""

    @property
    def dtype(self) -> str: ...

    @property
    def rank(self) -> int: ...

    @property
    def has_fixed_shape(self) -> bool: ...

    @property
    def shape(self) -> list[int]: ...

    @property
    def is_finite(self) -> bool:
        """Whether it is a stored tensor with no NaN or infinity."""

    def size(self, axis: int) -> int:
        """Returns the size of an axis that is fixed, as it may be where others are free."""

    def numbers(self) -> list[Any]:
        """Returns the flattened elements of a stored tensor."""


# A number takes the type of the node's first tensor, and a list is a vector of int64.
Operand = Tensor | float | list[int] | None


class Site(Protocol):
    @property
    def opset(self) -> int: ...

    @property
    def inputs(self) -> list[Tensor]:
        """The inputs that are present."""

    @property
    def outputs(self) -> list[Tensor]: ...

    def optional(self, index: int) -> Tensor | None:
        """Returns an input that may be left out."""

    def setting(self, name: str, default: Any = None) -> Any:
        """Returns an attribute, or the numbers of the constant input that has that name at this opset."""

    def op(self, op_type: str, *inputs: Operand, **settings: Any) -> Tensor:
        """Adds a node. Each setting becomes an attribute or a constant input, as this opset wants it."""

    def constant(self, numbers: Sequence[float], dtype: str, shape: Sequence[int]) -> Tensor: ...


def require(condition: object) -> None:
    if not condition:
        raise DoesNotApplyError


def sizes(site: Site, tensor: Tensor, start: int, stop: int) -> Tensor | list[int]:
    """Returns the sizes of some axes: as numbers if they are fixed, and otherwise as computed when it runs."""
    if start >= stop:
        return []
    if tensor.has_fixed_shape:
        return tensor.shape[start:stop]
    return site.op("Slice", site.op("Shape", tensor), starts=[start], ends=[stop])


def reshape(site: Site, tensor: Tensor, *parts: Tensor | list[int]) -> Tensor:
    """Adds a Reshape to the shape that the parts make up."""
    if all(isinstance(part, list) for part in parts):
        return site.op("Reshape", tensor, [size for part in parts if isinstance(part, list) for size in part])
    return site.op("Reshape", tensor, site.op("Concat", *(part for part in parts if part != []), axis=0))


def cast(site: Site, tensor: Tensor, dtype: str) -> Tensor:
    return tensor if tensor.dtype == dtype else site.op("Cast", tensor, to=dtype)


def widened(site: Site, tensor: Tensor) -> Tensor:
    """Returns a 16-bit float as float32, since its sums and squares overflow where the result would not."""
    return cast(site, tensor, "float32") if tensor.dtype in ("float16", "bfloat16") else tensor


def fixed_count(tensor: Tensor, axes: Iterable[int]) -> int | None:
    """Returns how many elements these axes span, if that is fixed."""
    try:
        return math.prod(tensor.size(axis) for axis in axes)
    except DoesNotApplyError:
        return None


def from_the_front(axis: int, tensor: Tensor) -> int:
    return axis if axis >= 0 else axis + tensor.rank


Condition = Callable[[OperatorUse], bool]
# It returns the node's first outputs. If the model reads a later one, the rewrite does not apply.
Replacement = Callable[[Site], Tensor | Sequence[Tensor]]
_Function = TypeVar("_Function", bound=Replacement)


class Rewrite(NamedTuple):
    # The operators that its usual form consists of. An unusual node may need more, such as a Transpose.
    needs: tuple[str, ...]
    advice: str
    applies: Condition
    replacement: Replacement | None
    approximates: bool = False
    opset: int | None = None  # Raising the model to this opset carries out the advice.
    is_costly: bool = False  # It computes far more than the node, so falling back to a CPU is better.
    caveat: str = ""  # For one that approximates, a sentence on the inputs for which it gives another result.

    def suits(self, use: OperatorUse, target: Target) -> bool:
        return self.applies(use) and not (self.is_costly and target.fallback)


REWRITES: dict[str, list[Rewrite]] = {}  # By operator, the best first.


def always(_: OperatorUse) -> bool:
    return True


def of_floats(use: OperatorUse) -> bool:
    first = use.operand(0)
    return first is not None and "float" in (first.dtype or "")


def has_constant_second_input(use: OperatorUse) -> bool:
    second = use.operand(1)
    return second is not None and second.constant == "always"


def rewrite(
    operators: str,
    needs: str,
    advice: str = "",
    *,
    when: Condition = always,
    approximates: bool = False,
    is_costly: bool = False,
    caveat: str = "",
) -> Callable[[_Function], _Function]:
    """Registers the decorated function as a way to write `operators` with those that it `needs`.

    Both are names between spaces. The advice opens with a verb, and by default lists what it needs.
    """

    def register(replacement: _Function) -> _Function:
        entry = Rewrite(
            needs=tuple(needs.split()),
            advice=advice or _listing(needs),
            applies=when,
            replacement=replacement,
            approximates=approximates,
            is_costly=is_costly,
            caveat=caveat,
        )
        _add(operators, entry)
        return replacement

    return register


def advise(operators: str, needs: str, advice: str = "", *, opset: int | None = None) -> None:
    """Registers advice that has no replacement."""
    _add(operators, Rewrite(tuple(needs.split()), advice or _listing(needs), always, None, opset=opset))


def _add(operators: str, entry: Rewrite) -> None:
    for operator in operators.split():
        REWRITES.setdefault(operator, []).append(entry)


def _listing(needs: str) -> str:
    return f"Decompose it into {listed(needs.split(), 'and')}."


def offered_rewrites(use: OperatorUse, target: Target) -> list[Rewrite]:
    """Returns the rewrites that apply to the use and need only what the target has, the best first.

    Advice and fixes both ask here.
    """
    return [
        rewrite
        for rewrite in REWRITES.get(short_name(use.operator), ())
        if rewrite.suits(use, target) and all(takes(target, name, use) for name in rewrite.needs)
    ]


def takes(target: Target, name: str, like: OperatorUse) -> bool:
    """Whether the target has an operator for the opset, type and rank of `like`."""
    key = operator_key(name)
    entries = target.ops.get(key)
    if entries is None:
        return False
    if name in ("QuantizeLinear", "DequantizeLinear", "Not"):  # Their types are not those of the node.
        return True
    first = like.inputs[:1]
    parameter = operator_table()[key].inputs[0]
    opset = like.opset if like.is_standard else None
    probe = OperatorUse(
        key, opset, inputs=first, types={parameter: first[0].dtype} if first and first[0] else {}
    )
    # The stand-in has no attributes or further inputs, so only failures by type or opset say anything of it.
    plain = [each for each in target.failures.get(key, ()) if not each.rules and not each.unless]
    if target.probes and any(failure_miss(probe, each, target) for each in plain):
        return False
    outcome = best_entry(probe, entries, target)
    return isinstance(outcome, Entry) or outcome.miss is Miss.UNLESS_FIXED


# Advice that no replacement carries out: it needs a new export, a new quantization or a newer opset.


advise(
    "Attention com.microsoft::Attention com.microsoft::MultiHeadAttention",
    "MatMul Mul Add Softmax Reshape Transpose",
)
advise(
    "ConvInteger DynamicQuantizeLinear MatMulInteger",
    "QuantizeLinear DequantizeLinear",
    "Quantize statically in the QDQ format instead, or deploy the float model.",
)
advise("GRU LSTM", "MatMul Add Mul Sigmoid Tanh", "Export one step of the cell, and loop in the caller.")
advise("com.microsoft::DynamicQuantizeLSTM", "LSTM", "Leave the LSTM out of the quantization.")
advise("Scatter", "ScatterElements", "Rename it ScatterElements, which replaced it at opset 11.", opset=11)
advise("Upsample", "Resize", "Write it as Resize, which replaced it at opset 10.", opset=10)
