"""Random models made of look-alike blocks, with branches, loops, twins and dead nodes."""

import itertools
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SHAPE = [4, 8]
UNARY = ("Relu", "Sigmoid", "Tanh")
_STEPS = (
    *UNARY,
    "LeakyRelu",
    "LeakyRelu",
    "Add",
    "Add",
    "Mul",
    "MatMul",
    "MatMul",
    "bias",
    "Reshape",
    "Split",
)


def generated_model(seed, blocks=None, block_size=None):
    rng = random.Random(seed)
    builder = _Builder(seed)
    block_seed, size = rng.random(), block_size or rng.randint(2, 12)
    nodes, value = [], "x"
    for _ in range(blocks or rng.randint(1, 6)):
        value = builder.block(random.Random(block_seed), nodes, [value, "mask"], size, depth=0)
    nodes.append(helper.make_node("Identity", [value], ["y"]))
    inputs = [_tensor("x"), _tensor("mask"), _scalar("flag", TensorProto.BOOL)]
    graph = helper.make_graph(nodes, "main", inputs, [_tensor("y")], builder.weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _tensor(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, SHAPE)


def _scalar(name, dtype):
    return helper.make_tensor_value_info(name, dtype, [])


class _Builder:
    def __init__(self, seed):
        self.weights = []
        self._values = np.random.default_rng(seed)
        self._numbers = itertools.count()

    def block(self, rng, nodes, visible, size, depth):
        first, visible = visible[0], visible[::-1]
        for _ in range(size):
            nested = depth < 2 and rng.random() < 0.1
            step = rng.choice(("If", "Loop") if nested else _STEPS)
            source = visible[-1] if rng.random() < 0.7 else rng.choice(visible)
            visible.append(self._step(step, rng, nodes, source, rng.choice(visible), depth))
        return self._node(nodes, "Add", [visible[-1], first])

    def _step(self, step, rng, nodes, source, other, depth):
        match step:
            case "LeakyRelu":
                return self._node(nodes, step, [source], alpha=rng.choice((0.25, 0.5)))
            case "Add" | "Mul":
                return self._node(nodes, step, [source, other])
            case "MatMul":
                return self._node(
                    nodes, step, [source, self._stored(self._values.random((8, 8), np.float32))]
                )
            case "bias":
                return self._node(nodes, "Add", [source, self._stored(self._values.random(8, np.float32))])
            case "Reshape":
                target = self._node(nodes, "Constant", [], value=numpy_helper.from_array(np.array(SHAPE)))
                return self._node(nodes, step, [source, target])
            case "Split":
                halves = [self._name(), self._name()]
                nodes.append(helper.make_node(step, [source], halves, axis=1))
                return self._node(nodes, "Concat", rng.sample(halves, 2), axis=1)
            case "If":
                seeds = rng.choices((1, 2), k=2) if rng.random() < 0.5 else (rng.random(), rng.random())
                then, otherwise = (self._body(random.Random(s), [source, other], depth) for s in seeds)
                return self._node(nodes, step, ["flag"], then_branch=then, else_branch=otherwise)
            case "Loop":
                trip, going, carried, still_going = (self._name() for _ in range(4))
                body = self._body(rng, [carried, other], depth)
                body.input.extend(
                    [_scalar(trip, TensorProto.INT64), _scalar(going, TensorProto.BOOL), _tensor(carried)]
                )
                body.node.append(helper.make_node("Identity", [going], [still_going]))
                body.output.insert(0, _scalar(still_going, TensorProto.BOOL))
                return self._node(nodes, step, [self._stored(np.array(3)), "flag", source], body=body)
        return self._node(nodes, step, [source])

    def _body(self, rng, visible, depth):
        nodes = []
        result = self._node(
            nodes, "Identity", [self.block(rng, nodes, visible, rng.randint(1, 4), depth + 1)]
        )
        return helper.make_graph(nodes, self._name(), [], [_tensor(result)])

    def _node(self, nodes, op_type, inputs, **attributes):
        output = self._name()
        nodes.append(helper.make_node(op_type, inputs, [output], name=f"node_{output}", **attributes))
        return output

    def _stored(self, values):
        self.weights.append(numpy_helper.from_array(values, self._name()))
        return self.weights[-1].name

    def _name(self):
        return f"t{next(self._numbers)}"
