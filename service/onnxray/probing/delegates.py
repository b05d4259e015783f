"""What lone float nodes do not show of a delegate: patterns, dynamic shapes and quantized operators."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import product

import numpy as np
from msgspec.structs import replace
from onnx import ModelProto, TensorProto, helper, numpy_helper, parser

from onnxray.probing.probes import operator_of, spread
from onnxray.probing.runtime import SUBJECT, CachedLoader, Observation, Outcome, UndecidedError
from onnxray.probing.seeds import Seed, layer_seed
from onnxray.report.compatibility import QUANTIZED_INPUTS, QUANTIZERS, Pattern
from onnxray.running.runtimes.base import Array
from onnxray.targets.spec import Target

_QUANTIZING = """(float[1,4] x) => (float[1,4] y) <float s = {{0.1}}, uint8 z = {{128}}> {{
{} q = QuantizeLinear({}, s, z)  d = DequantizeLinear(q, s, z)  y = Add(d, d) }}"""
_IN_THE_MIDDLE, _AT_THE_EDGE = _QUANTIZING.format("h = Add(x, x)", "h"), _QUANTIZING.format("", "x")
_DYNAMIC_QUANTIZATION = """(float[{0}] x) => (float[{0}] y) <int8[{1}] w = {{1, 2, 3, 4}}, int8 z = {{0}},
float ws = {{0.1}}> {{ q, s, zero = DynamicQuantizeLinear(x)  i = {2}(q, w, zero, z)  f = Cast <to = 1> (i)
k = Mul(s, ws)  y = Mul(f, k) }}"""
_PATTERNS: dict[Pattern, str] = {
    "gelu": """(float[1,4] x) => (float[1,4] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
    a = Div(x, root)  e = Erf(a)  b = Add(e, one)  c = Mul(x, b)  y = Mul(c, half) }""",
    "dynamic_matmul": _DYNAMIC_QUANTIZATION.format("1,3,2", "2,2", "MatMulInteger"),
    "dynamic_conv": _DYNAMIC_QUANTIZATION.format("1,2,4,4", "2,2,1,1", "ConvInteger"),
    "empty_slice": """(float[1,4] x) => (float[1,4] y) <int64[1] zero = {0}> {
    e = Slice(x, zero, zero, zero)  y = Concat <axis = 0> (e, x) }""",
    "rank6_transpose": """(float[8,8] x) => (float[8,8] y) <int64[6] a = {2, 2, 2, 2, 2, 2}, int64[2] b = {8, 8}> {
    h = Reshape(x, a)  t = Transpose <perm = [0, 1, 3, 2, 4, 5]> (h)  y = Reshape(t, b) }""",
    "rank6_unfold": """(float[1,2,2,2,4] x) => (float[8,4] y) <int64[2,2] i = {0, 2, 1, 3}, int64[2] b = {8, 4}> {
    h = Gather <axis = 4> (x, i)  t = Transpose <perm = [0, 1, 2, 4, 3, 5]> (h)  y = Reshape(t, b) }""",
}
_OF_A_SHAPE = "(float[{0}] x) => (float[{0}] y) {{ y = Add(x, x) }}"
_FLOAT64_INSIDE = (
    "(float[1,4] x) => (float[1,4] y) { a = Cast <to = 11> (x)  b = Add(a, a)  y = Cast <to = 1> (b) }"
)
_FLOAT64_AT_A_CUT = "(double[1,4] x) => (double[1,4] y) { a = Add(x, x)  b = Add(a, a)  y = Add(b, b) }"
_OF_CONSTANTS = """(float[n,4] x) => (float[n,4] y) <uint8[4] w = {1, 2, 3, 4}, float s = {0.1}, uint8 z = {0}> {
d = DequantizeLinear(w, s, z)  e = Exp(d)  y = Add(x, e) }"""
_OF_INT64 = "(int64[{0}] x) => (int64[{0}] y) {{ y = Add(x, x) }}"
_HIGHEST_RANK = 8

# An operator, the shapes of its data and its weight, and the weight's axis of channels.
_WEIGHT_READERS = (
    ("MatMul", "3,2", "2,2", 1),
    ("Gemm <transB = 1>", "3,2", "2,2", 0),
    ("Conv", "1,2,3,3", "2,2,1,1", 0),
)

_ACTIVATION_TYPES = (np.uint8, np.int8, np.uint16)
_WEIGHT_TYPES = (np.uint8, np.int8, np.uint16)
_SCALE = 0.1
_WITH_BIAS = (
    "Conv",
    "ConvTranspose",
    "Gemm",
    "LayerNormalization",
    "InstanceNormalization",
    "BatchNormalization",
)
_CHANNEL_AXES = {"Conv": 0, "ConvTranspose": 1, "MatMul": -1}
_MOST_QUANTIZED = 8  # Of an operator's float probes.


def with_delegate_limits(base: Target, loader: CachedLoader) -> Target:
    """Returns the target with the facts that hold for all operators."""

    def outcome_of(graph: str) -> Outcome:
        model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
        try:
            return loader.outcome(model)
        except UndecidedError as error:
            return Outcome(str(error), fell_back=True)

    def takes(graph: str) -> bool:
        return outcome_of(graph).refusal is None

    ranks = [rank for rank in range(1, _HIGHEST_RANK + 1) if takes(_OF_A_SHAPE.format(",".join("2" * rank)))]
    leaves_edges = takes(_IN_THE_MIDDLE) and not takes(_AT_THE_EDGE)
    at_a_cut, of_constants = outcome_of(_FLOAT64_AT_A_CUT), outcome_of(_OF_CONSTANTS)
    of_int64 = ((rank, outcome_of(_OF_INT64.format(",".join("2" * rank)))) for rank in ranks)
    fatal_rank = next((rank for rank, each in of_int64 if each.is_failure and not each.fell_back), None)
    return replace(
        base,
        max_int64_edge_rank=fatal_rank - 1 if fatal_rank and fatal_rank > 1 else None,
        dynamic_shapes=None if takes(_OF_A_SHAPE.format("n,4")) else False,
        max_rank=ranks[-1] if ranks and ranks[-1] < _HIGHEST_RANK else None,
        patterns=frozenset(pattern for pattern, graph in _PATTERNS.items() if takes(graph)),
        edge_quantizers=not leaves_edges,
        narrows_float64=takes(_FLOAT64_INSIDE) and at_a_cut.is_failure and not at_a_cut.fell_back,
        needs_partition_input=of_constants.is_failure and not of_constants.fell_back,
        qdq_units=base.qdq_units or leaves_edges,
    )


def is_fair(model: ModelProto) -> bool:
    """ONNX Runtime itself refuses `saturate=0` but for float8, which would pass for the delegate's failure."""
    result = TensorProto.DataType.Name(model.graph.output[0].type.tensor_type.elem_type)
    attributes = model.graph.node[0].attribute
    return result.startswith("FLOAT8") or not any(
        each.name == "saturate" and not each.i for each in attributes
    )


