"""What `ort-qnn` predicts for the forms that exporters and quantizers write, beside the real provider."""

import numpy as np
import pytest

import onnxray
from onnxray.analysis import analyze
from onnxray.probing.runtime import RuntimeLoader
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from onnxray.running.runtimes.ports import read_ports
from onnxray.running.session.client import RuntimeProcess
from tests.support.runtimes import require_runtime
from tests.targets.models import judge, write


def between_products(nodes, stored=""):
    """The nodes make `b` from `a`. If one falls back, it parts the two MatMuls."""
    return f"""(float[8,8] x) => (float[8,8] y) <float[1] unused = {{0}}{stored}> {{
    a = MatMul(x, x)  {nodes}  y = MatMul(b, x) }}"""


GELU = ", float root = {1.4142135}, float one = {1}, float half = {0.5}"
ERF = "d = Div(a, root)  e = Erf(d)  s = Add(e, one)"
WEIGHTS = f", int8[8,8] w = {{{', '.join(['1'] * 64)}}}, int8 z = {{0}}, float ws = {{0.1}}"
PRODUCT = "q, s, zero = DynamicQuantizeLinear(a)  i = MatMulInteger(q, w, zero, z)  f = Cast <to = 1> (i)"
SHAPES = ", int64[6] six = {2, 2, 2, 2, 2, 2}, int64[2] two = {8, 8}"
TRANSPOSE = "r = Reshape(a, six)  t = Transpose <perm = {}> (r)  b = Reshape(t, two)"
QUANTIZED_TRANSPOSE = "  ".join(
    f"{result}q = QuantizeLinear({source}, s, z)  {result}d = DequantizeLinear({result}q, s, z)  {result} = {call}"
    for source, result, call in (
        ("a", "r", "Reshape(rd, six)"),
        ("r", "t", "Transpose <perm = [0, 1, 3, 2, 4, 5]> (td)"),
        ("t", "u", "Reshape(ud, two)"),
        ("u", "b", "Relu(bd)"),
    )
)
# Each graph, with its partitions and the operators that stay on the CPU.
CASES = {
    "gelu": (between_products(f"{ERF}  m = Mul(a, s)  b = Mul(m, half)", GELU), 1, set()),
    "gelu, halved first": (between_products(f"{ERF}  m = Mul(a, half)  b = Mul(m, s)", GELU), 1, set()),
    "gelu by dynamo": (between_products(f"{ERF}  m = Mul(half, s)  b = Mul(a, m)", GELU), 1, set()),
    "a lone Erf": (between_products("b = Erf(a)"), 2, {"Erf"}),
    "dynamic quantization": (
        between_products(f"{PRODUCT}  k = Mul(s, ws)  b = Mul(f, k)", WEIGHTS),
        1,
        set(),
    ),
    "an integer product without its scale": (
        between_products(f"{PRODUCT}  b = Mul(f, ws)", WEIGHTS),
        2,
        {"DynamicQuantizeLinear", "MatMulInteger"},
    ),
    "windows": (between_products(TRANSPOSE.format([0, 1, 3, 2, 4, 5]), SHAPES), 1, set()),
    "quantized windows": (
        between_products(QUANTIZED_TRANSPOSE, SHAPES + ", float s = {0.1}, uint8 z = {128}"),
        1,
        set(),
    ),
    "a batch of blocks to depth": (
        between_products(TRANSPOSE.format([0, 3, 5, 1, 2, 4]), SHAPES),
        2,
        {"Reshape", "Transpose"},
    ),
    "six real axes": (
        between_products(TRANSPOSE.format([5, 3, 1, 4, 2, 0]), SHAPES),
        2,
        {"Reshape", "Transpose"},
    ),
    "a scaled Gemm": (between_products("b = Gemm <alpha = 0.5> (a, x)"), 2, {"Gemm"}),
    "a QDQ model": (
        """(float[1,4] x) => (float[1,4] y) <float s = {0.1}, uint8 z = {128}> { q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)  t = Tanh(d)  r = QuantizeLinear(t, s, z)  y = DequantizeLinear(r, s, z) }""",
        1,
        {"QuantizeLinear", "DequantizeLinear"},
    ),
    "a shape that ONNX Runtime stores": (
        """(float[n,4] x) => (float[n,2,2] y) <int64 first = {0}, int64[1] axes = {0}, int64[2] rest = {2, 2}> {
        s = Shape(x)  g = Gather(s, first)  u = Unsqueeze(g, axes)  c = Concat <axis = 0> (u, rest)
        y = Reshape(x, c) }""",
        0,
        {"Reshape"},
    ),
    "a size of another tensor, by its name": (
        """(float[n,m,4] x) => (float[n,m,2,2] y) <int64 first = {0}, int64[1] axes = {0}, int64[3] rest = {-1, 2, 2}> {
        s = Shape(x)  g = Gather(s, first)  u = Unsqueeze(g, axes)  c = Concat <axis = 0> (u, rest)
        t = Tanh(x)  y = Reshape(t, c) }""",
        0,
        {"Tanh", "Reshape"},
    ),
    "a size of another tensor, whose name is lost": (
        """(float[n,m,4] x) => (float[n,m,2,2] y) <int64 first = {0}, int64[1] axes = {0}, int64[3] rest = {-1, 2, 2},
        int64[3] ones = {1, 1, 1}> { s = Shape(x)  g = Gather(s, first)  u = Unsqueeze(g, axes)
        c = Concat <axis = 0> (u, rest)  k = Max(s, ones)  t = Reshape(x, k)  y = Reshape(t, c) }""",
        1,
        {"Shape", "Reshape"},
    ),
    "a quantized BatchNormalization": (
        """(uint8[1,2,4,4] x) => (uint8[1,2,4,4] y) <float s = {0.1}, uint8 z = {128}, uint8[2] w = {138, 148},
        int32[2] b = {1, 2}, float bs = {0.01}, int32 bz = {0}, float[2] v = {1, 2}> {
        d = DequantizeLinear(x, s, z)  g = DequantizeLinear(w, s, z)  c = DequantizeLinear(b, bs, bz)
        n = BatchNormalization(d, g, c, v, v)  y = QuantizeLinear(n, s, z) }""",
        1,
        set(),
    ),
    "a computed shape": (
        "(float[2,4] x, int64[2] s) => (float[?,?] y) { r = Tanh(x)  y = Reshape(r, s) }",
        1,
        {"Reshape"},
    ),
}


