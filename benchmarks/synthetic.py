"""Generated models of any size."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.builders import graph, model, value, varint

_WIDTH = 16
_BLOCK_NODES = 10


def chain_model(path: Path, nodes: int) -> Path:
    """Look-alike attention blocks of ten nodes, each with its own small weights."""
    rng = np.random.default_rng(0)
    steps, weights, state = [], [], "x"
    for index in range(nodes // _BLOCK_NODES):
        scope = f"/stage.{index // 100}/layer.{index % 100}/"
        weights += [
            numpy_helper.from_array(rng.normal(size=shape).astype(np.float32), scope + name)
            for name, shape in (("w", (_WIDTH, _WIDTH)), ("b", (_WIDTH,)), ("gain", (_WIDTH,)))
        ]
        for op_type, inputs, output, attributes in (
            ("MatMul", ["", "w"], "projected", {}),
            ("Add", ["projected", "b"], "query", {}),
            ("Transpose", ["query"], "key", {"perm": [0, 2, 1]}),
            ("MatMul", ["query", "key"], "scores", {}),
            ("Softmax", ["scores"], "shares", {}),
            ("MatMul", ["shares", ""], "mixed", {}),
            ("Shape", [""], "shape", {}),
            ("Reshape", ["mixed", "shape"], "reshaped", {}),
            ("Add", ["reshaped", ""], "residual", {}),
            ("LayerNormalization", ["residual", "gain"], "out", {}),
        ):
            names = [scope + name if name else state for name in inputs]
            steps.append(
                helper.make_node(op_type, names, [scope + output], f"{scope}{output}_op", **attributes)
            )
        state = scope + "out"
    shape = ["batch", 8, _WIDTH]
    onnx.save(model(graph(steps, [value("x", shape)], [value(state, shape)], weights)), path)
    return path


def heavy_model(path: Path, gigabytes: float, *, external: bool) -> Path:
    """A chain of 4096 by 4096 matrices, written a matrix at a time."""
    side = 4096
    matrix = np.random.default_rng(0).normal(size=(side, side)).astype(np.float32)
    count = round(gigabytes * 1e9 / matrix.nbytes + 0.5)
    steps = [
        helper.make_node("MatMul", [f"h{index}", f"w{index}"], [f"h{index + 1}"]) for index in range(count)
    ]
    proto = model(graph(steps, [value("h0", [1, side])], [value(f"h{count}", [1, side])]))
    data_path = path.with_suffix(".data")
    with (data_path if external else path).open("wb") as file:
        for index in range(count):
            matrix[0, 0] = index
            tensor = TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=matrix.shape)
            if external:
                tensor.data_location = TensorProto.EXTERNAL
                for key, entry in (
                    ("location", data_path.name),
                    ("offset", file.tell()),
                    ("length", matrix.nbytes),
                ):
                    tensor.external_data.add(key=key, value=str(entry))
                proto.graph.initializer.append(tensor)
            else:
                # Protobuf merges repeated graph fields, so each matrix can be a field of its own.
                head = tensor.SerializeToString() + varint(9 << 3 | 2) + varint(matrix.nbytes)
                head = varint(5 << 3 | 2) + varint(len(head) + matrix.nbytes) + head
                file.write(varint(7 << 3 | 2) + varint(len(head) + matrix.nbytes) + head)
            file.write(matrix.data)
    with path.open("ab") as file:
        file.write(proto.SerializeToString())
    return path
