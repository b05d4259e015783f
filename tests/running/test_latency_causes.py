"""Why a model is slower. The optimised graphs are ONNX Runtime's own, and the times are made up."""

import math

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxray.gate import Baseline, check, parse_policy
from onnxray.render.comment import verdict_comment
from onnxray.render.run import run_blocks
from onnxray.report.runs import Ratio
from onnxray.running.compare import versions
from onnxray.running.kernels import find_kernels
from onnxray.running.latency_causes import latency_causes
from onnxray.running.runtimes.base import LoadOptions
from onnxray.running.runtimes.waits import Reading, Span, waits_within
from onnxray.running.session.client import RemoteSession
from onnxray.running.session.staging import StagedModel
from onnxray.text.plain import to_text
from tests.running.models import ints, layer_weight, layers, model
from tests.support.builders import noise
from tests.support.scramble import scrambled

CLIP = "OUT = Clip(IN, low, high)"
MAX_AND_MIN = '["OUT/Max"] OUT_max = Max(IN, low) ["OUT/Min"] OUT = Min(OUT_max, high)'


def convolutions(activations=(CLIP,) * 3, stride=2):
    """Four Convs with an activation between each two. The second has the stride."""
    body = ""
    for layer, activation in enumerate([*activations, ""]):
        step = stride if layer == 1 else 1
        body += f' ["conv{layer}"] c{layer} = Conv<strides=[{step},{step}]>(a{layer}, w{layer}) '
        body += activation.replace("IN", f"c{layer}").replace("OUT", f"a{layer + 1}")
    weights = {f"w{layer}": (32, 32, 1, 1) for layer in range(4)}
    text = f"(float[1,32,8,8] a0) => (float[1,32,H,W] c3) {{ {body} }}"
    return model(text, low=np.float32(0), high=np.float32(6), **weights)


def one_millisecond(event):
    return 1


@pytest.fixture
def kernels_of(stored, process, tmp_path):
    """Returns a model's report and kernels, each of which takes the milliseconds that `cost` gives its event."""

    def kernels(proto, cost=one_millisecond):
        analysed = stored(proto)
        process.deadline = math.inf
        staged = StagedModel(analysed, tmp_path / analysed.path.stem, process)
        path = str(tmp_path / "optimised.onnx")
        with staged.load(LoadOptions(profile=True, optimised_path=path)) as session:
            ports = analysed.report.summary.inputs
            shapes = {
                port.name: [size if isinstance(size, int) else 2 for size in port.shape] for port in ports
            }
            session.run({name: noise(name, *shape) for name, shape in shapes.items()})
            events = [event._replace(microseconds=1000 * cost(event)) for event in session.end_profile()]
        return analysed.report, find_kernels(analysed.report, onnx.load(path).graph, events)

    return kernels


@pytest.fixture
def causes_of(kernels_of):
    def causes(base, head, cost=one_millisecond, head_cost=None):
        return latency_causes(*kernels_of(base, cost), *kernels_of(head, head_cost or cost))

    return causes


def only(*op_types, cost=one_millisecond):
    """Layout changes are left out of most sums, since not every processor has a blocked layout."""
    return lambda event: cost(event) if event.op_type.removeprefix("Fused") in op_types else 0


def test_a_kernel_stands_for_the_nodes_that_were_fused_into_it(kernels_of):
    body = "a = Conv(x, w0) b = Relu(a) c = Conv(b, w1) d = Conv(b, w2) e = Add(c, d) f = Relu(e) y = Conv(f, w3)"
    weights = {f"w{layer}": (32, 32, 1, 1) for layer in range(4)}
    _, kernels = kernels_of(model(f"(float[1,32,8,8] x) => (float[1,32,8,8] y) {{ {body} }}", **weights))
    made = [[node.outputs[0].name for node in kernel.nodes] for kernel in kernels if kernel.nodes]
    assert sorted(name for names in made for name in names) == list("abcdefy")
    assert ["a", "b"] in made and ["y"] in made
    assert all(kernel.is_layout_change and kernel.neighbours for kernel in kernels if not kernel.nodes)


