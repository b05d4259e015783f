"""Compares a runtime's answer to a probe with that of ONNX Runtime on the CPU.

A false "wrong" blocks sound models. So a difference counts only if rounding, ties, overflow and chance
cannot explain it.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper

from onnxray.modelfile.editing import all_nodes
from onnxray.probing import edits
from onnxray.probing.probes import OTHER_FLOATS
from onnxray.probing.seeds import Seed
from onnxray.probing.tapping import Tapped
from onnxray.running.items import is_float
from onnxray.running.runtimes.base import Array, Feed, LoadOptions, RuntimeFailure
from onnxray.running.runtimes.ports import read_ports
from onnxray.running.session.client import MachineError, RemoteSession, RuntimeProcess

Answer = Literal["right", "wrong", "undecided"]

# By the narrowest type in play: the error that is allowed, as a share of the output's largest value, and how far
# rounding may move a value on its way, as a share of itself.
_PRECISIONS = {"float32": (0.01, 1e-5), "float16": (0.03, 2e-3), "bfloat16": (0.1, 2e-2)}
_SMALLEST_SCALE = 0.01
_QUANTIZED_TOLERANCE = 0.15  # One step of a probe's coarse scale.
_LARGEST_EXACT = 2**24  # Some runtimes hold every integer as float32.
_LARGEST_FOR_FLOAT16 = 250  # Its square still fits.
_NUDGES = 6
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def inputs_for(model: ModelProto, seed: Seed) -> Feed | None:
    """Returns the seed's values in the types that the probe takes, or None if it cannot be given them."""
    values = {tensor.name: tensor for tensor in seed.model.graph.initializer} | seed.values
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = {}
    for port in model.graph.input:
        if port.name in stored:
            continue
        dtype = port.type.tensor_type.elem_type
        if port.name not in values or not dtype:
            return None
        value = values[port.name]
        if value.data_type != dtype:
            if helper.tensor_dtype_to_np_dtype(dtype).kind == "u" and value.data_type != TensorProto.STRING:
                value = numpy_helper.from_array(np.abs(numpy_helper.to_array(value)))
            value = edits.converted(value, dtype)
        array = numpy_helper.to_array(value)
        if array.size > 1 and dtype in (TensorProto.FLOAT, *OTHER_FLOATS) and not array.any():
            # A bias or a state of zeros would hide that the runtime ignores it.
            array = np.random.default_rng(0).uniform(0.1, 1, array.shape).astype(array.dtype)
        inputs[port.name] = array
        if array.dtype.kind in "iu" and _largest(array) > _LARGEST_EXACT:
            return None
    return inputs


class Reference:
    """A probe in ONNX Runtime on the CPU. Where that lacks a kernel for its float type, the same probe in float32."""

    def __init__(self, process: RuntimeProcess, path: Path, inputs: Feed) -> None:
        """Raises RuntimeFailure if the model loads and fails on these inputs, which then do not suit it."""
        self._process = process
        self._path = path
        self._inputs = inputs
        self._session: RemoteSession | None = None
        self._expected: Feed = {}
        if not any(port.dtype == "bfloat16" for port in read_ports(str(path)).inputs):  # It cannot be passed.
            with _unless_refused():
                self._session = process.load(path, LoadOptions())
        if self._session is None:
            with _unless_refused():
                self._load_as_float32()
        if self._session is not None:
            try:
                self._expected = self._session.run(self._inputs)
            except RuntimeFailure:
                self.close()
                raise

    def close(self) -> None:
        if self._session is not None:
            self._session.close()

    def judge(self, outputs: Feed, precision: str) -> Answer:
        """`precision` is the narrowest float type that the runtime computes this model in."""
        expected = self._expected
        if not expected or not all(map(_is_numeric, expected.values())):
            return "undecided"
        tolerance, rounding = _PRECISIONS[precision]
        if all(_is_close(outputs.get(name), each, tolerance) for name, each in expected.items()):
            # Zeros are what many a broken kernel gives too.
            return "right" if any(np.any(each) for each in expected.values()) else "undecided"
        model = onnx.load(self._path, load_external_data=False)
        # With no input to move, a tie cannot be told from a fault.
        if not self._inputs or _has_many_answers(model) or self._is_out_of_range(model, precision):
            return "undecided"
        slack = self._spread_under(rounding)
        if any("Quantize" in node.op_type or "QLinear" in node.op_type for node in all_nodes(model)):
            tolerance = _QUANTIZED_TOLERANCE
            slack = {name: each + (not is_float(expected[name])) for name, each in slack.items()}
        elif len(model.graph.node) > 1:
            inner = self._spread_inside(model, precision)
            if inner is None:
                return "undecided"
            slack = {name: each + inner[name] for name, each in slack.items()}
        is_excused = all(
            _is_close(outputs.get(name), each, tolerance, slack[name]) for name, each in expected.items()
        )
        return "undecided" if is_excused else "wrong"

    def _load_as_float32(self) -> None:
        model, self._inputs = _in_float32(onnx.load(self._path, load_external_data=False), self._inputs)
        self._session = self._load(model)

    def _load(self, model: ModelProto) -> RemoteSession:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "edited.onnx")
            path.write_bytes(model.SerializeToString())
            return self._process.load(path, LoadOptions())

    def _is_out_of_range(self, model: ModelProto, precision: str) -> bool:
        """Whether some value is one that runtimes are free to lose: not finite, or too large for their types."""
        stored = [
            numpy_helper.to_array(tensor)
            for tensor in model.graph.initializer
            if tensor.data_location != TensorProto.EXTERNAL and tensor.data_type != TensorProto.INT64
        ]
        for array in filter(_is_numeric, (*self._inputs.values(), *stored, *self._expected.values())):
            is_narrow = is_float(array) and precision == "float16"
            if not _largest(array) <= (_LARGEST_FOR_FLOAT16 if is_narrow else _LARGEST_EXACT):
                return True
        return False

    def _spread_under(self, rounding: float) -> dict[str, Array]:
        """Returns how far each output element may move when the inputs move as rounding would move them."""
        assert self._session is not None
        return self._spread(self._session, _nudged(self._inputs, rounding))

    def _spread_inside(self, model: ModelProto, precision: str) -> dict[str, Array] | None:
        """The same for the values between the nodes. Returns None if one of those overflows."""
        model, inputs = _in_float32(model, self._inputs)
        tapped = Tapped(model)
        with _unless_refused(), self._load(tapped.model) as session:
            if tapped.overflows(session.run(inputs | tapped.errors(0, 0)), precision):
                return None
            rounding = _PRECISIONS[precision][1]
            errors = (tapped.errors(sign * rounding, turn) for turn in range(_NUDGES) for sign in (1, -1))
            return self._spread(session, (inputs | each for each in errors))
        return {name: np.zeros(()) for name in self._expected}

    def _spread(self, session: RemoteSession, feeds: Iterable[Feed]) -> dict[str, Array]:
        spread = {name: np.zeros(each.shape) for name, each in self._expected.items()}
        for feed in feeds:
            with _unless_refused():
                moved = session.run(feed)
                for name, expected in self._expected.items():
                    if moved[name].shape == expected.shape:
                        change = np.abs(_as_float64(moved[name]) - _as_float64(expected))
                        spread[name] = np.maximum(spread[name], 2 * np.nan_to_num(change, nan=np.inf))
        return spread


