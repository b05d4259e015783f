"""Groups of nodes that an engine may take as a whole, though it refuses one of them alone."""

import math
from collections.abc import Iterator, Sequence

from onnxray.analysis.uses.products import Readers
from onnxray.report.compatibility import RECURRENT, Pattern
from onnxray.report.graph import Node, Value

_INTEGER_PRODUCTS: dict[str, Pattern] = {"MatMulInteger": "dynamic_matmul", "ConvInteger": "dynamic_conv"}


class Patterns:
    def __init__(self, nodes: Sequence[Node], readers: Readers, graph_outputs: set[int | None]) -> None:
        self._nodes = nodes
        self._readers = readers
        self._graph_outputs = graph_outputs

    def around(self, node: Node) -> Iterator[tuple[int, Pattern]]:
        """Yields the ids of the nodes that need the pattern that has this one at its centre."""
        if node.op_type == "Transpose":
            yield from ((each.id, "rank6_transpose") for each in self._reducible_transpose(node))
            yield from ((each.id, "rank6_unfold") for each in self._unfold(node))
            yield from ((each.id, "channel_shuffle") for each in self._channel_shuffle(node))
            return
        if node.op_type in RECURRENT:
            if self._is_as_torch_exports_it(node):
                yield node.id, "torch_recurrence"
            return
        if node.op_type == "Slice":  # Its result is empty.
            concat = self.sole_reader(node, "Concat")
            if (
                concat
                and concat.outputs
                and node.outputs[0].static == "always"
                and 0 not in (concat.outputs[0].shape or (0,))
            ):
                yield from ((each.id, "empty_slice") for each in (node, concat))
            return
        if node.op_type == "Erf":
            if self._is_gelu(node):
                yield node.id, "gelu"
            return
        products = [each for each in self._readers.get(node.id, ()) if each.op_type != "Mul"]
        if products and all(self._is_rescaled(each, node) for each in products):
            yield node.id, _INTEGER_PRODUCTS[products[0].op_type]
            yield from ((each.id, _INTEGER_PRODUCTS[each.op_type]) for each in products)

    def rms_norm_weighting(self, reciprocal: Node) -> Node | None:
        """Returns the last Mul of weight * (x * (1 / sqrt(mean(x ** 2) + epsilon))), as PyTorch exports that."""
        node: Node | None = reciprocal
        for op_type in ("Sqrt", "Add", "ReduceMean", "Pow"):
            node = self._producer(node.inputs[0], op_type) if node and node.inputs else None
        scaling = self.sole_reader(reciprocal, "Mul")
        weighting = self.sole_reader(scaling, "Mul")
        if not (
            node and scaling and weighting and node.inputs and node.inputs[0].name == scaling.inputs[0].name
        ):
            return None
        return weighting if any(value.constant == "always" for value in weighting.inputs) else None

    def _is_gelu(self, erf: Node) -> bool:
        """Whether it is in x * (1 + erf(x / sqrt(2))) * 0.5, whatever the order of the factors."""
        scaling = self._producer(erf.inputs[0], "Div", "Mul") if erf.inputs else None
        product = self.sole_reader(self.sole_reader(erf, "Add"), "Mul")
        if scaling is None or product is None or not scaling.inputs:
            return False
        x = scaling.inputs[0].name
        if (last := self.sole_reader(product, "Mul")) and (_reads(product, x) or _reads(last, x)):
            return True
        return any(_reads(self._producer(value, "Mul"), x) for value in product.inputs)

    def _reducible_transpose(self, transpose: Node) -> tuple[Node, ...]:
        """Returns it with its Reshapes, if the first two axes stay in their places, or one of length 1 does."""
        data, order = transpose.inputs[0], transpose.attributes.get("perm")
        before = self._producer(self._before_quantizers(data), "Reshape")
        after = self.sole_reader(self._past_quantizers(transpose), "Reshape")
        if before is None or after is None or not isinstance(order, list) or len(order) != 6:
            return ()
        ends = (*before.inputs[:1], *after.outputs)
        if self.sole_reader(self._past_quantizers(before), "Transpose") is None or any(
            len(end.shape or ()) > 5 for end in ends
        ):
            return ()
        has_idle_axis = any(size == 1 and order[axis] == axis for axis, size in enumerate(data.shape or ()))
        return (before, transpose, after) if order[:2] == [0, 1] or has_idle_axis else ()

    def _unfold(self, transpose: Node) -> tuple[Node, ...]:
        """Returns it with its Gather and its Reshape, if the Gather only splits the last of five axes in two."""
        gather, after = self._producer(transpose.inputs[0], "Gather"), self.sole_reader(transpose, "Reshape")
        if gather is None or after is None or len(gather.inputs) != 2 or not after.outputs:
            return ()
        data, indices = (value.shape or [] for value in gather.inputs)
        order = transpose.attributes.get("perm")
        is_split = (
            len(data) == 5
            and len(indices) == 2
            and gather.attributes.get("axis") in (4, -1)
            and gather.inputs[1].constant != "never"
            and data[4] == math.prod(size for size in indices if isinstance(size, int))
        )
        stays = isinstance(order, list) and order[:3] == [0, 1, 2] and len(after.outputs[0].shape or ()) < 6
        is_chain = self.sole_reader(gather, "Transpose") is transpose
        return (gather, transpose, after) if is_split and stays and is_chain else ()

    def _channel_shuffle(self, transpose: Node) -> tuple[Node, ...]:
        """Returns it with its Reshapes, if they split an image's channels into groups and join them again."""
        before, after = (
            self._producer(transpose.inputs[0], "Reshape"),
            self.sole_reader(transpose, "Reshape"),
        )
        if before is None or after is None or transpose.attributes.get("perm") != [0, 2, 1, 3, 4]:
            return ()
        ports = (*before.inputs[:1], *before.outputs, *after.outputs)
        shapes = [port.shape or [] for port in ports]
        is_of_an_image = list(map(len, shapes)) == [4, 5, 4] and shapes[0] == shapes[2]
        return (before, transpose, after) if is_of_an_image and shapes[0][2:] == shapes[1][3:] else ()

    def _is_as_torch_exports_it(self, node: Node) -> bool:
        """Whether it has only PyTorch's settings, and the axis of directions is taken out of its result."""
        settings, sequence = node.attributes, node.outputs[0].name if node.outputs else ""
        readers = [each for each in self._readers.get(node.id, ()) if _reads(each, sequence)]
        is_ordinary = (
            all(value.constant == "always" for value in node.inputs[1:4] if value.name)
            and not any(value.name for value in (*node.inputs[4:5], *node.inputs[7:]))
            and not any(map(settings.get, ("layout", "clip", "input_forget")))
            and (node.op_type != "GRU" or settings.get("linear_before_reset") == 1)
        )
        if not is_ordinary or len(readers) != 1:
            return False
        if settings.get("direction") != "bidirectional":
            return settings.get("direction") != "reverse" and readers[0].op_type == "Squeeze"
        is_interleaved = readers[0].attributes.get("perm") == [0, 2, 1, 3]
        return is_interleaved and self.sole_reader(readers[0], "Reshape") is not None

    def _is_rescaled(self, product: Node, quantizer: Node) -> bool:
        """Whether it multiplies by stored weights, and is cast and scaled as ONNX Runtime's quantizer writes it."""
        if product.op_type not in _INTEGER_PRODUCTS or len(product.inputs) < 3:
            return False
        data, weight, zero_point = product.inputs[:3]
        rescaling = self.sole_reader(self.sole_reader(product, "Cast"), "Mul")
        if (
            rescaling is None
            or weight.constant != "always"
            or not data.producer == zero_point.producer == quantizer.id
        ):
            return False
        scales = (self._producer(value, "Mul") for value in rescaling.inputs)
        has_rank = len(weight.shape or ()) == (2 if product.op_type == "MatMulInteger" else 4)
        return has_rank and any(_reads(scale, quantizer.outputs[1].name) for scale in scales)

    def _before_quantizers(self, value: Value) -> Value:
        """Returns the value that a QuantizeLinear and a DequantizeLinear made this one from, or else itself."""
        last = self._producer(value, "DequantizeLinear")
        first = self._producer(last.inputs[0], "QuantizeLinear") if last and last.inputs else None
        return first.inputs[0] if first and first.inputs else value

    def _past_quantizers(self, node: Node) -> Node:
        return self.sole_reader(self.sole_reader(node, "QuantizeLinear"), "DequantizeLinear") or node

    def _producer(self, value: Value, *op_types: str) -> Node | None:
        node = None if value.producer is None else self._nodes[value.producer]
        return node if node and node.op_type in op_types else None

    def sole_reader(self, node: Node | None, op_type: str | None = None) -> Node | None:
        if node is None or node.id in self._graph_outputs:
            return None
        readers = self._readers.get(node.id, ())
        return readers[0] if len(readers) == 1 and op_type in (None, readers[0].op_type) else None


def _reads(node: Node | None, name: str) -> bool:
    return node is not None and any(value.name == name for value in node.inputs)
