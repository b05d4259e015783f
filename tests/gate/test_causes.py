"""Each broken rule names its own causes, and a check reads no more of a report than it needs."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxray.gate import Baseline, check, parse_policy
from tests.compare.reports import report_of
from tests.support.builders import external, graph, model, value


def network(stride=2, width=4, size=16, pool=True, extra=(), seed=0, activation="LeakyRelu", alpha=0.1):
    """conv1 (3x3, 3 -> width), a pool, layer1 and layer2 (1x1, -> 64 -> 64), then any extra 1x1 layers."""
    rng = np.random.default_rng(seed)
    nodes, weights = [], []

    def conv(module, shape, **attributes):
        weights.append(numpy_helper.from_array(rng.random(shape, np.float32), f"{module}.weight"))
        add("Conv", module, [f"{module}.weight"], **attributes)

    def add(op_type, module, operands=(), **attributes):
        source = nodes[-1].output[0] if nodes else "x"
        name = f"/{module}/{op_type}"
        nodes.append(helper.make_node(op_type, [source, *operands], [f"{name}_out"], name, **attributes))

    conv("conv1", (width, 3, 3, 3), strides=[stride] * 2, pads=[1] * 4)
    if pool:
        add("MaxPool", "pool", kernel_shape=[2, 2], strides=[2, 2])
    conv("layer1", (64, width, 1, 1))
    add(activation, "layer1", alpha=alpha)
    conv("layer2", (64, 64, 1, 1))
    for module in extra:
        conv(module, (64, 64, 1, 1))
    add("GlobalAveragePool", "head")
    nodes[-1].output[0] = "y"
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, size, size])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 64, 1, 1])
    graph = helper.make_graph(nodes, "g", [x], [y], weights)
    return report_of(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8))


CONV1, LAYER1, LAYER2 = 8 * 8 * 4 * 27, 4 * 4 * 64 * 4, 4 * 4 * 64 * 64
TOTAL = CONV1 + LAYER1 + LAYER2


@pytest.fixture(scope="module")
def base():
    return network()


def causes(policy, head, base=None):
    [result] = check(parse_policy(policy), head, base and Baseline("1", base)).results
    assert result.status == "failed"
    return result.causes


@pytest.mark.parametrize("limit", ["max_increase: 10%", f"max: {TOTAL}"])
def test_a_stride_is_blamed_rather_than_the_layers_after_it(base, limit):
    [cause] = causes(f"limits: {{macs: {{{limit}}}}}", network(stride=1, seed=1), base)
    assert (cause.node, cause.node_id, cause.module) == ("/conv1/Conv", 0, "conv1")
    assert (cause.change, cause.amount) == ("strides [2, 2] → [1, 1]", 3 * TOTAL)


@pytest.mark.parametrize(
    ("edit", "message", "amount"),
    [
        ({"size": 32}, 'Input "x": [1, 3, 16, 16] → [1, 3, 32, 32]', 3 * TOTAL),
        ({"pool": False}, 'MaxPool "/pool/MaxPool": removed', 3 * (LAYER1 + LAYER2)),
        ({"width": 8}, 'Conv "/conv1/Conv": weight [4, 3, 3, 3] → [8, 3, 3, 3]', CONV1 + LAYER1),
        ({"extra": ["layer3"]}, 'Conv "/layer3/Conv": added', LAYER2),
        ({"extra": ["layer3/a", "layer3/b"]}, "Module layer3: added", 2 * LAYER2),
    ],
)
def test_an_edit_is_charged_with_all_the_macs_that_follow(base, edit, message, amount):
    [cause] = causes("limits: {macs: {max_increase: 0}}", network(**edit), base)
    assert cause.message.startswith(message)
    assert cause.amount == amount


@pytest.mark.parametrize("edit", [{"alpha": 0.2}, {"activation": "Elu"}])
def test_an_edit_that_keeps_shapes_does_not_take_the_blame(base, edit):
    [cause] = causes("limits: {macs: {max_increase: 0}}", network(stride=1, **edit), base)
    assert (cause.node, cause.amount) == ("/conv1/Conv", 3 * TOTAL)


def test_a_decrease_names_what_shrank(base):
    [cause] = causes("limits: {macs: {max_decrease: 0}}", base, network(stride=1))
    assert (cause.change, cause.amount) == ("strides [1, 1] → [2, 2]", -3 * TOTAL)


def test_two_rules_name_different_causes(base):
    head = network(stride=1, width=8)
    assert [cause.node for cause in causes("limits: {macs: {max_increase: 0}}", head, base)] == [
        "/conv1/Conv"
    ]
    for metric, unit in (("weight_bytes", 4), ("parameter_count", 1)):
        found = causes(f"limits: {{{metric}: {{max_increase: 0}}}}", head, base)
        assert [(cause.weight, cause.amount) for cause in found] == [
            ("layer1.weight", 64 * 4 * unit),
            ("conv1.weight", 4 * 27 * unit),
        ]


def test_peak_memory_follows_from_the_stride_too(base):
    [cause] = causes("limits: {peak_activation_bytes: {max_increase: 0}}", network(stride=1), base)
    assert (cause.node, cause.amount) == ("/conv1/Conv", 2 * 64 * (8 * 8 - 4 * 4) * 4)


def test_with_no_baseline_the_largest_parts_are_named(base):
    assert [(cause.module, cause.amount) for cause in causes("limits: {macs: 1}", base)] == [
        ("layer2", LAYER2),
        ("conv1", CONV1),
        ("layer1", LAYER1),
    ]
    first = causes("limits: {file_bytes: 1}", base)[0]
    assert (first.weight, first.amount) == ("layer2.weight", 64 * 64 * 4)


@pytest.mark.parametrize("metric, amount", [("parameter_count", 100), ("weight_bytes", 400)])
def test_a_weight_whose_data_is_missing_is_still_the_largest_part(metric, amount):
    ones = [numpy_helper.from_array(np.float32([each]), f"c{each}") for each in range(30)]
    total = helper.make_node("Sum", ["x", "w", *(each.name for each in ones)], ["y"])
    stored = [*ones, external("w", [100], location="absent.bin")]
    report = report_of(model(graph([total], [value("x", [100])], [value("y", [100])], stored)))
    first, second, *_ = causes(f"limits: {{{metric}: 1}}", report)
    assert (first.weight, first.amount) == ("w", amount)
    assert second.message.endswith(("(1 parameter)", "(4 B)"))


def test_a_target_and_an_operator_name_their_nodes():
    model = report_of("g (float[2] x) => (float[2] y) { a = Relu(x) y = Warp(a) }")
    assert [(cause.op_type, cause.node_id) for cause in causes("forbid: [Relu]", model)] == [("Relu", 0)]
    assert [(cause.op_type, cause.node_id) for cause in causes("targets: [ort-cpu-1.20]", model)] == [
        ("Warp", 1)
    ]


class Watched:
    """Stands in for a report, and notes which sections are read."""

    def __init__(self, report, read):
        self._report, self._read = report, read

    def __getattr__(self, name):
        self._read.add(name)
        return getattr(self._report, name)


@pytest.mark.parametrize(
    ("policy", "sections"),
    [
        ("{}", set()),
        ("forbid: [{severity: error}, dead_node]", set()),
        ("limits: {macs: {max_increase: 0}, file_bytes: 1MB}", {"summary"}),
        ("limits: {macs: 1, file_bytes: 1}", {"summary", "structure", "size"}),
        ("forbid: [Erf]", {"structure"}),
        ("targets: [ort-cpu-1.20]", {"compatibility"}),
    ],
)
def test_a_check_reads_only_the_findings_and_what_its_rules_need(base, policy, sections):
    read = set()
    check(parse_policy(policy), Watched(base, read), Baseline("1", Watched(base, read)))
    assert read == {"findings"} | sections


def test_the_diff_is_computed_once(base, monkeypatch):
    from onnxray.gate.causes import naming

    calls, diff = [], naming.diff
    monkeypatch.setattr(naming, "diff", lambda *reports: calls.append(1) or diff(*reports))
    policy = parse_policy("limits: {macs: {max_increase: 0}, weight_bytes: {max_increase: 0}}")
    assert not check(policy, Watched(network(width=8), set()), Baseline("1", Watched(base, set()))).passed
    assert len(calls) == 1