def narrowest_float(computed_in: str | None, *feeds: Feed) -> str:
    """Returns the least precise of the type that a runtime computes in and those of these values."""
    names = {item.dtype.name for feed in feeds for item in feed.values() if isinstance(item, np.ndarray)}
    if any(name.startswith(("float8", "float6", "float4")) for name in names):
        return "bfloat16"
    return next((name for name in ("bfloat16", "float16") if name in {computed_in, *names}), "float32")


@contextmanager
def _unless_refused() -> Iterator[None]:
    """Suppresses a RuntimeFailure, unless the machine is at fault."""
    try:
        yield
    except MachineError:
        raise
    except RuntimeFailure:
        return


def _in_float32(model: ModelProto, inputs: Feed) -> tuple[ModelProto, Feed]:
    for dtype in OTHER_FLOATS:
        model = edits.retyped(model, dtype, TensorProto.FLOAT)
    others = [helper.tensor_dtype_to_np_dtype(dtype) for dtype in OTHER_FLOATS]
    return model, {
        name: each.astype(np.float32) if each.dtype in others else each for name, each in inputs.items()
    }


def _nudged(inputs: Feed, rounding: float) -> Iterator[Feed]:
    """Yields the inputs with each float moved a little up or down. Every other feed moves only the first input."""
    random = np.random.default_rng(0)
    floats = [name for name, array in inputs.items() if is_float(array) and array.dtype.kind != "c"]
    for turn in range(_NUDGES if floats else 0):
        steps = {
            name: rounding * random.uniform(-2, 2, inputs[name].shape)
            for name in (floats[:1] if turn % 2 else floats)
        }
        for sign in (1, -1):
            yield inputs | {
                name: np.asarray(_as_float64(inputs[name]) * (1 + sign * step)).astype(inputs[name].dtype)
                for name, step in steps.items()
            }


def _has_many_answers(model: ModelProto) -> bool:
    """Whether ONNX leaves an output to chance or to the runtime."""
    return any(
        node.op_type.startswith(_RANDOM)
        or (node.op_type == "Dropout" and (len(node.input) > 2 or len(node.output) > 1))
        or (node.op_type == "TopK" and any(each.name == "sorted" and not each.i for each in node.attribute))
        for node in all_nodes(model)
    )


def _is_close(found: object, expected: Array, tolerance: float, slack: Array | float = 0) -> bool:
    """Axes of length 1 are ignored, since some runtimes have no rank 0 or no batch axis."""
    if not isinstance(found, np.ndarray) or not _is_numeric(found):
        return False
    if np.squeeze(found).shape != np.squeeze(expected).shape:
        return found.size == expected.size == 0
    theirs, ours = _as_float64(found).reshape(expected.shape), _as_float64(expected)
    finite = np.isfinite(ours)
    allowed = tolerance * max(_largest(ours[finite]), _SMALLEST_SCALE) if is_float(expected) else 0
    # Counts and truncated values are wrong if one is off by a half, however large the others are.
    if (
        tolerance <= _PRECISIONS["float16"][0]
        and _largest(ours[finite]) <= _LARGEST_FOR_FLOAT16
        and _is_whole(ours[finite])
    ):
        allowed = min(allowed, 0.5)
    with np.errstate(invalid="ignore"):
        return bool(np.all((np.abs(theirs - ours) <= allowed + slack) | ~finite))


def _is_whole(array: Array) -> bool:
    return bool(np.all(array == array.round()))


def _is_numeric(item: object) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind not in "OUSc"


def _as_float64(array: Array) -> Array:
    return array.astype(np.float64)


def _largest(array: Array) -> float:
    return float(np.abs(_as_float64(array)).max(initial=0))