@pytest.fixture(scope="module")
def qnn():
    require_runtime("qnn")
    with RuntimeProcess("onnxruntime", provider="QNN") as process:
        yield process


@pytest.mark.parametrize("case", CASES)
def test_the_partitions_are_the_real_ones(tmp_path, qnn, case):
    graph, partitions, on_cpu = CASES[case]
    path = write(tmp_path, graph)
    with qnn.load(path, LoadOptions()) as session:
        placed = session.facts().placed
    assert len({node.partition for node in placed} - {None}) == partitions
    assert {node.op_type for node in placed if not node.is_taken} == on_cpu

    result = judge(path, "ort-qnn")
    nodes = analyze(path).nodes
    assert (result.verdict, result.partitions) == ("partial" if on_cpu else "runs", partitions)
    assert {nodes[each].op_type for issue in result.issues for each in issue.node_ids} == on_cpu
    assert all(issue.advice for issue in result.issues)


def test_a_run_gives_the_real_partitions(tmp_path):
    require_runtime("qnn")
    run = onnxray.run(write(tmp_path, CASES["a lone Erf"][0]), provider="QNN")
    assert (run.provider_nodes.partitions, run.provider_nodes.cpu_operators) == (2, {"Erf": 1})


def test_a_node_that_is_taken_and_does_not_compile_blocks_the_model(tmp_path, qnn):
    graph = "(double[1,1,4,4] x) => (double[1,1,3,3] y) { y = MaxPool <kernel_shape = [2, 2]> (x) }"
    path = write(tmp_path, graph)
    with pytest.raises(RuntimeFailure):
        qnn.load(path, LoadOptions())
    result = judge(path, "ort-qnn")
    assert (result.verdict, result.issues[0].effect) == ("blocked", "blocks")
    assert "fails to compile or run for float64" in result.issues[0].reason


