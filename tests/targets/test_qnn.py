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
SIZES = "int64 first = {0}, int64 second = {1}, int64[1] axes = {0}, int64[2] rest = {2, 2}"
UINT8 = "float s = {0.1}, uint8 z = {128}, uint8[4] w = {1, 2, 3, 4}"

BY_CHANNEL = "float[2] s = {0.1, 0.2}, int8[2] z = {0, 0}"


def copied_sizes(measured, result="c"):
    """The nodes that make the shape [n, m, 2, 2] from a tensor whose first axes are n and m."""
    parts = [
        f"{result}{index} = Gather({result}s, {index})  {result}u{index} = Unsqueeze({result}{index}, axes)"
        for index in ("first", "second")
    ]
    concat = f"{result} = Concat <axis = 0> ({result}ufirst, {result}usecond, rest)"
    return f"{result}s = Shape({measured})  {'  '.join(parts)}  {concat}"


def chained_reshapes(count):
    """Each Reshape's sizes have their names only once the Reshape before it has a stored shape."""
    blocks = [
        f"t{at} = Tanh(x{at})  {copied_sizes(f'x{at}', f'c{at}')}  r{at} = Reshape(t{at}, c{at})  "
        f"x{at + 1} = Reshape(r{at}, back)"
        for at in range(count)
    ]
    stored = f"{SIZES}, int64[3] back = {{0, 0, 4}}"
    return f"(float[n,m,4] x0) => (float[n,m,4] x{count}) <{stored}> {{ {'  '.join(blocks)} }}"


