"""The models that probes are varied from: ONNX's node tests, and some forms that those lack."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper, parser, shape_inference

from onnxray.probing.layers import LAYER_SEEDS
from onnxray.running.runtimes.base import Array

_VECTOR = "(float[4] x) => (float[4] y)"
_ZERO = "<int64 i = {0}>"


def _ones(count: int) -> str:
    return "{" + ", ".join(["1"] * count) + "}"


# Graphs in onnx.parser syntax. Each is at opset 17, unless it is paired with another.
OWN_SEEDS: list[str | tuple[int, str]] = [
    "(float[1,2,8] x, float[4,2,3] w, float[4] b) => (float[1,4,6] y) { y = Conv(x, w, b) }",
    "(float[1,2,4,4,4] x, float[4,2,3,3,3] w) => (float[1,4,2,2,2] y) { y = Conv(x, w) }",
    """(float[1,4,8,8] x, float[4,1,3,3] w, float[4] b) => (float[1,4,4,4] y) {
    y = Conv <group = 4, dilations = [2, 2], kernel_shape = [3, 3]> (x, w, b) }""",
    """(float[1,4,8] x, float[4,2,4] w, float[2] b) => (float[1,2,16] y) {
    y = ConvTranspose <strides = [2], pads = [1, 1], group = 1, dilations = [1]> (x, w, b) }""",
    """(float[3,1,2] x, float[2,8,2] w, float[2,8,2] r, float[2,16] b, float[2,1,2] h, float[2,1,2] c)
    => (float[3,2,1,2] y) { y = LSTM <hidden_size = 2, direction = "bidirectional"> (x, w, r, b, "", h, c) }""",
    """(float[3,1,2] x, float[2,6,2] w, float[2,6,2] r, float[2,12] b) => (float[3,2,1,2] y) {
    y = GRU <hidden_size = 2, direction = "bidirectional", linear_before_reset = 1> (x, w, r, b) }""",
    *(
        f"""(float[3,1,2] x, float[1,{rows},2] w, float[1,{rows},2] r, int32[1] n) => (float[3,1,1,2] y) {{
        y = {op_type} <hidden_size = 2> (x, w, r, "", n) }}"""
        for op_type, rows in (("RNN", 2), ("GRU", 6), ("LSTM", 8))
    ),
    "(float[2,5,4] x, float[4] w) => (float[2,5] y) { y = MatMul(x, w) }",
    "(float[1,5,4] x, float[4,3] w) => (float[1,5,3] y) { y = MatMul(x, w) }",
    "(uint8[1,5,4] x, int8[4,3] w, uint8 a, int8 b) => (int32[1,5,3] y) { y = MatMulInteger(x, w, a, b) }",
    "(float[2,4] x, int64 i) => (float[4] y) { y = Gather(x, i) }",
    "(int64[3] x, int64 i) => (int64 y) { y = Gather <axis = 0> (x, i) }",
    "(float[1,2,4] x) => (float[1,2,4] y) { y = Softmax <axis = -1> (x) }",
    "(float[1,1,4] x) => (float[4] y) { y = Squeeze(x) }",
    """(float[1,2,4] x) => (float[1,2,8] y) <float[3] s = {1, 1, 2}> {
    y = Resize <mode = "linear"> (x, "", s) }""",
    """(float[1,2,2,2] x) => (float[1,2,2,2] y) <float s = {0.1}, int8 z = {0}, int8[2,2,1,1] w = {1, 2, 3, 4},
    float[2] ws = {0.1, 0.2}, int8[2] wz = {0, 0}, int32[2] b = {1, 2}, int32[2] bz = {0, 0}> {
    q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  k = DequantizeLinear <axis = 0> (w, ws, wz)
    c = DequantizeLinear <axis = 0> (b, ws, bz)  h = Conv(d, k, c)
    r = QuantizeLinear(h, s, z)  y = DequantizeLinear(r, s, z) }""",
    """(float[3,1,1] x, float[1,1,1] h) => (float[3,1,1,1] y, float[1,1,1] yh, float[1,1,1] yc)
    <float[1,4,1] w = {1, 2, 3, 4}, float[1,4,1] r = {1, 2, 3, 4}, float[1,8] b = {1, 2, 3, 4, 5, 6, 7, 8}> {
    y, yh, yc = LSTM <hidden_size = 1> (x, w, r, b, "", h, h) }""",
    # The node tests pass sequences and optionals in and out, which few runtimes allow even if they have them.
    _VECTOR + _ZERO + " { s = SequenceConstruct(x, x)  y = SequenceAt(s, i) }",
    "(float[4] x, int64 i) => (float[4] y) { s = SequenceConstruct(x, x)  y = SequenceAt(s, i) }",
    "(float[4] x) => (float[8] y) { s = SequenceConstruct(x, x)  y = ConcatFromSequence <axis = 0> (s) }",
    "(float[4] x) => (int64 y) { s = SequenceConstruct(x, x)  y = SequenceLength(s) }",
    "(float[4] x) => (float[1] y)" + _ZERO + " { s = SplitToSequence(x)  y = SequenceAt(s, i) }",
    """(float[4] x) => (float[2] y) <int64 i = {0}, int64 n = {2}> {
    s = SplitToSequence(x, n)  y = SequenceAt(s, i) }""",
    _VECTOR + " { e = SequenceEmpty()  s = SequenceInsert(e, x)  y = ConcatFromSequence <axis = 0> (s) }",
    _VECTOR + _ZERO + " { s = SequenceConstruct(x, x)  t = SequenceErase(s, i)  y = SequenceAt(t, i) }",
    _VECTOR + " { o = Optional(x)  y = OptionalGetElement(o) }",
    *(
        f"""(float[4] x, bool{shape} c) => (float[4] y) {{ y = If(c) <then_branch = t () => (float[4] p) {{
        p = Relu(x) }}, else_branch = e () => (float[4] q) {{ q = Neg(x) }}> }}"""
        for shape in ("", "[1]", "[1,1]", "[1,1,1]")
    ),
    """(float[4] x, int64 n, bool c) => (float[4] y) { y = Loop(n, c, x) <body = b (int64 i, bool on,
    float[4] s) => (bool more, float[4] t) { more = Identity(on)  t = Tanh(s) }> }""",
    # As PyTorch writes them: stored weights, and a state that is computed or passed in.
    *(
        f"""(float[3,1,1] x, float[2,1,1] h) => (float[3,2,1,1] y, {declared})
        <float[2,{gates},1] w = {_ones(2 * gates)}, float[2,{2 * gates}] b = {_ones(4 * gates)}> {{
        y, {last} = {op_type} <hidden_size = 1, direction = "bidirectional"> (x, w, w, b, "", {first}) }}"""
        for op_type, gates, first, last, declared in (
            # With fewer outputs, MNN's converter crashes on some tries and not on others.
            ("LSTM", 4, "h, h", "yh, yc", "float[2,1,1] yh, float[2,1,1] yc"),
            ("GRU", 3, "h", "yh", "float[2,1,1] yh"),
        )
    ),
    _VECTOR + " { h = Cast <to = 2> (x)  y = Cast <to = 1> (h) }",
    (13, "(float[1,2,3,3] x, float s, uint8 z) => (uint8[1,2,3,3] y) { y = QuantizeLinear(x, s, z) }"),
    (13, "(uint8[1,2,3,3] x, float s, uint8 z) => (float[1,2,3,3] y) { y = DequantizeLinear(x, s, z) }"),
    *(
        (
            25,
            f"""({dtype}[4] x, bool c) => ({dtype}[4] y) {{ y = If(c) <then_branch = t () => ({dtype}[4] p) {{
            p = Add(x, x) }}, else_branch = e () => ({dtype}[4] q) {{ q = Mul(x, x) }}> }}""",
        )
        for dtype in ("float", "int64")
    ),
    *(
        f"""(float[2] s, float[3,2] x) => (float[2] last, float[3,2] y) {{
        last, y = Scan <num_scan_inputs = 1, body = b ({declared} a, {declared} r) => (float[2] t, float[2] o) {{
        t = Add(a, r)  o = Neg(t) }}> (s, x) }}"""
        for declared in ("float[2]", "")
    ),
    """(float[1,2,2,2] s, float[3,1,2,2] x) => (float[1,2,2,2] last, float[3,1,2,2,2] y) {
    last, y = Scan <num_scan_inputs = 5, body = b (float[1,2,2,2] a, float[1,2,2] p, float[1,2,2] q,
    float[1,2,2] r, float[1,2,2] u, float[1,2,2] v) => (float[1,2,2,2] t, float[1,2,2,2] o) {
    t = Sum(a, p, q, r, u, v)  o = Neg(t) }> (s, x, x, x, x, x) }""",
    # Dynamic quantization, which a runtime may take only as a whole.
    *(
        f"""(float[1,3,2] x) => (float[1,3,2] y) <{dtype}[2,2] w = {_ones(4)}, {dtype}{shape} z = {_ones(count)},
        float{shape} ws = {_ones(count)}, float[2] b = {_ones(2)}> {{ q, s, zero = DynamicQuantizeLinear(x)
        i = MatMulInteger(q, w, zero, z)  f = Cast <to = 1> (i)  k = Mul(s, ws)  h = Mul(f, k)  y = Add(b, h) }}"""
        for dtype in ("int8", "uint8")
        for shape, count in (("", 1), ("[2]", 2))
    ),
    # An attention mask and a classifier's features: one has two free dimensions, the other one.
    *(
        f"({dtype}[{shape}] x) => ({dtype}[?,?] y) {{ y = Flatten <axis = {axis}> (x) }}"
        for dtype, shape, axis in (("bool", "n,t", 2), ("float", "n,t,4", 1), ("float", "n,4,1,1", 1))
    ),
    # Zeros of the default type. The dynamo exporter lists every value in value_info.
    *(
        f"() => (float[2,3] z) <int64[2] s = {{2, 3}}{listed}> {{ z = ConstantOfShape{value}(s) }}"
        for listed in ("", ", float[2,3] z")
        for value in ("", "<value = float[1] {0}>")
    ),
    # The node tests have these only inside other operators' expansions, or not at all.
    *(
        f"(float[{shape}] x) => (float[{shape}] y) {{ y = Random{kind}Like(x) }}"
        for kind in ("Normal", "Uniform")
        for shape in ("4", "1,2,4")
    ),
    *(f"() => (float[2,3] y) {{ y = Random{kind} <shape = [2, 3]> () }}" for kind in ("Normal", "Uniform")),
    "(float[2,4] x) => (int32[2,3] y) { y = Multinomial <sample_size = 3> (x) }",
    "(float[1,1,4,4] x, float[1,5] r) => (float[1,1,2,2] y) { y = MaxRoiPool <pooled_shape = [2, 2]> (x, r) }",
    # A linear layer, with and without its bias.
    "(float[2,4] x, float[3,4] w, float[3] b) => (float[2,3] y) { y = Gemm <transB = 1> (x, w, b) }",
    "(float[2,4] x, float[3,4] w) => (float[2,3] y) { y = Gemm <transB = 1> (x, w) }",
    # The node tests have these opsets and modes only with awkward sizes, which are the real cause of wrong answers.
    *(
        (
            opset,
            f"""({dtype}[1,2,4,4] x) => ({dtype}[1,2,2,2] y) {{
            y = AveragePool <kernel_shape = [2, 2], strides = [2, 2], dilations = [1, 1]> (x) }}""",
        )
        for opset, dtype in ((19, "float"), (22, "float16"))
    ),
    *(
        f"""(float[1,2,4,4] x) => (float[1,2,8,8] y) <{stored}> {{
        y = Resize <coordinate_transformation_mode = {modes}> (x, "", {sizes}) }}"""
        for modes, stored, sizes in (
            ('"pytorch_half_pixel", mode = "linear"', "float[4] s = {1, 1, 2, 2}", "s"),
            ('"asymmetric", nearest_mode = "floor"', "int64[4] s = {1, 2, 8, 8}", '"", s'),
        )
    ),
    "(bool[2,3] x) => (int64[2,3] y) { y = Cast <to = 7> (x) }",
    "(bool[1,1,2,3] x) => (bool[1,1,2,3] y) { y = Not(x) }",
    "(float[2,4] x, float[4,3] w, float[3] b) => (float[2,3] y) { y = Gemm(x, w, b) }",  # As GPT-2 has it.
    # PyTorch sets nearest_mode on a bilinear Resize too.
    """(float[1,2,4,4] x) => (float[1,2,8,8] y) <int64[4] s = {1, 2, 8, 8}> { y = Resize <mode = "linear",
    coordinate_transformation_mode = "half_pixel", nearest_mode = "floor"> (x, "", "", s) }""",
    # The node tests reduce over one axis or all, and networks often over two.
    *(
        (18, f"(float[1,4,3,3] x) => (float[{shape}] y) <{axes}> {{ y = Reduce{kind}(x, axes) }}")
        for kind in ("Mean", "Sum", "Max", "Min", "L2")
        for shape, axes in (("1,4,1,1", "int64[2] axes = {2, 3}"), ("1,1,3,3", "int64[1] axes = {1}"))
    ),
    *(
        f"(float[{shape}] x) => (double[{shape}] y) {{ y = Random{kind}Like <dtype = 11> (x) }}"
        for kind in ("Normal", "Uniform")
        for shape in ("4", "2,4", "1,2,4")
    ),
    # Exporters leave the exponent of a float16 model in float32. Later opsets have no integers for the others.
    *(
        graph
        for shape in ("4", "2,4", "1,2,4", "1,2,2,4")
        for graph in (
            f"(float16[{shape}] x) => (float16[{shape}] y) <float two = {{2}}> {{ y = Pow(x, two) }}",
            f"(int64[{shape}] x) => (int64 y) {{ y = ReduceLogSum <keepdims = 0> (x) }}",
            f"(int64[{shape}] x) => (int64 y) {{ y = ReduceLogSumExp <keepdims = 0> (x) }}",
        )
    ),
]


# Operators of `com.microsoft` as ONNX Runtime's optimiser, quantizer and LLM builder write them.
#
# Each is a graph in onnx.parser syntax. The first input is data, and a probe may store the others.


_HIDDEN = "float[1,3,16]"
_LIKE_INPUT = f"=> ({_HIDDEN} y)"
_QUANTIZED = "uint8[1,4,2,2] x, float xs, uint8 xz"
_CACHE = "float[1,1,2,16] pk, float[1,1,2,16] pv, int32[1] lengths, int32 total"
_WITH_CACHE = "=> (float[1,1,32] y, float[1,1,m,16] k2, float[1,1,m,16] v2)"
_HEADS = "num_heads = 2, kv_num_heads = 1"

CONTRIB_SEEDS = [
    *(
        f"({_HIDDEN} x) {_LIKE_INPUT} {{ y = com.microsoft.{op_type}(x) }}"
        for op_type in ("Gelu", "FastGelu", "QuickGelu")
    ),
    *(
        f"({_HIDDEN} x, float[16] b) {_LIKE_INPUT} {{ y = com.microsoft.{op_type}(x, b) }}"
        for op_type in ("BiasGelu", "FastGelu")
    ),
    *(
        f"""({_HIDDEN} x, {_HIDDEN} skip, float[16] gamma{ports}) => ({_HIDDEN} y{results}) {{
        y{outputs} = com.microsoft.{op_type} <epsilon = 0.00001> (x, skip, gamma{inputs}) }}"""
        for op_type, ports, inputs in (
            ("SkipLayerNormalization", ", float[16] beta", ", beta"),
            ("SkipLayerNormalization", ", float[16] beta, float[16] b", ", beta, b"),
            ("SkipSimplifiedLayerNormalization", "", ""),
        )
        for results, outputs in (("", ""), (f", {_HIDDEN} sum", ', "", "", sum'))
    ),
    f"""(int32[1,3] x, int32[1,3] segments, float[8,16] words, float[8,16] places, float[2,16] kinds,
    float[16] gamma, float[16] beta, int32[1,3] mask) => ({_HIDDEN} y, int32[1] index) {{
    y, index = com.microsoft.EmbedLayerNormalization <epsilon = 0.00001>
    (x, segments, words, places, kinds, gamma, beta, mask) }}""",
    *(
        f"""({_HIDDEN} x, float[16,48] w, float[48] b{port}) {_LIKE_INPUT} {{
        y = com.microsoft.Attention <num_heads = 2> (x, w, b{mask}) }}"""
        for port, mask in (("", ""), (", int32[1] mask", ", mask"), (", int32[1,3] mask", ", mask"))
    ),
    *(
        f"""({_HIDDEN} x, {_HIDDEN} k, {_HIDDEN} v{ports}) {_LIKE_INPUT} {{
        y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, k, v{inputs}) }}"""
        for ports, inputs in (
            ("", ""),
            (", float[48] b", ", b"),
            (", int32[1,3] mask", ', "", mask'),
            (", float[1,2,3,3] bias", ', "", "", bias'),
        )
    ),
    *(
        f"""({ports}, {_CACHE}{tables}) {_WITH_CACHE} {{ y, k2, v2 = com.microsoft.GroupQueryAttention
        <{_HEADS}, do_rotary = {rotary}> ({inputs}, pk, pv, lengths, total{names}) }}"""
        for ports, inputs in (
            ("float[1,1,32] x, float[1,1,16] k, float[1,1,16] v", "x, k, v"),
            ("float[1,1,64] x", 'x, "", ""'),
        )
        for rotary, tables, names in (
            (0, "", ""),
            (0, "", ', "", ""'),
            (1, ", float[8,8] cos, float[8,8] sin", ", cos, sin"),
        )
    ),
    *(
        f"""(float[1,3,32] x, int64[1,3] places, float[8,8] cos, float[8,8] sin) => (float[1,3,32] y) {{
        y = com.microsoft.RotaryEmbedding <{attributes}> (x, places, cos, sin) }}"""
        for attributes in (
            "interleaved = 0",
            "interleaved = 1",
            "interleaved = 0, num_heads = 0, rotary_embedding_dim = 0",
            "interleaved = 0, num_heads = 2, rotary_embedding_dim = 16",
            "interleaved = 1, num_heads = 2, rotary_embedding_dim = 16",
            "num_heads = 2, rotary_embedding_dim = 16",
            "scale = 1.0",
        )
    ),
    *(
        f"""(float[1,3,64] x, uint8[16,2,{4 * bits}] w, float[{scales}] s{port}) {_LIKE_INPUT} {{
        y = com.microsoft.MatMulNBits <K = 64, N = 16, bits = {bits}, block_size = 32> (x, w, s{zeros}) }}"""
        for bits, scales, port, zeros in (
            (4, "32", "", ""),
            (4, "16,2", "", ""),
            (4, "32", ", uint8[16] z", ", z"),
            (8, "32", "", ""),
        )
    ),
    f"""({_HIDDEN} x, {_HIDDEN} w) => (float[1,3,3] y) {{
    y = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (x, w) }}""",
    """(float[1,2,4,4] x, float[2,2,1,1] w, float[2] b) => (float[1,2,4,4] y) {
    y = com.microsoft.FusedConv <activation = "Relu"> (x, w, b) }""",
    """(float[1,4] x, float[4,2] w, float[2] b) => (float[1,2] y) {
    y = com.microsoft.FusedGemm <activation = "Relu"> (x, w, b) }""",
    *(
        f"""({_HIDDEN} x, {dtype}[16,16] w, float s, {dtype} z, float[16] b) {_LIKE_INPUT} {{
        y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b) }}"""
        for dtype in ("int8", "uint8")
    ),
    f"""(uint8[1,3,16] x, int8[16,16] w, float xs, float ws, uint8 xz, int8 wz) {_LIKE_INPUT} {{
    y = com.microsoft.MatMulIntegerToFloat(x, w, xs, ws, xz, wz) }}""",
    *(
        f"""({_QUANTIZED}, uint8[1,4,2,2] b, float bs, uint8 bz, float ys, uint8 yz) => (uint8[1,4,2,2] y) {{
        y = com.microsoft.{op_type}(x, xs, xz, b, bs, bz, ys, yz) }}"""
        for op_type in ("QLinearAdd", "QLinearMul")
    ),
    *(
        f"""({_QUANTIZED}, float ys, uint8 yz) => (uint8[1,4,{side},{side}] y) {{
        y = com.microsoft.{op_type}(x, xs, xz, ys, yz) }}"""
        for op_type, side in (("QLinearSigmoid", 2), ("QLinearGlobalAveragePool", 1))
    ),
]


class Seed(NamedTuple):
    name: str
    model: ModelProto
    values: dict[str, TensorProto]  # For each input that is a tensor, something that it can be given.


def all_seeds() -> list[Seed]:
    return [*_node_tests(), *_own()]


def _node_tests() -> list[Seed]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    seeds = []
    for case in cases:
        if case.model is None or not case.data_sets:
            continue
        values = {}
        for port, item in zip(case.model.graph.input, case.data_sets[0][0], strict=False):
            if port.type.HasField("tensor_type") and (tensor := _as_tensor(item)):
                values[port.name] = tensor
        seeds.append(Seed(case.name, case.model, values))
    return seeds


def _as_tensor(item: object) -> TensorProto | None:
    if isinstance(item, np.ndarray | np.generic):
        return numpy_helper.from_array(np.asarray(item))
    return item if isinstance(item, TensorProto) else None


def _own() -> Iterator[Seed]:
    for number, seed in enumerate(OWN_SEEDS):
        opset, graph = (17, seed) if isinstance(seed, str) else seed
        yield _parsed(f"own_{number}", f'"": {opset}', graph)
    for number, graph in enumerate(CONTRIB_SEEDS):
        yield _parsed(f"contrib_{number}", '"": 17, "com.microsoft": 1', graph)
    for number, graph in enumerate(LAYER_SEEDS):
        yield layer_seed(f"layer_{number}", 17, graph)


def layer_seed(name: str, opset: int, graph: str) -> Seed:
    """The graph's outputs need no types."""
    layer = _parsed(name, f'"": {opset}', graph)
    model = shape_inference.infer_shapes(layer.model)
    del model.graph.value_info[:]
    return layer._replace(model=model)


def _parsed(name: str, opsets: str, graph: str) -> Seed:
    model = parser.parse_model(f"<ir_version: 8, opset_import: [{opsets}]> {name} {graph}")
    random = np.random.default_rng(0)
    values = {}
    for port in model.graph.input:
        tensor = port.type.tensor_type
        array: Array = np.ones([dim.dim_value or 1 for dim in tensor.shape.dim])
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        # Equal elements would hide a wrong axis. Scalars and wide integers are scales, lengths and positions.
        if array.size > 1 and dtype.kind == "f":
            array = np.asarray(random.uniform(0.1, 1, array.shape))
        elif array.size > 1 and dtype.kind in "iu" and dtype.itemsize == 1:
            array = np.asarray(random.integers(1, 8, array.shape))
        values[port.name] = numpy_helper.from_array(array.astype(dtype))
    return Seed(name, model, values)
