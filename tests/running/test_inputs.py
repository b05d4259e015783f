"""The sizes and values that are generated, and the ones that a user gives."""

import numpy as np
import pytest

from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.generating import InputGenerator
from onnxray.running.inputs.sizes import SizeLadder
from tests.running.models import alarms, finding, ints, model
from tests.support.dynamic_models import detector, recogniser

SIZES = {
    "a batch of 1 and other axes beyond 1": (
        model("(float[batch,seq,8] x) => (float[batch,seq,8] y) { y = Relu(x) }"),
        {"batch": 1, "seq": 32},
    ),
    "channels from the first convolution": (
        model("(float[N,C,H,W] x) => (float[N,2,A,B] y) { y = Conv<strides=[8,8]>(x, w) }", w=(2, 5, 3, 3)),
        {"N": 1, "C": 5, "H": 224, "W": 224},
    ),
    "channels through padding": (
        model(
            "(float[N,C,T] x) => (float[N,2,A] y) { wide = Pad(x, pads) y = Conv(wide, w) }",
            pads=ints(0, 0, 1, 0, 0, 1),
            w=(2, 5, 3),
        ),
        {"N": 1, "C": 5, "T": 32},
    ),
    "features from the first matrix": (
        model("(float[N,F] x) => (float[N,2] y) { y = MatMul(x, w) }", w=(13, 2)),
        {"N": 1, "F": 13},
    ),
    "a sequence baked into a Reshape": (
        model(
            "(float[batch,seq,8] x) => (float[batch,seq,2,4] y) { y = Reshape(x, to) }", to=ints(0, 6, 2, 4)
        ),
        {"batch": 1, "seq": 6},
    ),
    "a batch baked into a Reshape": (
        model("(float[batch,2,4] x) => (float[batch,8] y) { y = Reshape(x, to) }", to=ints(5, 8)),
        {"batch": 5},
    ),
    "a class token for one image": (
        model(
            "(float[batch,4,8] x) => (float[batch,5,8] y) { y = Concat<axis=1>(token, x) }", token=(1, 1, 8)
        ),
        {"batch": 1},
    ),
    "audio longer than its window": (
        model("(float[N,1,samples] x) => (float[N,1,T] y) { y = Conv(x, w) }", w=(1, 1, 400)),
        {"N": 1, "samples": 512},
    ),
    "frames that a position table fixes after a stride": (
        model(
            """(float[N,1,frames] x) => (float[N,1,T] y) {
            h = AveragePool<kernel_shape=[2], strides=[2]>(x) y = Add(h, table) }""",
            table=(1500,),
        ),
        {"N": 1, "frames": 3000},
    ),
}


@pytest.mark.parametrize("case", SIZES)
def test_the_ladder_finds_sizes_that_run(stored, run_of, case):
    proto, dims = SIZES[case]
    older = stored(proto)
    summary = older.report.summary  # 0.1.0 knew of no pinned or implied sizes.
    summary.pinned_dims, summary.implied_dims, summary.assumed_dims = {}, [], list(summary.dims)
    summary.dims = dict.fromkeys(summary.dims, 1)
    for run in (run_of(proto), run_of(older)):
        assert (run.outcome, run.dims, alarms(run)) == ("ran", dims, {})


def test_given_sizes_come_first_and_sums_follow(stored, run_of):
    proto = model(
        "(float[N,past] a, float[N,new] b, int64[N,total] mask) => (float[N,T] y) { y = Concat<axis=1>(a, b) }"
    )
    proto.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "past + new"
    run = run_of(stored(proto, dims={"N": 3, "past": 9}), dims={"past": 5})
    assert run.input_shapes == {"a": [3, 5], "b": [3, 32], "mask": [3, 37]}
    assert run_of(proto, shapes={"b": [2, 4]}).outputs[0].shape == [2, 36]


def generated(stored_model):
    flow = Dataflow(stored_model.report)
    generator = InputGenerator(flow, {})
    return generator.feed(next(iter(SizeLadder(flow, generator.roles, {}, {}))))


def test_values_are_read_from_the_graph(stored):
    proto = model(
        """(int64[N,T] ids, int64[N,T] attention_mask, int64[N,T] position_ids, int64[N] ids_lengths, int64 rate)
        => (float[N,T,4] y, bool wide) <int64 usual = {16000}> {
        narrow = Cast<to=6>(ids) y = Gather(table, narrow) wide = Equal(rate, usual) }""",
        table=(5, 4),
    )
    feed = generated(stored(proto))
    assert set(feed["ids"].flat) == {0, 1, 2, 3, 4}
    assert feed["attention_mask"].tolist() == [[1] * 28 + [0] * 4]
    assert feed["position_ids"].tolist() == [list(range(32))]
    assert (feed["ids_lengths"].tolist(), feed["rate"]) == ([32], 16000)


def test_inputs_do_not_depend_on_the_graph_or_the_precision(stored):
    single = generated(stored(model("(float[N,T] x) => (float[N,T] y) { y = Relu(x) }")))
    double = generated(stored(model("(double[N,T] x) => (double[N,T] y) { y = Neg(x) }")))
    assert np.array_equal(single["x"], double["x"])
    assert np.array_equal(single["x"], np.random.RandomState(0x8CDC1683).randn(1, 32).astype(np.float32))