# Each graph, with its partitions and the operators that stay on the CPU: None if ONNX Runtime adds or regroups some.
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
    "sizes of a tensor of another width": (
        f"""(float[n,m,2] x) => (float[n,m,2,2] y) <{SIZES}> {{ {copied_sizes("x")}
        t = Concat <axis = 2> (x, x)  y = Reshape(t, c) }}""",
        0,
        {"Concat", "Reshape"},
    ),
    "a fixed size of another tensor": (
        f"""(float[n,3,4] x, float[k,3,4] v) => (float[k,3,2,2] y) <{SIZES}> {{ {copied_sizes("x")}
        y = Reshape(v, c) }}""",
        0,
        {"Reshape"},
    ),
    "two shapes that are merged into one": (
        f"""(float[n,m,4] x) => (float[n,m,2,2] y) <{SIZES}> {{ {copied_sizes("x")}  {copied_sizes("x", "d")}
        t = Tanh(x)  a = Reshape(x, c)  b = Reshape(t, d)  y = Add(a, b) }}""",
        1,
        {"Shape", "Tanh", "Reshape", "Add"},
    ),
    "as many stored shapes as passes": (chained_reshapes(10), 0, {"Tanh", "Reshape"}),
    "more stored shapes than passes": (chained_reshapes(12), 2, {"Shape", "Tanh", "Reshape"}),
    "a constant that a stored shape lets fold": (
        """(float[n,4] x) => (float[?,?] y) <int64 last = {1}, int64[1] axes = {0}, int64[1] one = {1},
        float[4] w = {1, 2, 3, 4}> { s = Shape(x)  g = Gather(s, last)  u = Unsqueeze(g, axes)
        c = Concat <axis = 0> (one, u)  r = Reshape(w, c)  h = Shape(r)  k = Mul(h, h)  f = Cast <to = 1> (k)
        m = ReduceSum(f)  y = Add(x, m) }""",
        0,
        {"Add"},
    ),
    "idle nodes between two that fall back": (
        between_products(
            "e = Erf(a)  c = Cast <to = 1> (e)  m = Mul(one, c)  p = Expand(m, size)  b = Erf(p)",
            ", float one = {1}, int64[2] size = {8, 8}",
        ),
        2,
        {"Erf"},
    ),
    "the shape of a transposed tensor": (
        """(float[n,2,3] x) => (float[n,3,2] y) { t = Transpose <perm = [0, 2, 1]> (x)  s = Shape(t)
        y = ConstantOfShape(s) }""",
        1,
        None,
    ),
    "an unfold": (
        """(float[1,2,2,2,4] x) => (float[8,4] y) <int64[2,2] i = {0, 2, 1, 3}, int64[2] b = {8, 4}> {
        h = Gather <axis = 4> (x, i)  t = Transpose <perm = [0, 1, 2, 4, 3, 5]> (h)  y = Reshape(t, b) }""",
        1,
        set(),
    ),
    "a lone DequantizeLinear": (
        f"(float[n,4] x) => (float[n,4] y) <{UINT8}> {{ d = DequantizeLinear(w, s, z)  y = Add(x, d) }}",
        0,
        {"DequantizeLinear", "Add"},
    ),
    "a quantized constant that is folded": (
        f"""(float[n,4] x) => (float[n,4] y) <{UINT8}> {{ d = DequantizeLinear(w, s, z)  e = Exp(d)
        q = QuantizeLinear(e, s, z)  f = DequantizeLinear(q, s, z)  y = Add(x, f) }}""",
        0,
        {"DequantizeLinear", "Add"},
    ),
    "a quantization that is carried back": (
        """(int8[1,4] x) => (int8[1,1,4] y) <float s = {0.1}, int8 z = {0}, int64[1] axes = {0}> {
        d = DequantizeLinear(x, s, z)  n = Neg(d)  u = Unsqueeze(n, axes)  y = QuantizeLinear(u, s, z) }""",
        1,
        None,
    ),
    "a LayerNormalization with an int8 scale and no bias": (
        """(uint8[1,3,4] x) => (uint8[1,3,4] y) <float s = {0.1}, uint8 z = {128}, int8[4] w = {1, 2, 3, 4}> {
        d = DequantizeLinear(x, s, z)  g = DequantizeLinear(w, s)  n = LayerNormalization(d, g)
        y = QuantizeLinear(n, s, z) }""",
        0,
        None,
    ),
    "sizes from quantized numbers": (
        """(float[8,8] x) => (float[8,8] y) <uint8[2] w = {8, 8}, float s = {1}, uint8 z = {0}> {
        a = MatMul(x, x)  d = DequantizeLinear(w, s, z)  c = Cast <to = 7> (d)  r = Reshape(a, c)  t = Tanh(r)
        b = Add(t, x)  y = MatMul(b, x) }""",
        2,
        {"Reshape", "Tanh", "Add"},
    ),
    "weights by channel that only the CPU reads": (
        f"""(float[n,2] x) => (y) <{BY_CHANNEL}, int8[2,2] w = {{1, 2, 3, 4}}, int8[2,2] v = {{1, 2, 3, 5}}> {{
        d = DequantizeLinear(w, s, z)  e = DequantizeLinear(v, s, z)  a = MatMul(x, d)  y = MatMul(a, e) }}""",
        0,
        {"DequantizeLinear", "MatMul"},
    ),
    "a transposed weight": (
        """(float[n,2] x) => (y) <float s = {0.1}, uint8 z = {128}, uint8[2,2] w = {1, 2, 3, 4}> {
        d = DequantizeLinear(w, s, z)  t = Transpose(d)  y = MatMul(x, t) }""",
        0,
        {"DequantizeLinear", "MatMul"},
    ),
    "a free axis that is pooled away": (
        """(float[1,t,4] x) => (y) { m = ReduceMean <axes = [1]> (x)  r = Reciprocal(m)  y = Mul(x, r) }""",
        1,
        {"ReduceMean", "Mul"},
    ),
    "a Reciprocal of a declared shape": (
        "(float[2,4] x, int64[2] s) => (float[4,2] y) <float[4,2] r> { r = Reshape(x, s)  y = Reciprocal(r) }",
        1,
        set(),
    ),
    "a Reciprocal in a branch": (
        """(float[n,4] x, bool c) => (y) { y = If(c) <then_branch = a () => (float[n,4] p) { p = Reciprocal(x) },
        else_branch = b () => (float[n,4] q) { q = Relu(x) }> }""",
        0,
        None,
    ),
    "a vector after Transposes that cancel": (
        """(float[1,2,2,2] x) => (y) <float[2,2,1,1] w = {1, 2, 3, 4}, int64[1] m = {-1}, int64[2,2] i = {0, 1, 2, 3}> {
        c = Conv(x, w)  t = Transpose <perm = [0, 2, 3, 1]> (c)  r = Reshape(t, m)  g = Gather(r, i)
        y = Transpose(g) }""",
        1,
        set(),
    ),
    "a vector that is reduced to a number": (
        """(float[1,2,2,2] x) => (y) <float[2,2,1,1] w = {1, 2, 3, 4}, int64[1] m = {-1}> { c = Conv(x, w)
        r = Reshape(c, m)  g = ReduceMax <keepdims = 0> (r)  a = Div(c, g)  y = Conv(a, w) }""",
        1,
        set(),
    ),
    "an empty Slice of a copy": (
        """(float[2,4] x) => (y) <int64[1] z = {0}> { t = Identity(x)  e = Slice(t, z, z, z)
        y = Concat <axis = 0> (x, e) }""",
        1,
        set(),
    ),
    "windows whose shape is read": (
        between_products(
            """r = Reshape(a, six)  t = Transpose <perm = [0, 1, 3, 2, 4, 5]> (r)  s = Shape <end = 2> (t)
            f = Mul(s, s)  k = Add(f, f)  b = Reshape(t, k)""",
            SHAPES,
        ),
        1,
        set(),
    ),
    "six axes between two Reshapes": (
        between_products("r = Reshape(a, six)  b = Reshape(r, two)", SHAPES),
        1,
        set(),
    ),
    "quantizers between two nodes that form no group": (
        """(int8[2,2] x) => (y) <float s = {0.1}, uint8 z = {128}> { d = DequantizeLinear(x, s)  a = Cosh(d)
        q = QuantizeLinear(a, s, z)  e = DequantizeLinear(q, s, z)  b = Sinh(e)  y = Cosh(b) }""",
        1,
        None,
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
    left = {node.op_type for node in placed if not node.is_taken}

    result = judge(path, "ort-qnn")
    nodes = analyze(path).nodes
    assert (result.verdict, result.partitions) == ("partial" if left else "runs", partitions)
    named = {nodes[each].op_type for issue in result.issues for each in issue.node_ids}
    assert named == left == on_cpu or (on_cpu is None and named & left)
    assert all(issue.advice for issue in result.issues)


def convolution(op_type, rank, zero_point):
    sides = ",1" * (rank - 2)
    return f"""(uint16[1,2{sides}] x) => (y) <float s = {{0.1}}, uint16 z = {{{zero_point}}},
    uint16[2,2{sides}] w = {{1, 2, 3, 4}}> {{ d = DequantizeLinear(x, s, z)  g = DequantizeLinear(w, s, z)
    c = {op_type}(d, g)  y = QuantizeLinear(c, s, z) }}"""


FLATTENED = """(float[1,2,2,2] x, float[8,8] v) => (y) <int64[{}] m = {{{}}}> {{
t = Transpose <perm = [0, 2, 3, 1]> (x)  r = Reshape(t, m)  a = Add(r, v)  y = {} }}"""
SPLIT_AXES = """(float[1,4,6] x, float[8,24] v) => (y) <int64[4] m = {{{}}}, int64[1] flat = {{-1}}> {{
t = Transpose <perm = [0, 2, 1]> (x)  u = Reshape(t, m)  e = Relu(u)  r = Reshape(e, flat)  a = Add(r, v)
y = Transpose(a) }}"""
EMPTY = """(int64[2] x, int64[2] v) => (y) <int64[1] z = {{0}}, int64[1] two = {{2}}> {{
e = Slice(x, two, two, z)  y = Concat <axis = 0> ({}, e) }}"""
LOOSE_WEIGHT = """(float[1,2,3,3] x) => (y) <{}, int8[2,2,1,1] w = {{1, 2, 3, 4}}> {{
d = DequantizeLinear <axis = 0> (w, s, z)  y = Conv(x, d) }}"""
# Each graph that is refused, with the operator to blame, words of the reason, and a near graph that loads.
REFUSED = {
    **{
        f"a {op_type} of a free shape": (
            f"(float[n,4] x) => (y) {{ y = {op_type}(x) }}",
            op_type,
            "free shape",
            f"(float[2,4] x) => (y) {{ y = {op_type}(x) }}",
        )
        for op_type in ("Reciprocal", "Tan")
    },
    **{
        f"a {op_type} of rank {rank} in uint16": (
            convolution(op_type, rank, zero_point),
            op_type,
            "uint16",
            convolution(op_type, *near),
        )
        for op_type in ("Conv", "ConvTranspose")
        for rank, zero_point, near in ((3, 5, (3, 32768)), (5, 32768, (4, 5)))
    },
    "a vector between Transposes": (
        FLATTENED.format(1, "8", "Transpose(a)"),
        "Reshape",
        "between two Transposes",
        FLATTENED.format(2, "1, 8", "Transpose(a)"),
    ),
    "a vector further from the second Transpose": (
        FLATTENED.format(1, "8", "Exp(a)  u = Transpose(y)").replace("=> (y)", "=> (u)"),
        "Reshape",
        "between two Transposes",
        FLATTENED.format(1, "8", "MatMul(a, v)  u = Transpose(y)").replace("=> (y)", "=> (u)"),
    ),
    "a vector after a Transpose and a split of its axes": (
        SPLIT_AXES.format("1, 6, 2, 2"),
        "Reshape",
        "between two Transposes",
        SPLIT_AXES.format("1, 4, 3, 2"),
    ),
    "an empty Slice of an input that nothing else reads": (
        EMPTY.format("v"),
        "Slice",
        "empty",
        EMPTY.format("x"),
    ),
    "a float Conv with a weight by channel": (
        LOOSE_WEIGHT.format(BY_CHANNEL),
        "Conv",
        "scale for each channel",
        LOOSE_WEIGHT.format("float s = {0.1}, int8 z = {0}"),
    ),
    "a weight that two nodes on the CPU read": (
        f"(float[n,4] x) => (y) <{UINT8}> {{ d = DequantizeLinear(w, s, z)  a = Add(x, d)  y = Mul(a, d) }}",
        "DequantizeLinear",
        "nothing but constants",
        f"(float[2,4] x) => (y) <{UINT8}> {{ d = DequantizeLinear(w, s, z)  a = Add(x, d)  y = Mul(a, d) }}",
    ),
    "a partition of constants": (
        f"(float[n,4] x) => (y) <{UINT8}> {{ d = DequantizeLinear(w, s, z)  e = Exp(d)  y = Add(x, e) }}",
        "DequantizeLinear",
        "nothing but constants",
        f"(float[2,4] x) => (y) <{UINT8}> {{ d = DequantizeLinear(w, s, z)  e = Exp(d)  y = Add(x, e) }}",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_of_the_whole_model_is_foreseen_and_named(tmp_path, qnn, case):
    graph, op_type, words, near = REFUSED[case]
    path = write(tmp_path, graph, opset=21)
    with pytest.raises(RuntimeFailure):
        qnn.load(path, LoadOptions())
    result = judge(path, "ort-qnn")
    assert result.verdict == "blocked"
    assert result.if_fixed is None or result.if_fixed.verdict == "runs"
    (issue,) = (each for each in result.issues if each.op_type == op_type)
    assert issue.effect == "blocks" and words in issue.reason and issue.advice

    path = write(tmp_path, near, opset=21)
    with qnn.load(path, LoadOptions()) as session:
        assert all(node.is_taken for node in session.facts().placed)
    assert judge(path, "ort-qnn").verdict == "runs"


def test_the_verdict_at_fixed_sizes_is_that_of_the_fixed_model(tmp_path):
    norm = RMS_NORM.format("r = Reciprocal(s)  n = Mul(x, r)")
    truncation = """(float[1,3,4] x) => (float[1,3,4] y) <float half = {0.5}> { s = Shape <end = 1> (x)
    f = Cast <to = 1> (s)  h = Mul(f, half)  i = Cast <to = 7> (h)  k = Cast <to = 1> (i)  y = Add(x, k) }"""
    for graph, verdict in ((norm, "blocked"), (truncation, "runs")):
        assert judge(write(tmp_path, graph), "ort-qnn").verdict == verdict
        dynamic = judge(write(tmp_path, graph.replace("[1,3,4]", "[n,3,4]")), "ort-qnn")
        assert (dynamic.verdict, dynamic.if_fixed.verdict) == ("blocked", verdict)


def test_the_advice_to_fix_the_shapes_comes_with_what_would_then_block(tmp_path):
    result = judge(
        write(tmp_path, convolution("Conv", 3, 5).replace("[1,2,1]", "[n,2,1]"), opset=21), "ort-qnn"
    )
    assert (result.verdict, result.if_fixed.verdict) == ("partial", "blocked")
    assert "With fixed input shapes it would be blocked." in result.message
    (warning,) = (issue for issue in result.issues if issue.effect == "warning")
    assert warning.reason.startswith("Once the input shapes are fixed: Conv") and "8 bits" in warning.advice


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
