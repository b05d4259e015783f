"""Read from the graph what each input is for, so that generated values and sizes suit it."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from onnxray.report.base import Json
from onnxray.report.graph import Node, Value
from onnxray.running.dataflow import Dataflow, origin

# For each place along a value's last axis, the input's column that lies there, or None for another input's.
# None as a whole means that the columns are not told apart.
Columns = list[int | None] | None

_WIDEST_TABLE = 1000


def all_columns(value: Value) -> Columns:
    width = _width(value)
    return list(range(width)) if width and len(value.shape or ()) == 2 else None


def columns_after(node: Node, slot: int, columns: Columns) -> Columns:
    """Returns the columns of a node's output, given those of one of its inputs."""
    if columns is None:
        return None
    along_columns = node.attributes.get("axis") in (1, -1)
    if node.op_type == "ArrayFeatureExtractor" or (node.op_type == "Gather" and along_columns):
        picks = node.inputs[1].value if len(node.inputs) > 1 else None
        if picks and all(isinstance(pick, int) and -len(columns) <= pick < len(columns) for pick in picks):
            return [columns[pick] for pick in picks]
    elif node.op_type == "Concat" and along_columns:
        widths = [_width(value) for value in node.inputs]
        if None not in widths:
            before, after = (sum(filter(None, part)) for part in (widths[:slot], widths[slot + 1 :]))
            return [*[None] * before, *columns, *[None] * after]
    return columns


def _width(value: Value) -> int | None:
    width = value.shape[-1] if value.shape else None
    return width if isinstance(width, int) and width <= _WIDEST_TABLE else None


Meaning = Literal["data", "mask", "positions", "length"]