@pytest.mark.parametrize("disguise", [lambda proto: proto, scrambled])
def test_lost_fusions_and_layout_changes_count_for_the_edit(causes_of, kernels_of, disguise):
    head = disguise(convolutions([MAX_AND_MIN] * 3))
    is_blocked = any(kernel.op_type == "ReorderInput" for kernel in kernels_of(head)[1])
    [cause] = causes_of(convolutions(), head)
    assert cause.message.startswith("Max and Min replace Clip in 3 places")
    assert "loses 3 fusions (Conv + Clip)" in cause.message
    assert ("adds 6 layout changes" in cause.message) == is_blocked
    assert cause.milliseconds == 6 + 6 * is_blocked and cause.op_type in ("Max", "Min")


def test_larger_values_are_charged_to_the_stride_and_not_to_a_later_edit(causes_of):
    head = convolutions([CLIP, CLIP, "OUT = Relu(IN)"], stride=1)
    pixels = only("Conv", cost=lambda event: math.prod(event.output_shapes[0][2:]))
    [cause] = causes_of(convolutions(), head, pixels)
    assert (cause.node, cause.milliseconds) == ("conv1", 3 * (64 - 16))
    assert "strides [2, 2] → [1, 1]" in cause.message and "2 later nodes" in cause.message


def test_causes_come_largest_first(causes_of):
    head = convolutions(["OUT = Erf(IN)", CLIP, MAX_AND_MIN])
    costs = {"Erf": 5, "Max": 1, "Min": 2}
    causes = causes_of(convolutions(), head, lambda event: costs.get(event.op_type, 0))
    assert [(cause.op_type, cause.milliseconds) for cause in causes] == [("Erf", 5), ("Min", 3)]


def test_a_value_that_became_an_output_breaks_a_fusion(causes_of):
    head = convolutions()
    head.graph.output.append(helper.make_tensor_value_info("c2", onnx.TensorProto.FLOAT, None))
    [cause] = causes_of(convolutions(), head, only("Conv", "Clip"))
    assert (cause.node, cause.milliseconds) == ("conv2", 1)
    assert "now an output" in cause.message and "loses 1 fusion" in cause.message


def test_a_fusion_of_many_nodes_that_an_edit_prevents(causes_of):
    def normalisation(square):
        body = f"""m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) {square} v = ReduceMean<axes=[-1]>(s)
            e = Add(v, epsilon) r = Sqrt(e) n = Div(d, r) t = Mul(n, scale) u = Add(t, bias) y = Tanh(u)"""
        constants = {"two": np.float32(2), "epsilon": np.float32(1e-5), "scale": (8,), "bias": (8,)}
        return model(f"(float[2,4,8] x) => (float[2,4,8] y) {{ {body} }}", **constants)

    [cause] = causes_of(normalisation("s = Pow(d, two)"), normalisation("a = Abs(d) s = Mul(a, a)"))
    assert cause.message.startswith("Abs and Mul replace Pow") and cause.milliseconds == 10 - 1
    assert "loses 1 fusion (LayerNormalization)" in cause.message


def test_weights_that_are_listed_as_inputs(causes_of):
    def normalised():
        body = '["conv"] c = Conv(x, w) ["norm"] y = BatchNormalization(c, one, zero, zero, one)'
        constants = {"w": (4, 4, 1, 1), "one": np.ones(4, np.float32), "zero": np.zeros(4, np.float32)}
        return model(f"(float[1,4,8,8] x) => (float[1,4,8,8] y) {{ {body} }}", **constants)

    head = normalised()
    head.graph.input.extend(
        helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in head.graph.initializer
    )
    [cause] = causes_of(normalised(), head, only("Conv", "BatchNormalization"))
    assert (cause.node, cause.milliseconds) == ("norm", 1) and "listed as inputs" in cause.message


