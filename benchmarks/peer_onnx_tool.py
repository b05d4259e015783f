"""Time onnx-tool on a model, in its own environment: peer_onnx_tool.py MODEL RUNS [DIM=SIZE ...]"""

import sys
import time

import numpy as np
import onnx
import onnx_tool


def profile(path: str, dims: dict[str, int]) -> None:
    model = onnx_tool.Model(path)
    graph = model.mproto.graph
    stored = {tensor.name for tensor in graph.initializer}
    feeds = {}
    for port in graph.input:
        if port.name not in stored:
            declared = port.type.tensor_type
            shape = [dim.dim_value or dims.get(dim.dim_param, 1) for dim in declared.shape.dim]
            feeds[port.name] = np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    model.graph.shape_infer(feeds)
    model.graph.profile()


if __name__ == "__main__":
    given = {name: int(size) for name, size in (argument.split("=") for argument in sys.argv[3:])}
    for _ in range(int(sys.argv[2])):
        start = time.perf_counter()
        profile(sys.argv[1], given)
        print(time.perf_counter() - start)
