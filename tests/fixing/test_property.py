"""Whatever the graph, target and options, a fix never writes a model that differs or does not load."""

import itertools
import random
import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.fixing.models import operators, parsed, reasons

# Each turns one or two values of the shape [n, 4] into another. {t} is a name of its own.
DENSE = "{t} = MatMul({a}, up)  {t}b = Relu({t})  {y} = MatMul({t}b, down)"
STEPS = [
    DENSE,
    "{t} = Unsqueeze({a}, last)  {t}b = InstanceNormalization({t}, w1, w2)  {y} = Squeeze({t}b, last)",
    "{y} = Add({a}, {b})",
    "{y} = Sub({a}, w1)",
    "{y} = Mean({a}, {b}, w2)",
    "{y} = Identity({a})",
    "{y} = Abs({a})",
    "{y} = Neg({a})",
    "{y} = Elu({a})",
    "{y} = HardSwish({a})",
    "{y} = LeakyRelu<alpha=0.3>({a})",
    "{y} = Softplus({a})",
    "{y} = Softmax<axis=0>({a})",
    "{y} = LogSoftmax({a})",
    "{t} = Tanh({a})  {y} = Pow({t}, two)",
    "{y} = Gemm<transB=1>({a}, m1, w1)",
    "{y} = MatMul({a}, m2)",
    "{y} = LayerNormalization<epsilon=0.1>({a}, w1, w2)",
    "{y} = Gather<axis=1>({a}, order)",
    "{t} = Unsqueeze({a}, last)  {y} = Flatten({t})",
    "{t} = Shape({a})  {y} = Reshape({b}, {t})",
    "{t} = ReduceSum({a}, last)  {y} = Add({b}, {t})",
    "{t}, {t}b = Split<axis=1>({a}, halves)  {y} = Concat<axis=1>({t}b, {t})",
    "{t} = Constant<value=float {{0.5}}>()  {t}b = Neg({t})  {y} = Mul({a}, {t}b)",
    "{y} = If(flag) <then_branch = t () => (float[n,4] {t}) {{ {t} = Neg({a}) }},"
    " else_branch = e () => (float[n,4] {t}) {{ {t} = Sub({a}, {b}) }}>",
    # Only extreme inputs take this branch.
    "{t}a = Mul({a}, {a})  {t}b = ReduceSum<keepdims=0>({t}a)  {t}c = Greater({t}b, far)"
    "  {y} = If({t}c) <then_branch = t () => (float[n,4] {t}) {{ {t} = LogSoftmax({a}) }},"
    " else_branch = e () => (float[n,4] {t}) {{ {t} = Abs({b}) }}>",
    "{y} = Loop(trips, flag, {a}) <body = l (int64 {t}i, bool {t}c, float[n,4] {t}s) => (bool {t}d, float[n,4] {t})"
    " {{ {t}d = Identity({t}c)  {t}e = HardSwish({t}s)  {t} = Sub({t}e, {b}) }}>",
]
REMOVABLE = (
    "Abs Elu Flatten Gather Gemm HardSwish InstanceNormalization LayerNormalization LeakyRelu LogSoftmax Max Mean "
    "Neg Pow ReduceSum Shape Slice Softmax Softplus Split Sub Unsqueeze"
).split()
CONSTANTS = """<float two = {2}, float far = {1e7}, int64 trips = {2}, int64[1] last = {-1},
    int64[2] halves = {1, 3}, int64[4] order = {-1, 0, 1, 1}>"""
ALLOWED = {None: 1e-4, "float16": 0.1, "int8": 0.3}  # About the relative errors of the default goals.
# The inputs that an exact fix must hold on. A lower precision holds only on the first few.
SCALES = {"usual": 1, "large": 3, "zeros": 0, "tiny": 1e-20, "huge": 1e4, "offset": 0.2, "empty": 1}