DOUBLES = "(double[2,2] x) => (double[2,2] y) "
FLOATS = "(float[2,2] x) => (float[2,2] y) "
IMAGE = "(float[1,2,{0},{0}] x) => (float[1,2,{1},{1}] y) "
POOL = "{ y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [0, 0, 0, 0], ceil_mode = 1> (x) }"
RESIZE = '<int64[4] s = {{1, 2, {0}, {0}}}> {{ y = Resize (x, "", "", s) }}'
SCALED = """(float[1,2,10,10] x) => (float[1,2,{1},{1}] y) <float[4] s = {{1, 1, {0}, {0}}}> {{
y = Resize <mode = "linear"> (x, "", s) }}"""
PADDED = (
    "(float[1,1,4,4] x) => (float[1,1,{0},{0}] y) <int64[8] p = {{{1}}}, float[1,1,2,2] w = {{1, 2, 3, 4}}> "
)
AFTER, AROUND = "0, 0, 0, 0, 0, 0, 1, 1", "0, 0, 1, 1, 0, 0, 1, 1"
CEILED = (
    "{{ y = MaxPool <kernel_shape = [{0}, {0}], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x) }}"
)
GATHERED = "(float[4,1] x) => (float[{0},1] y) <int64[{0}] i = {{3, 0, 2, 1}}> {{ y = Gather(x, i) }}"
RMS_NORM = """(float[1,3,4] x) => (float[1,3,4] y) <float two = {{2}}, float e = {{0.00001}},
float[4] w = {{1, 2, 3, 4}}> {{ p = Pow(x, two)  m = ReduceMean <axes = [-1]> (p)  a = Add(m, e)  s = Sqrt(a)
{}  y = Mul(w, n) }}"""
INTEGERS = "(int64[2,2] x) => ({}[2,2] y) "
VERDICTS = {
    "a scale that fits": (SCALED.format(0.5, 5), "runs"),
    "a scale whose size is rounded": (SCALED.format(0.58, 5), "blocked"),
    "padding all around": (PADDED.format(6, AROUND) + "{ y = Pad(x, p) }", "runs"),
    "an Einsum that is a MatMul": (FLOATS + '{ y = Einsum <equation = "pq, rq -> pr"> (x, x) }', "runs"),
    "another Einsum": (FLOATS + '{ y = Einsum <equation = "qp,qr->pr"> (x, x) }', "partial"),
    "an epsilon of 0": (
        """(float[1,2,4] x) => (float[1,2,4] y) <float[2] s = {1, 2}> {
        y = InstanceNormalization <epsilon = 0.0> (x, s, s) }""",
        "partial",
    ),
    "int64 of four axes": ("(int64[1,2,2,2] x) => (int64[1,2,2,2] y) { y = Mul(x, x) }", "runs"),
    "int64 of five axes": ("(int64[1,2,2,2,2] x) => (int64[1,2,2,2,2] y) { y = Mul(x, x) }", "blocked"),
    "int64 of five axes inside": (
        "(int32[1,2,2,2,2] x) => (float[1,2,2,2,2] y) { a = Cast <to = 7> (x)  b = Mul(a, a)  y = Cast <to = 1> (b) }",
        "runs",
    ),
    "a NonZero of a constant": (
        "(int64[3] x) => (int64[1,3] y) <float[3] c = {1, 1, 1}> { n = NonZero(c)  y = Add(x, n) }",
        "partial",
    ),
    "padding that a Conv absorbs": (PADDED.format(4, AFTER) + "{ t = Pad(x, p)  y = Conv(t, w) }", "runs"),
    "a last window that is kept": (IMAGE.format(6, 4) + CEILED.format(3), "runs"),
    "a last window that is dropped": (IMAGE.format(5, 3) + CEILED.format(2), "blocked"),
    "the mask of a BERT": (GATHERED.format("1,1,1,4"), "runs"),
    "five axes in a batch": (GATHERED.format("2,1,1,2"), "blocked"),
    "a truncation": (FLOATS + "{ a = Cast <to = 7> (x)  y = Cast <to = 1> (a) }", "blocked"),
    "a whole number through int64": (
        FLOATS + "{ r = Round(x)  a = Cast <to = 7> (r)  y = Cast <to = 1> (a) }",
        "runs",
    ),
    "noise alone": (FLOATS + "{ y = RandomNormalLike(x) }", "blocked"),
    "an RMS norm that divides": (RMS_NORM.format("n = Div(x, s)"), "runs"),
    "the RMS norm of a Llama": (RMS_NORM.format("r = Reciprocal(s)  n = Mul(x, r)"), "blocked"),
    "int64 inside": (INTEGERS.format("float") + "{ a = Transpose(x)  y = Cast <to = 1> (a) }", "runs"),
    "int64 from port to port": (INTEGERS.format("int64") + "{ y = Transpose(x) }", "partial"),
    "a Cast to an int64 output": ("(float[2,2] x) => (int64[2,2] y) { y = Cast <to = 7> (x) }", "partial"),
    "a roll by 0": (
        FLOATS + "<int64[1] z = {0}> { e = Slice(x, z, z, z)  y = Concat <axis = 0> (e, x) }",
        "runs",
    ),
    "a Dropout that trains": (
        FLOATS + "<float r = {0.5}, bool t = {1}> { a = Exp(x)  d = Dropout(a, r, t)  y = Add(d, x) }",
        "runs",
    ),
    "added noise": (FLOATS + "{ n = RandomNormalLike(x)  y = Add(n, x) }", "runs"),
    "a Gemm as torch.mm exports it": (FLOATS + "{ y = Gemm <beta = 0.0> (x, x) }", "runs"),
    "axes left out": ("(float[2,2] x) => (float[1,1] y) { y = ReduceSum(x) }", "runs"),
    "axes left blank": ('(float[2,2] x) => (float[1,1] y) { y = ReduceSum(x, "") }', "partial"),
    "float64 only at the ports": (DOUBLES + "{ a = Add(x, x)  y = Add(a, a) }", "partial"),
    "float64 through a copy": (DOUBLES + "{ i = Identity(x)  a = Add(i, i)  y = Add(a, a) }", "partial"),
    "float64 at a cut": (DOUBLES + "{ a = Add(x, x)  b = Mul(a, a)  y = Add(b, b) }", "blocked"),
    "float64 inside": (FLOATS + "{ a = Cast <to = 11> (x)  b = Exp(a)  y = Cast <to = 1> (b) }", "runs"),
    "float64 inside, at a cut": (
        FLOATS + "{ a = Cast <to = 11> (x)  b = Trilu(a)  y = Cast <to = 1> (b) }",
        "blocked",
    ),
    "float64 apart from the cut": (
        FLOATS + "{ a = Cast <to = 11> (x)  b = Exp(a)  c = Cast <to = 1> (b)  y = Trilu(c) }",
        "partial",
    ),
    "windows that fit": (IMAGE.format(9, 4) + POOL, "runs"),
    "a window that overhangs": (IMAGE.format(10, 5) + POOL, "blocked"),
    "a Resize without ties": (IMAGE.format(8, 16) + RESIZE.format(16), "runs"),
    "a Resize with ties": (IMAGE.format(8, 4) + RESIZE.format(4), "blocked"),
}


