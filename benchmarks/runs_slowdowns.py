"""Plant kinds of slowdown in real models, and see whether the true cause comes first while every core is busy."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from benchmarks.harness import Row, model_path, scratch
from benchmarks.runs_latency import busy_cores
from benchmarks.runs_models import analysed
from onnxray.modelfile.editing import set_nodes
from onnxray.report.input_sizes import InputSizes
from onnxray.running import run_model

_TRIALS = 3
_SIZES = {"mobilenetv2-script": InputSizes(), "minilm": InputSizes({"batch_size": 1, "sequence_length": 64})}
# A planted fault edits the model, and returns the names of the nodes that may be blamed for it.
Fault = Callable[[ModelProto], set[str]]


def relu6_as_max_and_min(model: ModelProto) -> set[str]:
    def replacement(clip: NodeProto) -> list[NodeProto]:
        x, low, high = clip.input
        return [_node(clip, "Max", [x, low]), _node(clip, "Min", [f"{clip.name}/Max", high], clip.output[0])]

    return _replace(model, _of_type(model, "Clip"), replacement)


def lost_stride(model: ModelProto) -> set[str]:
    """Every later node works on four times as many pixels, and a harmless edit lies among them."""
    strided = [node for node in _of_type(model, "Conv") if _attribute(node, "strides").ints == [2, 2]]
    _attribute(strided[2], "strides").ints[:] = [1, 1]
    name = strided[2].name
    _replace(
        model,
        _of_type(model, "Clip")[-3:-2],
        lambda clip: [_node(clip, "Relu", clip.input[:1], clip.output[0])],
    )
    del model.graph.value_info[:]
    return {name}


def depthwise_as_dense(model: ModelProto) -> set[str]:
    conv = [node for node in _of_type(model, "Conv") if _attribute(node, "group").i > 1][3]
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == conv.input[1])
    filters = numpy_helper.to_array(weight)
    dense = filters * np.eye(len(filters), dtype=np.float32)[:, :, None, None]
    weight.CopyFrom(numpy_helper.from_array(dense, weight.name))
    _attribute(conv, "group").i = 1
    return {conv.name}


def debug_outputs(model: ModelProto) -> set[str]:
    """The values before each activation are left as outputs."""
    clipped = {node.input[0] for node in _of_type(model, "Clip")}
    model.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in clipped
    )
    return {node.name for node in model.graph.node if node.output[0] in clipped}


def weights_as_inputs(model: ModelProto) -> set[str]:
    """As PyTorch's `keep_initializers_as_inputs` writes them."""
    weights = model.graph.initializer
    model.graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights)
    return {node.name for node in _of_type(model, "Conv")}


def matmul_in_float64(model: ModelProto) -> set[str]:
    def replacement(matmul: NodeProto) -> list[NodeProto]:
        wide = [f"{matmul.name}/{side}" for side in "ab"]
        casts = [
            helper.make_node("Cast", [name], [cast], cast, to=TensorProto.DOUBLE)
            for name, cast in zip(matmul.input, wide, strict=True)
        ]
        back = _node(matmul, "Cast", [f"{matmul.name}/MatMul"], matmul.output[0], to=TensorProto.FLOAT)
        return [*casts, _node(matmul, "MatMul", wide), back]

    return _replace(model, _with_weights(model)[4::6], replacement)


def matmul_as_mul_and_sum(model: ModelProto) -> set[str]:
    def replacement(matmul: NodeProto) -> list[NodeProto]:
        x, weight = matmul.input
        return [
            _node(matmul, "Unsqueeze", [x], axes=[3]),
            _node(matmul, "Mul", [f"{matmul.name}/Unsqueeze", weight]),
            _node(matmul, "ReduceSum", [f"{matmul.name}/Mul"], matmul.output[0], axes=[2], keepdims=0),
        ]

    return _replace(model, _with_weights(model)[9:10], replacement)


