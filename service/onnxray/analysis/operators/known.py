"""What is known of a value, and the call that a shape rule sees."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy

from msgspec import Struct
from onnx import TypeProto, helper
from onnx.defs import OpSchema

from onnxray.analysis.reading.attributes import element_count, plain_elements
from onnxray.analysis.reading.dtypes import Array, describe_type
from onnxray.analysis.reading.source import Attribute, Opsets
from onnxray.modelfile.editing import item_type
from onnxray.report.base import Json, Shape
from onnxray.report.dtypes import DTYPES
from onnxray.report.graph import MAX_LISTED_ELEMENTS, Fixity

# Values are carried along only up to this size: enough for shapes, axes and pads.
CARRIED_ELEMENTS = 64

NEVER, WHEN_FIXED, ALWAYS = 0, 1, 2
FIXITY_NAMES: tuple[Fixity, ...] = ("never", "when_fixed", "always")

Dims = tuple[int | None, ...]

# A rule reads attributes and shapes as its operator defines them; a broken node makes it raise one of these.
BROKEN_NODE_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class InvalidNodeError(Exception):
    """The node cannot run on inputs of these types and shapes."""


class Known(Struct, eq=False, gc=False):
    """Immutable once interned, after which equal knowledge is the same object."""

    dtype: str | None = None
    shape: Dims | None = None
    data: Array | None = None
    placeholders: Array | None = None  # True where an element of `data` is only a placeholder.
    container: TypeProto | None = None  # The type of anything but a tensor.
    items: tuple["Known", ...] | None = None  # Of a sequence.
    constant: int = NEVER
    static: int = NEVER
    free_rank: bool = False  # Even its rank could be another with other inputs to the model.
    # Set by interning.
    listed_shape: Shape = None
    listed_value: list[Json] | None = None
    tensor_type: TypeProto | None = None  # Set on first use.

    @property
    def elements(self) -> int | None:
        return element_count(self.shape)

    @property
    def complete(self) -> bool:
        """Whether there is nothing more to learn of its type and shape."""
        if self.container is not None:
            return True
        return self.dtype is not None and self.shape is not None and None not in self.shape

    @property
    def whole_data(self) -> Array | None:
        return self.data if self.placeholders is None else None

    def integers(self) -> list[int | None] | None:
        """Its elements, None where unknown; None if not even their number is known."""
        if self.data is None or self.data.dtype.kind not in "iub":
            count = self.elements
            return [None] * count if count is not None and count <= CARRIED_ELEMENTS else None
        numbers = self.data.ravel().tolist()
        if self.placeholders is None:
            return [int(number) for number in numbers]
        return [
            None if is_placeholder else int(number)
            for number, is_placeholder in zip(numbers, self.placeholders.flat, strict=True)
        ]

    def without_data(self) -> "Known":
        items = self.items and tuple(item.without_data() for item in self.items)
        return Known(self.dtype, self.shape, container=self.container, items=items)

    def type_proto(self) -> TypeProto:
        if self.container is not None:
            return self.container
        if self.tensor_type is None:
            self.tensor_type = TypeProto()
            if self.dtype in DTYPES:
                tensor = self.tensor_type.tensor_type
                tensor.elem_type = DTYPES[self.dtype].code
                if self.shape is not None:
                    tensor.shape.SetInParent()
                    add_dim = tensor.shape.dim.add
                    for size in self.shape:
                        add_dim(dim_value=size)
        return self.tensor_type


def tensor(dtype: str | None, shape: Iterable[int | None] | None) -> Known:
    return Known(dtype, None if shape is None else tuple(shape))


def from_type(proto: TypeProto, dims: dict[str, int] | None = None) -> Known:
    """Dimension names take their sizes from `dims`."""
    dtype, shape = describe_type(proto)
    if shape is None:
        known = Known(dtype)
    else:
        known = tensor(dtype, [(dims or {}).get(size) if isinstance(size, str) else size for size in shape])
    if proto.WhichOneof("value") not in ("tensor_type", "sparse_tensor_type", None):
        known.container = _with_sizes(proto, dims) if dims else proto
    return known


def _with_sizes(proto: TypeProto, dims: dict[str, int]) -> TypeProto:
    sized = deepcopy(proto)
    for dim in item_type(sized).tensor_type.shape.dim:
        if dim.dim_param in dims:
            dim.dim_value = dims[dim.dim_param]
    return sized


def sequence(items: Sequence[Known], dtype: str | None) -> Known:
    common = merge(items) if items else Known(dtype)
    known = from_type(helper.make_sequence_type_proto(common.type_proto()))
    known.items = tuple(item.without_data() for item in items)
    return known


def merge(alternatives: Sequence[Known]) -> Known:
    """What holds whichever of them a value turns out to be."""
    first = alternatives[0]
    if all(other is first for other in alternatives):
        return first
    dtype = next((other.dtype for other in alternatives if other.dtype), None)
    containers = [other.container for other in alternatives if other.container is not None]
    if containers:
        same = len(containers) == len(alternatives) and all(other == containers[0] for other in containers)
        return from_type(containers[0] if same else without_shapes(containers[0]))
    shapes = [other.shape for other in alternatives if other.shape is not None]
    if len(shapes) < len(alternatives) or len({len(shape) for shape in shapes}) > 1:
        return Known(dtype)
    return tensor(dtype, [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)])


def without_shapes(proto: TypeProto) -> TypeProto:
    bare = deepcopy(proto)
    item = item_type(bare)
    if item.HasField("tensor_type"):
        item.tensor_type.ClearField("shape")
    return bare


class Interner:
    def __init__(self) -> None:
        self._seen: dict[object, Known] = {}

    def __call__(self, known: Known, constant: int, static: int, *, free_rank: bool = False) -> Known:
        key = (_content(known), constant, static, free_rank)
        found = self._seen.get(key)
        if found is None:
            found = self._seen[key] = Known(
                known.dtype,
                known.shape,
                known.data,
                known.placeholders,
                known.container,
                known.items,
                constant,
                static,
                free_rank,
            )
            found.listed_shape = None if known.shape is None else list(known.shape)
            data = known.whole_data
            found.listed_value = (
                plain_elements(data) if data is not None and data.size <= MAX_LISTED_ELEMENTS else None
            )
        return found


def _content(known: Known) -> object:
    data, placeholders = known.data, known.placeholders
    return (
        known.dtype,
        known.shape,
        None if data is None else tuple(data.flat) if data.dtype.kind == "O" else data.tobytes(),
        None if placeholders is None else placeholders.tobytes(),
        None if known.container is None else known.container.SerializeToString(),
        None if known.items is None else tuple(map(_content, known.items)),
    )


class Call(Struct, gc=False):
    op_type: str
    domain: str
    opsets: Opsets
    schema: OpSchema | None
    attributes: Sequence[Attribute]
    inputs: Sequence[Known | None]  # None where an optional one is omitted.
    outputs: Sequence[bool]  # Whether each is used.

    def input(self, index: int) -> Known | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def dtype(self, index: int) -> str | None:
        known = self.input(index)
        return known.dtype if known else None

    def shape(self, index: int) -> Dims | None:
        known = self.input(index)
        return known.shape if known else None

    def dims(self, index: int, rank: int) -> Dims:
        """The shape of an input that must have this rank."""
        shape = self.shape(index)
        if shape is not None and len(shape) != rank:
            raise InvalidNodeError(f"input {index} has rank {len(shape)}, not {rank}")
        return (None,) * rank if shape is None else shape

    def integers(self, index: int) -> list[int | None] | None:
        known = self.input(index)
        return known.integers() if known else None

    def integer(self, index: int) -> int | None:
        """The value of an input that holds one integer, if it is known."""
        return (self.integers(index) or [None])[0]

    def setting(self, index: int, name: str) -> Json:
        """The integers of an input, or of the attribute that took its place in older opsets."""
        return self.integers(index) if self.input(index) else self.attribute(name)

    def attribute(self, name: str, default: Json = None) -> Json:
        for attribute in self.attributes:
            if attribute.name == name:
                return attribute.value
        return default


# A rule gives its node's first outputs, or None to leave the node to ONNX's own inference.
Rule = Callable[[Call], list[Known] | None]
RULES: dict[tuple[str, str], Rule] = {}


def rule(domain: str, *op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


def add(*sizes: int | None) -> int | None:
    return None if None in sizes else sum(size or 0 for size in sizes)


def multiply(*sizes: int | None) -> int | None:
    return element_count(sizes)


def divide(size: int | None, divisor: int | None) -> int | None:
    return None if size is None or not divisor else size // divisor


def broadcast(*shapes: Dims | None) -> Dims | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    if len(set(known)) == 1:
        return known[0]
    rank = max(map(len, known))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in known), strict=True):
        fixed = set(sizes) - {1, None}
        if len(fixed) > 1:
            raise InvalidNodeError(f"the shapes {[list(shape) for shape in known]} do not broadcast")
        result.append(fixed.pop() if fixed else None if None in sizes else 1)
    return tuple(result)