def test_a_node_that_only_took_longer_is_named_only_if_nothing_explains_more(causes_of):
    def slow(event):
        return {"/block.0/MatMul": 3}.get(event.name, 1)

    [cause] = causes_of(layers(), layers(), head_cost=slow)
    assert (cause.node, cause.milliseconds) == ("/block.0/MatMul", 2)
    head = layers()
    head.graph.node[-1].op_type = "Erf"
    [cause] = causes_of(layers(), head, head_cost=lambda event: 9 if event.op_type == "Erf" else slow(event))
    assert (cause.op_type, cause.milliseconds) == ("Erf", 8)


def test_a_wider_type(causes_of):
    def product(body, dtype):
        return model(f"(float[2,4] x) => (float[2,4] y) {{ {body} }}", w=noise("w", 4, 4).astype(dtype))

    head = product('a = Cast<to=11>(x) ["wide"] b = MatMul(a, w) y = Cast<to=1>(b)', "float64")
    [cause] = causes_of(
        product("y = MatMul(x, w)", "float32"), head, head_cost=only("MatMul", cost=lambda _: 3)
    )
    assert (cause.node, cause.milliseconds) == ("wide", 2) and "float64 instead of float32" in cause.message


def test_a_loop_that_runs_more_often(causes_of):
    def loop(trips):
        body = "g (int64 i, bool c, float[4] v) => (bool d, float[4] w) { d = Identity(c) w = Tanh(v) }"
        text = f'(float[4] x) => (float[4] y) {{ ["loop"] y = Loop<body = {body}>(trips, go, x) }}'
        return model(text, trips=ints(trips).reshape(()), go=np.bool_(True))

    [cause] = causes_of(loop(2), loop(9), only("Tanh"))
    assert (cause.node, cause.milliseconds) == ("loop", 7) and "2 → 9" in cause.message


def test_new_weights_are_blamed_only_where_they_cost_time(causes_of):
    head = layers(**{f"w{layer}": layer_weight(layer) * 2 for layer in range(4)})
    assert causes_of(layers(), head, head_cost=lambda _: 1.2) == []  # As when the machine slows down.
    [cause] = causes_of(layers(), head, head_cost=lambda event: 9 if event.name == "/block.2/MatMul" else 1.2)
    assert (cause.node, cause.milliseconds) == ("/block.2/MatMul", 8) and "new weights" in cause.message


@pytest.mark.parametrize("low", [1.0, 1.4])
def test_a_run_seeks_causes_only_if_it_is_surely_slower(run_of, stored, monkeypatch, low):
    real_profile, cost = RemoteSession.end_profile, only("Conv", "Max", "Min")
    monkeypatch.setattr(versions, "measure_ratio", lambda *_: Ratio(1.5, low, 1.6))
    monkeypatch.setattr(
        RemoteSession,
        "end_profile",
        lambda session: [event._replace(microseconds=1000 * cost(event)) for event in real_profile(session)],
    )
    head = stored(convolutions([MAX_AND_MIN] * 3))
    run = run_of(head, against=convolutions())
    assert [cause.milliseconds for cause in run.against.latency_causes] == ([6] if low > 1 else [])
    policy = parse_policy("run: {latency: {max_increase: 10%}}")
    verdict = check(policy, head.report, Baseline("base", stored(convolutions()).report), runs=[run])
    for text in (to_text(run_blocks(run, "head")), verdict_comment(verdict, "head")):
        assert ("Max and Min replace Clip in 3 places" in text) == (low > 1)


def test_a_wait_belongs_to_the_node_that_it_interrupted():
    spans = [Span(0, 400), Span(400, 4500), Span(4500, 5000), Span(8000, 20000)]
    walls_and_cpus = [(0, 0), (4600, 600), (4900, 900), (8100, 1100), (14000, 3000), (20000, 6000)]
    waits = waits_within(spans, [Reading(*each) for each in walls_and_cpus])
    assert waits == [0, 4000, 0, 4000 + 3000]  # The 3,000 before the last node fell between two nodes.
