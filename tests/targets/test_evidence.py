"""A failure blocks only the nodes that its evidence covers."""

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array, to_array

from onnxray.probing.edits import with_constants
from onnxray.probing.learning import with_certainty
from onnxray.probing.probes import operator_of, probes_of
from onnxray.probing.runtime import CachedLoader, Outcome
from onnxray.probing.seeds import CONTRIB_SEEDS, all_seeds
from onnxray.probing.target import probe_target
from onnxray.report.compatibility import Operand, OperatorUse
from onnxray.targets import Target, TargetError, parse_target
from onnxray.targets.definition.parsing import as_definition, one_per_line
from onnxray.targets.judging.rules import Miss, known_failure
from onnxray.targets.rewrites.table import takes
from onnxray.targets.spec import Entry, Rule
from tests.fixing.models import run
from tests.targets.models import judge, write

THIN = """
probes: 9
ops: [Relu]
failures: {Relu: {types: {T: [float64]}, certain_for: {rules: [{input: 0, rank: [1]}]}}}
"""


@pytest.fixture(scope="module")
def seeds():
    return all_seeds()


def use(op_type, dtype="float32", **operand):
    return OperatorUse(
        f"ai.onnx::{op_type}", 17, inputs=(Operand(dtype=dtype, **operand),), types={"T": dtype}
    )


def miss(node, failure):
    refusal = known_failure(node, Target("ours", "ours", probes=9, failures={node.operator: (failure,)}))
    return refusal and refusal.miss


@pytest.mark.parametrize(
    ("port", "more", "verdict", "words"),
    [
        ("double[3]", "", "blocked", "Relu is not supported for float64."),
        ("double[3,2]", "", "unknown", "Relu may be refused for float64: that was seen only in nodes that"),
        ("double[3,2]", "max_rank: 1", "blocked", "rank above 1"),
        ("float[3]", "", "runs", ""),
    ],
)
def test_a_node_beyond_the_evidence_is_unknown(tmp_path, port, more, verdict, words):
    result = judge(write(tmp_path, f"({port} x) => (y) {{ y = Relu(x) }}"), THIN + more)
    assert result.verdict == verdict
    assert words in " ".join(issue.reason for issue in result.issues)
    assert all(issue.advice for issue in result.issues)


def test_certain_for_is_refused_under_ops():
    with pytest.raises(TargetError, match="`certain_for` belongs"):
        parse_target("ops: {Relu: {certain_for: {types: [float32]}}}", "ours")


@pytest.mark.parametrize(("ranks", "expected"), [((1,), Miss.UNDECIDED), ((1, 2, 3), Miss.CERTAIN)])
def test_only_several_refusals_speak_for_other_ranks(ranks, expected):
    refused = [use("Relu", "float64", rank=rank) for rank in ranks]
    failure = with_certainty(Entry(types={"T": frozenset(["float64"])}), [use("Relu", rank=5)], refused)
    assert miss(refused[0], failure) is Miss.CERTAIN
    assert miss(use("Relu", "float64", rank=4), failure) is expected


def test_one_refusal_blames_the_type_if_the_same_node_works_in_another():
    refused = [use("Relu", "float64", rank=1)]
    failure = with_certainty(Entry(types={"T": frozenset(["float64"])}), [use("Relu", rank=1)], refused)
    assert miss(use("Relu", "float64", rank=4), failure) is Miss.CERTAIN


def test_the_need_for_a_constant_says_nothing_of_an_empty_input():
    refused = [use("Relu", rank=rank, constant="never") for rank in (1, 2, 3)]
    failure = with_certainty(Entry(unless=(Rule(input=0, must_be="constant"),)), [], refused)
    assert miss(use("Relu", rank=4, constant="never"), failure) is Miss.CERTAIN
    assert miss(use("Relu", rank=1, constant="never", empty=True), failure) is Miss.UNDECIDED


def test_a_type_is_not_blamed_for_the_refusal_of_a_stored_input(tmp_path, seeds):
    def is_refused(model):
        return any(tensor.data_type == onnx.TensorProto.INT16 for tensor in model.graph.initializer)

    target = probed(tmp_path, [seed for seed in seeds if seed.name == "test_add"], "::Add", is_refused)
    path = write(tmp_path, "(int16[3] x, int16[3] z) => (y) { y = Add(x, z) }")
    assert judge(path, target).verdict == "runs"


@pytest.mark.parametrize("ranks", [(3,), (1, 2, 3)])
def test_an_omitted_input_is_not_blamed_where_another_may_stand_in(ranks):
    def stft(rank, *more):
        return OperatorUse("ai.onnx::STFT", 17, inputs=[Operand(rank=rank), Operand(rank=0), *more])

    without_window = Entry(unless=(Rule(input=2, must_be="present"),))
    failure = with_certainty(without_window, [stft(3, Operand())], [stft(rank) for rank in ranks])
    assert miss(stft(3), failure) is Miss.CERTAIN
    assert miss(stft(3, None, Operand(rank=0)), failure) is Miss.UNDECIDED


def probed(folder, seeds, operator, is_refused):
    class Picky:
        identity = "picky 1.0"

        def outcome(self, path, inputs):
            return Outcome("No." if is_refused(onnx.load(path)) else None)

    chosen = [seed for seed in seeds if operator_of(seed.model) == operator]
    loader = CachedLoader(Picky(), folder / "cache")
    target = probe_target(Target("ours", "ours"), chosen, loader, lambda *_: None, blames_types=False)
    return one_per_line(as_definition(target))