def delegate_seeds() -> list[Seed]:
    """Returns DequantizeLinear on data and on a weight, for each of its readers, and pairs of Casts. None is varied."""
    weights = [
        f"""(float[{shape}] x) => (y) <{dtype}[{kernel}] w = {{1, 2, 3, 4}}, float[2] s = {{0.1, 0.2}},
        {dtype}[2] z = {{0, 0}}> {{ [{SUBJECT}] d = DequantizeLinear <axis = {axis}> (w, s, z)
        y = {reader} (x, d) }}"""
        for dtype in ("int8", "uint8")
        for reader, shape, kernel, axis in _WEIGHT_READERS
    ]
    activations = [
        f"""({dtype}[{shape}] x) => (y) <float s = {{0.1}}, {dtype} z = {{3}}> {{
        [{SUBJECT}] d = DequantizeLinear(x, s, z)  y = Add(d, d) }}"""
        for dtype in ("int8", "uint8")
        for shape in ("4", "1,4", "3,2", "1,2,4", "1,2,3,3")
    ]
    casts = [
        f"""({dtype}[{shape}] x) => (y) {{ a = Cast <to = {between}> (x)  [{SUBJECT}] y = Cast <to = {result}> (a) }}"""
        for dtype, result in product(("float", "float16"), (TensorProto.FLOAT, TensorProto.FLOAT16))
        for between in (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8)
        for shape in ("8", "2,4", "1,2,4", "1,2,4,4")
    ]
    graphs = weights + activations + casts
    return [layer_seed(f"delegate_{number}", 22, graph) for number, graph in enumerate(graphs)]