_MOST_FOLLOWED = 300
# Operators that pass on the elements of their first input, and those that do so for any input.
_MOVERS = set(
    """Identity Cast CastLike Reshape Unsqueeze Squeeze Flatten Transpose Expand Tile Slice Split Gather
    ArrayFeatureExtractor Imputer StringNormalizer Tokenizer""".split()
)
_JOINERS = {"Concat", "Where"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div"}
_SHAPE_KEEPERS = _ELEMENTWISE | set(
    """Identity Cast QuantizeLinear DequantizeLinear DynamicQuantizeLinear Clip Relu Resize Dropout
    Scaler Imputer Normalizer""".split()
)
# For an operator that looks values up: which input holds the indices, and which the table.
_TABLE_OF_INDICES = {
    (name, 1): 0
    for name in "Gather GatherElements GatherBlockQuantized ScatterElements ArrayFeatureExtractor".split()
} | {("EmbedLayerNormalization", 0): 2, ("EmbedLayerNormalization", 1): 4}
_CATEGORY_ATTRIBUTES = """keys_strings keys_int64s keys_floats cats_strings cats_int64s pool_strings
    pool_int64s string_vocabulary int64_vocabulary""".split()
_NAMED_MEANINGS: list[tuple[str, Meaning]] = [
    (r"mask", "mask"),
    (r"position|(^|_)pos(_|$)", "positions"),
    (r"(^|_|seq)len(gths?|s)?($|_|\W)", "length"),
]


@dataclass
class InputRole:
    meaning: Meaning = "data"
    table_rows: int | None = None  # Of the smallest table that it indexes.
    compared_with: list[Json] = field(default_factory=list)
    # The values that an encoder knows, by column; None stands for every column.
    categories: dict[int | None, list[Json]] = field(default_factory=dict)
    is_text: bool = False  # It is split into words.
    axis_sizes: dict[int, int] = field(default_factory=dict)  # The sizes that weights demand, by axis.


def input_roles(flow: Dataflow) -> dict[str, InputRole]:
    values = {value.name: value for value in flow.report.graphs[0].inputs}
    return {
        port.name: read_role(flow, values[port.name], len(port.shape or ()))
        if port.name in values
        else InputRole()
        for port in flow.report.summary.inputs
    }


def read_role(flow: Dataflow, value: Value, rank: int | None) -> InputRole:
    role = InputRole()
    role.meaning = next(
        (meaning for pattern, meaning in _NAMED_MEANINGS if re.search(pattern, value.name.lower())), "data"
    )
    for node, slot, columns in _uses(flow, value):
        _learn_from_use(role, node, slot, columns)
    if rank:
        role.axis_sizes = _demanded_sizes(flow, value, rank)
    return role


def _uses(flow: Dataflow, start: Value) -> Iterator[tuple[Node, int, Columns]]:
    """Yields each node that reads the input's elements, the slot, and which columns it reads there."""
    pending = deque([(start, all_columns(start))])
    seen = {origin(start)}
    while pending and len(seen) < _MOST_FOLLOWED:
        value, columns = pending.popleft()
        for node, slot in flow.readers(value):
            yield node, slot, columns
            if node.op_type in _JOINERS or (slot == 0 and node.op_type in _MOVERS):
                passed_on = columns_after(node, slot, columns)
                if passed_on is None or any(column is not None for column in passed_on):
                    pending += [(output, passed_on) for output in node.outputs if origin(output) not in seen]
                    seen.update(map(origin, node.outputs))


def _learn_from_use(role: InputRole, node: Node, slot: int, columns: Columns) -> None:
    if (table := _TABLE_OF_INDICES.get((node.op_type, slot))) is not None:
        default_axis = -1 if node.op_type == "ArrayFeatureExtractor" else 0
        axis = node.attributes.get("axis", node.attributes.get("gather_axis", default_axis))
        if rows := _size(node, table, axis):
            role.table_rows = min(rows, role.table_rows or rows)
    elif node.op_type == "Equal" and len(node.inputs) == 2:
        other = node.inputs[1 - slot]
        if other.constant == "always" and other.value and len(other.value) == 1:
            role.compared_with += other.value
    elif node.op_type in ("LSTM", "GRU", "RNN") and slot == 4:
        role.meaning = "length"
    elif node.op_type == "Tokenizer":
        role.is_text = True
    for name in _CATEGORY_ATTRIBUTES:
        known = node.attributes.get(name)
        known = known.get("first") if isinstance(known, dict) else known
        if known and isinstance(known, list):
            read = [None] if columns is None else [column for column in columns if column is not None]
            role.categories = dict.fromkeys(read, known) | role.categories


def _demanded_sizes(flow: Dataflow, start: Value, rank: int) -> dict[int, int]:
    """Follows the input to the first layers, whose weights fix its channels or features."""
    sizes: dict[int, int] = {}
    # Each value, with the input's axis that lies at each of its own.
    pending: deque[tuple[Value, list[int | None]]] = deque([(start, list(range(rank)))])
    for _ in range(_MOST_FOLLOWED):
        if not pending:
            break
        value, axes = pending.popleft()
        for node, slot in flow.readers(value):
            for axis, size in _demands(node, slot).items():
                if size and -rank <= axis < rank and (own_axis := axes[axis]) is not None:
                    sizes.setdefault(own_axis, size)
            order = node.attributes.get("perm", list(reversed(range(rank))))
            if not node.outputs or len(node.outputs[0].shape or axes) != rank:
                continue
            if node.op_type == "Transpose" and _is_permutation(order, rank):
                pending.append((node.outputs[0], [axes[int(axis)] for axis in order]))
            elif node.op_type in _SHAPE_KEEPERS and slot == 0:
                pending.append((node.outputs[0], axes))
            elif node.op_type == "Pad" and slot == 0 and rank >= 3:
                # Of the padded value, only the channels are still the input's.
                channels = (1, 3) if rank == 4 else (1,)
                pending.append(
                    (node.outputs[0], [axes[at] if at in channels else None for at in range(rank)])
                )
    return sizes


def _is_permutation(order: Json, rank: int) -> bool:
    return isinstance(order, list) and len(order) == rank and all(axis in order for axis in range(rank))


def _demands(node: Node, slot: int) -> dict[int, int | None]:
    if node.op_type in _ELEMENTWISE and len(node.inputs) == 2:
        other = node.inputs[1 - slot]
        shape = other.shape if other.constant == "always" and other.shape else []
        return {
            axis - len(shape): size for axis, size in enumerate(shape) if isinstance(size, int) and size > 1
        }
    if slot != 0:
        return {}
    weights = 3 if node.op_type.startswith("QLinear") else 1
    if weights >= len(node.inputs) or node.inputs[weights].constant != "always":
        return {}
    match node.op_type:
        case "Conv" | "ConvInteger" | "QLinearConv" | "FusedConv":
            groups = node.attributes.get("group", 1)
            return {1: (_size(node, weights, 1) or 0) * groups if isinstance(groups, int) else None}
        case "ConvTranspose" | "BatchNormalization" | "InstanceNormalization":
            return {1: _size(node, 1, 0)}
        case "MatMul" | "MatMulInteger" | "QLinearMatMul":
            return {-1: _size(node, weights, -2)}
        case "Gemm":
            depth = _size(node, 1, 1 if node.attributes.get("transB") else 0)
            return {0 if node.attributes.get("transA") else 1: depth}
        case "LSTM" | "GRU" | "RNN" | "LayerNormalization":
            return {-1: _size(node, 1, -1)}
    return {}


def _size(node: Node, slot: int, axis: Json) -> int | None:
    shape = (node.inputs[slot].shape if slot < len(node.inputs) else None) or []
    size = shape[axis] if isinstance(axis, int) and -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None
