"""What really flows through a model in ONNX Runtime: a reference that shares no logic with the analysis."""

import math
import os
import tempfile

import numpy as np
import onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def run_everything(model, dims=None, feeds=None):
    """The value of every input and every node's output in the main graph. Inputs not fed are ones."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    stored = {tensor.name for tensor in graph.initializer}
    feeds = dict(feeds or {})
    for port in graph.input:
        if port.name not in stored and port.name not in feeds:
            declared = port.type.tensor_type
            shape = [
                dim.dim_value if dim.dim_value > 0 else (dims or {}).get(dim.dim_param, 1)
                for dim in declared.shape.dim
            ]
            feeds[port.name] = np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    produced = [name for node in graph.node for name in node.output if name]
    declared_outputs = {port.name for port in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in produced if name not in declared_outputs)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(copy, f"{folder}/model.onnx", save_as_external_data=True, location="data")
        values = onnxruntime.InferenceSession(f"{folder}/model.onnx", options).run(produced, feeds)
    return feeds | {
        name: value for name, value in zip(produced, values, strict=True) if isinstance(value, np.ndarray)
    }


def real_macs(model, flowed):
    """Of the main graph, without Einsum and Attention."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    shapes |= {name: value.shape for name, value in flowed.items()}
    return sum(_macs(node, shapes) for node in model.graph.node)


def _macs(node, shapes):
    def operand(index):
        return shapes[node.input[index]]

    def output():
        return math.prod(shapes[node.output[0]])

    match node.op_type:
        case "Conv" | "ConvInteger" | "QLinearConv":
            return output() * math.prod(operand(3 if node.op_type == "QLinearConv" else 1)[1:])
        case "ConvTranspose":
            return math.prod(operand(0)) * math.prod(operand(1)[1:])
        case "MatMul" | "MatMulInteger" | "QLinearMatMul" | "MatMulNBits":
            return output() * operand(0)[-1]
        case "Gemm" | "QGemm":
            transposed = any(attribute.name == "transA" and attribute.i for attribute in node.attribute)
            return output() * operand(0)[0 if transposed else 1]
        case "LSTM" | "GRU" | "RNN" | "DynamicQuantizeLSTM":
            return math.prod(operand(0)[:2]) * (math.prod(operand(1)) + math.prod(operand(2)))
    return 0


def contradicts(inferred, real):
    return inferred is not None and (
        len(inferred) != len(real)
        or any(size not in (None, true) for size, true in zip(inferred, real, strict=True))
    )


def compare_with_runtime(report, flowed):
    """The main graph's outputs that were inferred wrongly, and those that were left partly unknown."""
    wrong, unknown = [], []
    for value in (value for node in report.nodes if node.graph == 0 for value in node.outputs):
        if value.name in flowed:
            real = flowed[value.name]
            dtype = "string" if real.dtype.kind in "OU" else real.dtype.name
            if contradicts(value.shape, real.shape) or value.dtype not in (None, dtype):
                wrong.append((value.name, value.dtype, value.shape, dtype, real.shape))
            elif value.dtype is None or value.shape is None or None in value.shape:
                unknown.append(value.name)
    return wrong, unknown