def qdq_probes(tried: Iterable[tuple[ModelProto, Observation]]) -> list[ModelProto]:
    """Returns QDQ groups made from the float probes that were taken, a few for each operator."""
    forms: dict[str, dict[object, ModelProto]] = defaultdict(dict)
    for model, observation in tried:
        use = observation.last
        if use is None or observation.refusal or not operator_of(model) or use.op_type in QUANTIZERS:
            continue
        if (first := use.operand(0)) and first.dtype == "float32" and not first.empty:
            form = first.rank, *(operand and operand.constant for operand in use.inputs)
            forms[use.operator].setdefault(form, model)
            if use.op_type in (*_WITH_BIAS, *_CHANNEL_AXES) and len(model.graph.input) == 1:
                forms[f"{use.operator} with stored weights"].setdefault(form, model)
            if use.op_type in _WITH_BIAS and (bias := use.operand(2)) and bias.rank == 1:
                forms[f"{use.operator} with a usual bias"].setdefault(
                    (form, use.attributes.get("transB")), model
                )
    groups = {
        group.SerializeToString(): group
        for by_form in forms.values()
        for model in spread(list(by_form.values()), _MOST_QUANTIZED)
        for group in _quantized_forms(model)
    }
    return list(groups.values())


def _quantized_forms(model: ModelProto) -> Iterator[ModelProto]:
    for activations, weights in product(_ACTIVATION_TYPES, _WEIGHT_TYPES):
        if weights is not np.uint16 or activations is np.uint16:
            yield _quantized(model, activations, weights, per_channel=False)
            yield _quantized(model, activations, weights, per_channel=weights is np.int8)


def _quantized(model: ModelProto, activations: type, weights: type, *, per_channel: bool) -> ModelProto:
    """Returns the lone node as a QDQ group, whose inputs and outputs are integers. It is loaded, and not run."""
    edited = deepcopy(model)
    graph = edited.graph
    graph.name = "quantized"
    node = graph.node.pop()
    node.name = SUBJECT
    stored = {tensor.name: tensor for tensor in graph.initializer}
    ports = {port.name: port.type.tensor_type for port in (*graph.input, *graph.output)}
    # ONNX Runtime's own quantizers take 16 bits and an axis at every opset.
    if all(each.domain != "com.microsoft" for each in edited.opset_import):
        edited.opset_import.append(helper.make_opsetid("com.microsoft", 1))

    def add_quantizer(
        op_type: str, source: str, result: str, dtype: type, count: int = 0, axis: int = 1
    ) -> None:
        limits, shape = np.iinfo(dtype), [count] if count else []
        scale = np.full(shape, _SCALE**2 if dtype is np.int32 else _SCALE, np.float32)
        zero_point: Array = np.full(shape, 0 if limits.min else limits.max // 2 + 1, dtype)
        names = [f"{result} scale", f"{result} zero"]
        graph.initializer.extend(map(numpy_helper.from_array, (scale, zero_point), names))
        graph.node.append(
            helper.make_node(op_type, [source, *names], [result], domain="com.microsoft", axis=axis)
        )

    code = helper.np_dtype_to_tensor_dtype(np.dtype(activations))
    channels = 0
    for position, name in enumerate(node.input[: QUANTIZED_INPUTS.get(node.op_type)]):
        dequantized = f"{name} as float"
        if name in stored and stored[name].data_type == TensorProto.FLOAT:
            shape = stored[name].dims
            is_bias = position == 2 and node.op_type in _WITH_BIAS
            dtype, axis = (
                np.int32 if is_bias else weights,
                0 if is_bias else _CHANNEL_AXES.get(node.op_type, 0),
            )
            if position == 1 and per_channel and node.op_type in _CHANNEL_AXES:
                channels = shape[axis]
            stored[name].CopyFrom(numpy_helper.from_array(np.ones(shape, dtype), name))
            count = shape[axis] if channels else 0
            add_quantizer("DequantizeLinear", name, dequantized, dtype, count, axis % max(len(shape), 1))
        elif name in ports and ports[name].elem_type == TensorProto.FLOAT:
            ports[name].elem_type = code
            add_quantizer("DequantizeLinear", name, dequantized, activations)
        elif all(each.output[0] != dequantized for each in graph.node):
            continue
        node.input[position] = dequantized
    results = [name for name in node.output if name in ports and ports[name].elem_type == TensorProto.FLOAT]
    node.output[:] = [f"{name} as float" if name in results else name for name in node.output]
    graph.node.append(node)
    for name in results:
        ports[name].elem_type = code
        add_quantizer("QuantizeLinear", f"{name} as float", name, activations)
    return edited