def test_each_column_gets_the_categories_of_its_encoder(run_of):
    proto = model(
        """(string[N,2] x) => (float[N,1,2] a, float[N,1,3] b) {
        first = Gather<axis=1>(x, zero) second = Gather<axis=1>(x, one)
        a = ai.onnx.ml.OneHotEncoder<cats_strings=["red", "blue"], zeros=0>(first)
        b = ai.onnx.ml.OneHotEncoder<cats_strings=["s", "m", "l"], zeros=0>(second) }""",
        zero=ints(0),
        one=ints(1),
    )
    run = run_of(proto)
    assert (run.outcome, alarms(run)) == ("ran", {})


def test_columns_are_followed_as_a_pipeline_joins_and_picks_them(run_of):
    proto = model(
        """(int64[N,2] a, int64[N,1] b) => (float[N,1,2] y, float[N,1,2] z) {
        table = Concat<axis=1>(a, b) coded = ai.onnx.ml.ArrayFeatureExtractor(table, picks)
        first = Gather<axis=1>(coded, zero) second = Gather<axis=1>(coded, one)
        y = ai.onnx.ml.OneHotEncoder<cats_int64s=[10, 20], zeros=0>(first)
        z = ai.onnx.ml.OneHotEncoder<cats_int64s=[30, 40], zeros=0>(second) }""",
        picks=ints(2, 1),
        zero=ints(0),
        one=ints(1),
    )
    assert run_of(proto).outcome == "ran"


def test_a_locale_that_the_machine_lacks_is_not_the_models_fault(run_of):
    text = '(string[1] x) => (string[1] y) { y = StringNormalizer<case_change_action="LOWER"%s>(x) }'
    usual = run_of(model(text % ""), samples={"x": np.array(["Été"]), "y": np.array(["été"])})
    assert usual.expected.outputs[0].agreement == 1
    rare = run_of(model(text % ', locale="xx_YY"'))
    assert rare.outcome == "not_tried" and "the locale xx_YY" in rare.error.message


@pytest.mark.parametrize(
    "text",
    [
        "(seq(float[N,T]) x) => (float[M,T] y) { y = ConcatFromSequence<axis=0>(x) }",
        "(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }",
        '(map(string, float) x) => (float[1,2] y) { y = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(x) }',
        '(float[N,2] x) => (seq(map(string, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b"]>(x) }',
        "(bfloat16[N,2] x) => (bfloat16[N,2] y, float[N,2] z) { y = Identity(x) z = Cast<to=1>(x) }",
        "(float[] x) => (float[] y) { y = Transpose<perm=[0,2,1]>(x) }",
        "() => (float[1] y) { y = Constant<value_floats=[1.0]>() }",
    ],
)
def test_unusual_interfaces_run_and_compare(run_of, text):
    base = model(text)
    base.doc_string = "Other bytes."
    run = run_of(model(text), against=base)
    assert (run.outcome, alarms(run), run.against.relative_error) == ("ran", {}, 0)


def test_a_flag_is_tried_both_ways(run_of):
    proto = model(
        """(float[2,10] x, bool flag) => (float[A,B] y) {
        y = If(flag) <then_branch = yes () => (float[A,B] a) { a = Reshape(x, to) },
                      else_branch = no () => (float[A,B] b) { b = Relu(x) }> }""",
        to=ints(2, 8),
    )
    run = run_of(proto)
    assert (run.outcome, run.values) == ("ran", {"flag": False})
    assert "flag=true" in finding(run, "fails_to_run").message
    assert alarms(run_of(proto, values={"flag": False})) == {}


def test_given_values_are_fed(run_of):
    proto = model("(int64[2] size, bool unused) => (float[A,B] y) { y = ConstantOfShape(size) }")
    run = run_of(proto, values={"size": [3, 5], "unused": True})
    assert (run.outputs[0].shape, run.values) == ([3, 5], {"size": [3, 5], "unused": True})
    for values, words in [({"sizes": 1}, "Did you mean size?"), ({"size": [1.5, 2]}, "takes int64 [2]")]:
        unfit = run_of(proto, values=values)
        assert unfit.outcome == "not_tried" and words in unfit.error.message


def test_samples_are_converted_with_a_note_or_not_tried(run_of):
    proto = model("(float[N,3] x) => (float[N,3] y) { y = Relu(x) }")
    run = run_of(proto, samples={"x": np.ones((4, 3))}, samples_name="golden")
    assert (run.samples, run.dims) == ("golden", {"N": 4})
    assert "from float64 to float32" in finding(run, "samples_converted").message
    unfit = run_of(proto, samples={"x": np.ones((4, 2))})
    assert unfit.outcome == "not_tried" and "takes float32 [N, 3]" in unfit.error.message


@pytest.mark.parametrize(
    ("proto", "sides"), [(recogniser(), [48, 224]), (detector(6), [256, 256])], ids=["recogniser", "detector"]
)
def test_a_run_uses_the_sizes_at_which_the_analysis_found_the_model_to_work(run_of, proto, sides):
    run = run_of(proto)
    assert (run.outcome, run.input_shapes, alarms(run)) == ("ran", {"x": [1, 3, *sides]}, {})