_FAULTS: list[tuple[str, str, Fault]] = [
    ("MobileNetV2, ReLU6 as Max and Min", "mobilenetv2-script", relu6_as_max_and_min),
    ("MobileNetV2, a stride of 1 for 2", "mobilenetv2-script", lost_stride),
    ("MobileNetV2, a depthwise Conv made dense", "mobilenetv2-script", depthwise_as_dense),
    ("MobileNetV2, inner values left as outputs", "mobilenetv2-script", debug_outputs),
    ("MobileNetV2, weights listed as inputs", "mobilenetv2-script", weights_as_inputs),
    ("MiniLM, six MatMuls in float64", "minilm", matmul_in_float64),
    ("MiniLM, a MatMul as Mul and ReduceSum", "minilm", matmul_as_mul_and_sum),
]


def rows() -> Iterator[Row]:
    with scratch() as folder, busy_cores():
        for what, name, fault in _FAULTS:
            yield _trials(what, name, fault, folder / "head.onnx")
        yield _time_by_operator()


def _trials(what: str, name: str, fault: Fault, path: Path) -> Row:
    proto = onnx.load(model_path(name))
    culprits = fault(proto)
    onnx.save(proto, path)
    head, base = analysed(path), analysed(model_path(name))
    right, ratios = 0, []
    for _ in range(_TRIALS):
        against = run_model(head, against=base, sizes=_SIZES[name]).run.against
        causes = against.latency_causes
        right += bool(causes) and causes[0].node in culprits
        ratios.append(against.latency_ratio.value)
        print(
            what,
            against.latency_ratio.in_words,
            *(each.message for each in causes),
            sep="\n  ",
            file=sys.stderr,
        )
    slowdown = f"{min(ratios):.2f} to {max(ratios):.2f} times the time"
    return Row(
        f"{what}, with every core busy",
        f"{right} of {_TRIALS}",
        slowdown,
        "",
        "always first",
        right == _TRIALS,
    )


def _time_by_operator() -> Row:
    """At this length a MatMul outlasts its turn on a core, so it is interrupted in every inference."""
    model, sizes = analysed(model_path("minilm")), InputSizes({"batch_size": 2, "sequence_length": 512})
    shares, totals = [], []
    for _ in range(_TRIALS):
        result = run_model(model, sizes=sizes)
        profile, latency = result.profile, result.run.latency_ms
        shares.append(
            next(each.milliseconds for each in profile.operators if each.name == "MatMul") / profile.total_ms
        )
        totals.append(profile.total_ms / (latency.idle_at_least * latency.threads))
    return Row(
        "MiniLM at 2 × 512 tokens, MatMul's share of the time with every core busy",
        f"{min(shares):.0%} to {max(shares):.0%}",
        "",
        f"the nodes add up to {min(totals):.2f} to {max(totals):.2f} of an inference's CPU time",
        "0.8 to 1.25",
        min(totals) >= 0.8 and max(totals) <= 1.25,
    )


def _of_type(model: ModelProto, op_type: str) -> list[NodeProto]:
    return [node for node in model.graph.node if node.op_type == op_type]


def _with_weights(model: ModelProto) -> list[NodeProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [node for node in _of_type(model, "MatMul") if node.input[1] in weights]


def _attribute(node: NodeProto, name: str) -> onnx.AttributeProto:
    return next(each for each in node.attribute if each.name == name)


def _node(replaced: NodeProto, op_type: str, inputs: list[str], output: str = "", **attributes) -> NodeProto:
    name = f"{replaced.name}/{op_type}"
    return helper.make_node(op_type, inputs, [output or name], name, **attributes)


def _replace(
    model: ModelProto, nodes: list[NodeProto], replacement: Callable[[NodeProto], list[NodeProto]]
) -> set[str]:
    """Returns the names of the new nodes."""
    new = {node.name: replacement(node) for node in nodes}
    set_nodes(model.graph, [each for node in model.graph.node for each in new.get(node.name, [node])])
    return {node.name for each in new.values() for node in each}