@pytest.mark.parametrize("case", VERDICTS)
def test_the_verdict_follows_float64_and_sizes_as_the_provider_does(tmp_path, qnn, case):
    graph, verdict = VERDICTS[case]
    path = write(tmp_path, graph)
    (port,) = read_ports(str(path)).inputs
    inputs = {"x": np.random.default_rng(0).uniform(0.1, 1, port.shape).astype(port.dtype)}
    real = RuntimeLoader(qnn).outcome(path, inputs)
    assert ("partial" if real.fell_back else "blocked" if real.is_failure else "runs") == verdict

    result = judge(path, "ort-qnn")
    assert result.verdict == verdict
    assert all(issue.advice for issue in result.issues)


def test_a_fault_that_depends_on_the_sizes_is_unknown(tmp_path, qnn):
    answers = []
    for side in (8, 56):
        graph = f"(float[1,3,{side},{side}] x) => (y) <int64[8] p = {{{AFTER}}}> {{ y = Pad(x, p) }}"
        path = write(tmp_path, graph)
        inputs = {"x": np.random.default_rng(0).uniform(0.1, 1, (1, 3, side, side)).astype(np.float32)}
        answers.append(RuntimeLoader(qnn).outcome(path, inputs).answer)
        assert judge(path, "ort-qnn").verdict == "unknown"
    assert answers == ["wrong", "right"]
