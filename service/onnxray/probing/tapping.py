"""A float32 model whose inner values can be read, and given the errors that a less precise engine would give them."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, shape_inference

from onnxray.report.dtypes import LARGEST_FLOAT
from onnxray.running.runtimes.base import Feed

_LARGEST_INTEGER = 2**31 - 1  # Many engines hold int64 as int32.
# A function such as a sigmoid is off by a step at 1 however small its result. A rounding spans four such steps.
_ABSOLUTE_SHARE = 0.25


class Tapped:
    def __init__(self, model: ModelProto) -> None:
        self.model = shape_inference.infer_shapes(model)
        graph = self.model.graph
        types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        from_data = {port.name for port in graph.input}
        self._floats: list[str] = []
        self._inner: list[str] = []
        nodes: list[NodeProto] = []
        for node in graph.node:
            nodes.append(node)
            if from_data.isdisjoint(node.input) or node.op_type in ("Shape", "Size"):
                continue
            from_data.update(filter(None, node.output))
            for position, name in enumerate(node.output):
                if types.get(name) in (TensorProto.FLOAT, TensorProto.INT64):
                    self._inner.append(name)
                if types.get(name) == TensorProto.FLOAT:
                    self._floats.append(name)
                    node.output[position] = f"{name} exact"
                    nodes.append(
                        helper.make_node("Mul", [f"{name} exact", f"{name} factor"], [f"{name} scaled"])
                    )
                    nodes.append(helper.make_node("Add", [f"{name} scaled", f"{name} offset"], [name]))
        self.model.graph.CopyFrom(
            helper.make_graph(
                nodes,
                graph.name,
                [
                    *graph.input,
                    *(
                        helper.make_tensor_value_info(name, TensorProto.FLOAT, [])
                        for name in self.errors(0, 0)
                    ),
                ],
                [
                    *graph.output,
                    *(helper.make_tensor_value_info(name, types[name], None) for name in self._inner),
                ],
                graph.initializer,
            )
        )

    def errors(self, rounding: float, seed: int) -> Feed:
        """Returns the added inputs, which move each inner float by about that share of itself."""
        random = np.random.default_rng(seed)
        feed: Feed = {}
        for name in self._floats:
            relative, absolute = rounding * random.uniform(-1, 1, 2)
            feed[f"{name} factor"] = np.asarray(1 + relative, np.float32)
            feed[f"{name} offset"] = np.asarray(_ABSOLUTE_SHARE * absolute, np.float32)
        return feed

    def overflows(self, outputs: Feed, precision: str) -> bool:
        """Whether an inner value is finite, and too large for an engine of that precision."""
        for name in self._inner:
            values = np.abs(np.asarray(outputs[name], np.float64))
            largest = values[np.isfinite(values)].max(initial=0)
            if name not in self._floats and largest > _LARGEST_INTEGER:
                return True
            if name in self._floats and precision == "float16" and largest > LARGEST_FLOAT["float16"]:
                return True
        return False