def test_the_cause_is_told_from_what_merely_goes_with_it(tmp_path, seeds):
    """The node tests give CastLike an empty second input, and most probes at older opsets store it."""

    def is_refused(model):
        return any(
            each.data_type == onnx.TensorProto.FLOAT16 and 0 in each.dims for each in model.graph.initializer
        )

    names = {f"test_castlike_{pair}" for pair in ("FLOAT_to_FLOAT16", "DOUBLE_to_FLOAT16", "FLOAT_to_DOUBLE")}
    target = probed(tmp_path, [seed for seed in seeds if seed.name in names], "::CastLike", is_refused)

    def verdict(stored):
        graph = "(double[3,4] x, float16[0] like) => (y) { y = CastLike(x, like) }"
        path = write(tmp_path, graph, opset=21, ir=10)
        if stored is not None:
            onnx.save(with_constants(onnx.load(path), {"like": from_array(stored)}, ["like"]), path)
        return judge(path, target).verdict

    assert verdict(None) == "runs"
    assert verdict(np.ones(0, np.float16)) == "blocked"
    assert verdict(np.ones(1, np.float16)) != "blocked"


def test_one_node_with_and_without_stored_inputs_is_one_piece_of_evidence():
    refused = [use("Relu", "float64", rank=1, constant=each) for each in ("always", "never", "when_fixed")]
    failure = with_certainty(Entry(types={"T": frozenset(["float64"])}), [use("Relu", rank=5)], refused)
    assert miss(use("Relu", "float64", rank=4), failure) is Miss.UNDECIDED


@pytest.mark.parametrize(("refuses_calls", "verdict"), [(True, "blocked"), (False, "runs")])
def test_the_refusal_of_local_functions_is_found(tmp_path, seeds, refuses_calls, verdict):
    target = probed(tmp_path, seeds, "::Cos", lambda model: refuses_calls and model.functions)
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17, "ours": 1]> g (float[3] x) => (float[3] y) { y = ours.Wave(x) }
        <domain: "ours", opset_import: ["": 17]> Wave (a) => (b) { b = Cos(a) }"""
    )
    onnx.save(model, tmp_path / "calling.onnx")
    assert judge(tmp_path / "calling.onnx", target).verdict == verdict


def test_onnx_runtime_runs_every_seed_of_its_own_operators(seeds):
    chosen = [seed for seed in seeds if operator_of(seed.model).startswith("com.microsoft::")]
    assert len(chosen) == len(CONTRIB_SEEDS)
    for seed in chosen:
        feed = {name: to_array(tensor) for name, tensor in seed.values.items()}
        if "total" in feed:  # Two tokens in the cache, and a new one.
            feed |= {"total": np.array(3, np.int32), "lengths": np.array([2], np.int32)}
        assert len(run(seed.model, feed)) == len(seed.model.graph.output)


def test_a_recurrent_probe_has_weights_for_its_directions(seeds):
    counts = set()
    for model in probes_of(seed for seed in seeds if operator_of(seed.model) == "::RNN"):
        node = model.graph.node[0]
        sizes = {tensor.name: tensor.dims[0] for tensor in model.graph.initializer if tensor.dims}
        if node.input[1] in sizes:
            counts.add((any(each.s == b"bidirectional" for each in node.attribute), sizes[node.input[1]]))
    assert counts == {(False, 1), (True, 2)}


@pytest.mark.parametrize(
    ("operator", "names"), [("ReverseSequence", ("batch_axis", "time_axis")), ("LSTM", ("layout",))]
)
def test_no_probe_changes_what_its_axes_mean(seeds, operator, names):
    def forms(models):
        nodes = [model.graph.node[0] for model in models]
        return {tuple(each.i for each in node.attribute if each.name in names) for node in nodes}

    chosen = [seed for seed in seeds if operator_of(seed.model) == f"::{operator}"]
    assert chosen
    for seed in chosen:
        assert forms(probes_of([seed])) == forms([seed.model])


def test_a_rewrite_is_not_offered_into_a_probed_failure():
    target = parse_target("probes: 9\nops: [Exp]\nfailures: {Exp: {types: {T: [float64]}}}", "ours")
    assert takes(target, "Exp", use("Softplus"))
    assert not takes(target, "Exp", use("Softplus", "float64"))


@pytest.mark.parametrize("target", ["openvino", "tract", "mnn"])
def test_a_linear_layer_is_not_blocked(tmp_path, target):
    graph = "(float[1,8] x) => (y) { y = Gemm <transB = 1> (x, w, b) }"
    assert judge(write(tmp_path, graph, weights={"w": (4, 8), "b": (4,)}), target).verdict == "runs"


def test_two_changes_at_once_tell_which_of_them_matters(tmp_path, seeds):
    """Few of the first probes have both float16 and the newest opset, so the type alone would fit the rest."""

    def is_refused(model):
        is_half = model.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        return is_half and model.opset_import[0].version >= 13

    target = probed(tmp_path, seeds, "::Tanh", is_refused)
    verdicts = [
        judge(write(tmp_path, f"({dtype}[3] x) => (y) {{ y = Tanh(x) }}", opset=opset), target).verdict
        for dtype, opset in (("float16", 17), ("float16", 7), ("float", 17))
    ]
    assert verdicts == ["blocked", "runs", "runs"]
