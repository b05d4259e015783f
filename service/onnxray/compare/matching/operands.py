"""A node's attributes and constant operands by what they mean, however they are stored."""

import struct

import msgspec
import xxhash

from onnxray.compare.records import Change
from onnxray.report import Report
from onnxray.report.base import DEFAULT_DOMAIN, Json, Record
from onnxray.report.graph import PER_AXIS_DEFAULTS, Node, StoredTensor, Value

# Attributes by what they mean: one left unset equals one that spells out its default.


_CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv")
_WINDOWED = (*_CONVOLUTIONS, "AveragePool", "MaxPool", "LpPool", "MaxUnpool", "Col2Im")


def attribute_key(report: Report, node: Node) -> bytes:
    """Returns a key that is equal for nodes of one operator and opset whose attributes mean the same."""
    defaults = report.attribute_defaults.get(node.operator, {})
    telling = {
        name: value
        for name, value in _spelled_out(report, node).items()
        if value != defaults.get(name) and not _is_implied(node, name, value)
    }
    return msgspec.json.encode(telling, order="sorted")


def attribute_changes(base: Report, old: Node, head: Report, new: Node) -> dict[str, Change]:
    """Returns the attributes that differ, each side's unset ones standing for their defaults."""
    before = base.attribute_defaults.get(old.operator, {}) | _spelled_out(base, old)
    after = head.attribute_defaults.get(new.operator, {}) | _spelled_out(head, new)
    changes = {}
    for name in before | after:
        old_value, new_value = before.get(name), after.get(name)
        if old_value == new_value:
            continue
        # An attribute that only one opset has changes nothing while it is at its default.
        if name not in before and _is_unremarkable(head, new, name, new_value):
            continue
        if name not in after and _is_unremarkable(base, old, name, old_value):
            continue
        changes[name] = Change(old_value, new_value)
    return changes


def has_unread_attribute(node: Node) -> bool:
    return any(
        isinstance(value, dict) and value.get("hash", "") is None for value in node.attributes.values()
    )


def _spelled_out(report: Report, node: Node) -> dict[str, Json]:
    return {name: _without_ids(report, value) for name, value in node.attributes.items()}


def _without_ids(report: Report, value: Json) -> Json:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_ids(report, item) for item in value]
    if isinstance(value, dict) and "graph" in value:
        return "subgraph"  # Its nodes are compared like any others.
    if isinstance(value, dict) and "tensor" in value:
        tensor = report.tensors[value["tensor"]]
        return {"dtype": tensor.dtype, "shape": tensor.shape, "hash": tensor.hash}
    return value


def _is_unremarkable(report: Report, node: Node, name: str, value: Json) -> bool:
    return bool(value == report.attribute_defaults.get(node.operator, {}).get(name)) or _is_implied(
        node, name, value
    )


def _is_implied(node: Node, name: str, value: Json) -> bool:
    if node.op_type not in _WINDOWED or node.domain != DEFAULT_DOMAIN or not isinstance(value, list):
        return False
    if name == "kernel_shape":
        return node.op_type in _CONVOLUTIONS  # It can only repeat the weight's shape.
    return name in PER_AXIS_DEFAULTS and all(item == PER_AXIS_DEFAULTS[name] for item in value)


# Constant operands. A Constant node and an initializer are two ways to store one, and compare equal.


_INDEX_TYPES = ("int64", "int32", "bool", "string")
# Inputs that configure their operator although they are floats; most were attributes in early opsets.
_FLOAT_SETTINGS = {
    "Clip": (1, 2),
    "Dropout": (1,),
    "NonMaxSuppression": (3, 4),
    "OneHot": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "Upsample": (1,),
}
# Their int32 operands are quantized biases and zero points.
_QUANTIZED = ("DequantizeLinear", "QLinearConv", "QGemm")


class Constant(Record):
    """One use of a constant: a weight, or a setting that acts as an attribute, like Reshape's target."""

    layout: tuple[str | None, tuple[int | str | None, ...]]  # Type and shape.
    content: str | bytes | None  # Equal for equal elements; None if they could not be read.
    listed: list[Json] | None
    tensor: StoredTensor | None
    is_setting: bool

    def same_as(self, other: "Constant") -> bool:
        if self.tensor and other.tensor and self.tensor.hash and other.tensor.hash:
            return self.layout == other.layout and self.tensor.hash == other.tensor.hash
        return self.content is not None and self.content == other.content and self.layout == other.layout

    def shown(self, with_type: bool = False) -> Json:
        dtype, shape = self.layout
        if self.listed is not None and len(shape) <= 1 and not with_type:
            return self.listed if shape else self.listed[0]
        digest = self.content if isinstance(self.content, str) else None
        return {"dtype": dtype, "shape": list(shape), "hash": digest, "value": self.listed}


def read_constant(report: Report, value: Value, reader: Node | None, slot: int | str) -> Constant:
    """Describes a constant operand: an initializer, a Constant node's output, or a name that nothing defines."""
    listed = value.value
    content: str | bytes | None = None if listed is None else msgspec.msgpack.encode(listed)
    if value.tensor is None:
        if content is None:
            attributes = {} if value.producer is None else report.node(value.producer).attributes
            content = _unlisted_content(attributes)
        return Constant((value.dtype, tuple(value.shape or ())), content, listed, None, is_setting=True)
    tensor = report.tensors[value.tensor]
    is_setting = listed is not None and _configures(tensor, reader.op_type if reader else "", slot)
    return Constant((tensor.dtype, tuple(tensor.shape)), content or tensor.hash, listed, tensor, is_setting)


def _unlisted_content(attributes: dict[str, Json]) -> str | bytes:
    """Hashes a Constant node's long list, to the hash that a stored tensor of the same elements has."""
    for name, code, number in (("value_ints", "q", int), ("value_floats", "f", float)):
        elements = attributes.get(name)
        if isinstance(elements, dict):
            return str(elements["hash"])
        if elements:
            return xxhash.xxh3_128_hexdigest(struct.pack(f"<{len(elements)}{code}", *map(number, elements)))
    return msgspec.json.encode(attributes)


def _configures(tensor: StoredTensor, op_type: str, slot: int | str) -> bool:
    if op_type in _QUANTIZED:
        return False
    if tensor.dtype in _INDEX_TYPES or slot in _FLOAT_SETTINGS.get(op_type, ()):
        return True
    # Exporters write the numbers of a formula, such as an epsilon, as Constant nodes.
    return tensor.kind == "constant" and not tensor.shape