def random_graph(chance, needs_weights):
    values, lines = ["x"], []
    steps = chance.choices(STEPS, k=chance.randint(3, 10))
    for index, step in enumerate([DENSE, *steps] if needs_weights else steps):
        names = {"a": values[-1 if chance.random() < 0.7 else 0], "b": chance.choice(values)}
        lines.append(step.format(y=f"v{index}", t=f"t{index}", **names))
        values.append(f"v{index}")
    outputs = ", ".join(
        f"float[n,4] {name}" for name in sorted({values[-1], values[1], chance.choice(values[1:])})
    )
    return f"(float[n,4] x, bool flag) => ({outputs}) {CONSTANTS} {{ {'  '.join(lines)} }}"


def model_of(graph, opset, dtype):
    vector, matrix = np.array([0.5, -1, 2, 0.25]), np.arange(16).reshape(4, 4) / 16
    wide = np.random.default_rng(0).integers(-100, 100, (2, 1024)) / 512
    weights = {"w1": vector, "w2": vector, "m1": matrix, "m2": matrix.T}
    weights |= {"up": wide[0].reshape(4, 256), "down": wide[1].reshape(256, 4)}
    graph = graph if dtype == np.float32 else re.sub(r"\bfloat\b", "double", graph)
    return parsed(graph, opset=opset, ir=10, **{name: each.astype(dtype) for name, each in weights.items()})


def feeds(kinds, rows):
    for kind, flag in itertools.product(kinds, (False, True)):
        x = np.random.default_rng(1).normal(size=(0 if kind == "empty" else rows, 4)) * SCALES[kind]
        yield kind, {"x": (x + (1013 if kind == "offset" else 0)).astype(np.float32), "flag": np.array(flag)}


def answers(evaluator, feed):
    """Returns None where the model has no answer. ONNX's own Softplus overflows, so that counts as none."""
    try:
        with np.errstate(all="ignore"):
            outputs = evaluator.run(None, feed)
    except ValueError:  # Such as the maximum of no elements.
        return None
    return outputs if all(np.isfinite(each).all() for each in outputs) else None


@pytest.mark.parametrize("seed", range(30))
def test_a_fix_writes_the_same_function_or_nothing(fix, seed):
    """The truth is the original in float64. A result may be off by some times what float32 itself is."""
    chance = random.Random(seed)
    precision = chance.choice([None, None, None, "float16", "int8"])
    graph, opset = random_graph(chance, precision == "int8"), chance.choice([17, 18, 21])
    removed, is_fixed = chance.sample(REMOVABLE, chance.randint(0, 6)), chance.random() < 0.4
    target = {
        "extends": "ort-cpu-1.32",
        "remove": removed,
        "opset_range": [7, chance.choice([11, 13, 17, 21])],
    }
    model = model_of(graph, opset, np.float32)
    result = fix(model, target, dims={"n": 6} if is_fixed else {}, **({precision: True} if precision else {}))
    if result.path is None:
        assert precision or all(obstacle.nodes for obstacle in result.fix.obstacles), reasons(result)
        assert "result" not in reasons(result) and "unexpected" not in reasons(result)
        return
    onnx.checker.check_model(result.path, full_check=True)
    assert not set(operators(result.path)) & set(removed)
    exact, old, new = map(ReferenceEvaluator, (model_of(graph, opset, np.float64), model, str(result.path)))
    kinds = [kind for kind in list(SCALES)[: 3 if precision else None] if not (is_fixed and kind == "empty")]
    for kind, feed in feeds(kinds, 6 if is_fixed else chance.choice([1, 3, 6])):
        truths, olds = answers(exact, feed | {"x": np.float64(feed["x"])}), answers(old, feed)
        if truths is None or olds is None:
            continue
        with np.errstate(all="ignore"):
            news = new.run(None, feed)
        for truth, own, answer in zip(truths, olds, news, strict=True):
            assert (answer.shape, answer.dtype) == (own.shape, own.dtype), (kind, graph)
            size = np.linalg.norm(truth) + np.linalg.norm(feed["x"]) + 1
            allowed = ALLOWED[precision] * size + 10 * np.linalg.norm(own - truth)
            assert np.linalg.norm(answer - truth) <= allowed, (kind, precision, graph)
