"""Trees, coefficients, labels and categories, against scikit-learn and ONNX Runtime."""

import msgspec
import numpy as np
import pytest
from onnx import helper, numpy_helper

from onnxray.compare import diff
from onnxray.render.diff import diff_markdown
from onnxray.report import decode_report, encode_report
from tests.compare.reports import diff_of, report_of
from tests.support.builders import graph, value
from tests.support.runtime import onnxruntime

skl2onnx = pytest.importorskip("skl2onnx")

from skl2onnx.common.data_types import StringTensorType  # noqa: E402
from sklearn import compose, ensemble, impute, linear_model, naive_bayes, pipeline, preprocessing, svm  # noqa: E402

X = np.random.default_rng(0).normal(size=(300, 4)).astype("float32")
CLASSES = np.arange(300) % 2


def exported(estimator, y=CLASSES, **options):
    return skl2onnx.to_onnx(estimator.fit(X, y), X[:1], options=options or None)


def forest(trees, seed=0, **settings):
    return ensemble.RandomForestClassifier(trees, random_state=seed, **settings)


def breaking_codes(changes):
    return [change.code for change in changes.breaking]


def as_first_released(report):
    """The report without what release 0.1.0 did not count."""
    stored = msgspec.json.decode(encode_report(report))
    summary = stored["summary"]
    summary["parameter_count"] -= summary.pop("attribute_parameter_count")
    for name in ("tree_count", "tree_node_count", "working_memory_bytes", "working_memory_complete"):
        del summary[name]
    del stored["structure"]["estimators"]
    return decode_report(msgspec.json.encode(stored))


@pytest.mark.parametrize(
    "estimator", [forest(7), ensemble.GradientBoostingRegressor(n_estimators=5, max_depth=4, random_state=0)]
)
def test_trees_are_counted_as_scikit_learn_counts_them(estimator):
    report = report_of(exported(estimator))
    trees = [each.tree_ for each in np.ravel(estimator.estimators_)]
    nodes = sum(tree.node_count for tree in trees)
    assert (report.summary.tree_count, report.summary.tree_node_count) == (len(trees), nodes)
    (counted,) = [each.trees for each in report.structure.estimators]
    assert counted.leaves == sum(tree.n_leaves for tree in trees)
    assert counted.depth == max(tree.max_depth for tree in trees)


def test_the_newer_tree_operator_is_counted_alike():
    """One tree with two splits and three leaves, and one that is a single leaf."""
    node = helper.make_node(
        "TreeEnsemble",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=1,
        tree_roots=[0, 2],
        nodes_featureids=[0, 0, 0],
        nodes_modes=numpy_helper.from_array(np.zeros(3, "uint8")),
        nodes_splits=numpy_helper.from_array(np.array([0, 1, 0], "float32")),
        nodes_truenodeids=[0, 1, 3],
        nodes_trueleafs=[1, 1, 1],
        nodes_falsenodeids=[1, 2, 3],
        nodes_falseleafs=[0, 1, 1],
        leaf_targetids=[0] * 4,
        leaf_weights=numpy_helper.from_array(np.array([1, 2, 3, 10], "float32")),
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)]
    proto = helper.make_model(
        graph([node], [value("x", [3, 1])], [value("y", [3, 1])]), opset_imports=opsets, ir_version=10
    )
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert session.run(None, {"x": np.array([[-1], [0.5], [2]], "float32")})[0].ravel().tolist() == [
        11,
        12,
        13,
    ]
    trees = report_of(proto).structure.estimators[0].trees
    assert (trees.count, trees.nodes, trees.leaves, trees.depth) == (2, 6, 4, 2)


def test_coefficients_count_as_parameters():
    scaler, linear, machine = preprocessing.StandardScaler(), linear_model.LogisticRegression(), svm.SVR()
    summary = report_of(exported(pipeline.make_pipeline(scaler, linear), np.arange(300) % 3)).summary
    learned = (scaler.mean_, scaler.scale_, linear.coef_, linear.intercept_)
    assert (summary.parameter_count, summary.tree_count) == (sum(each.size for each in learned), None)
    summary = report_of(exported(machine)).summary
    learned = (machine.support_vectors_, machine.dual_coef_, machine.intercept_)
    assert summary.attribute_parameter_count == sum(each.size for each in learned)


def test_a_forest_that_grew_is_described_in_trees():
    base, head = report_of(exported(forest(10))), report_of(exported(forest(40)))
    changes = diff(base, head)
    assert changes.headline.startswith("10 to 40 trees; ")
    assert (changes.summary.tree_count.delta, changes.breaking) == (30, [])
    assert changes.nodes.changed[0].attributes.keys() <= {"trees", "tree nodes", "leaves", "depth"}
    for text in (diff_markdown(changes), diff_markdown(diff(as_first_released(base), head))):
        assert "tree nodes" in text
        assert not any(word in text for word in ("hash", "nodes_", "no weight changed"))


def test_trees_of_the_same_size_with_other_splits_differ():
    changes = diff_of(*(exported(forest(3, seed, max_depth=1)) for seed in (1, 2)))
    assert changes.headline.startswith("The trees changed")
    assert "tree nodes still 9, with other splits or values" in diff_markdown(changes)


def test_other_coefficients_are_named():
    changes = diff_of(*(exported(linear_model.Ridge(alpha)) for alpha in (1, 100)))
    assert changes.headline.startswith("Coefficients changed")
    assert "Trees" not in diff_markdown(changes)


@pytest.mark.parametrize("estimator", [forest(2), linear_model.LogisticRegression()])
def test_a_base_of_the_first_release_gives_no_alarm(estimator):
    head = report_of(exported(estimator))
    changes = diff(as_first_released(head), head)
    assert (changes.identical, changes.breaking, changes.summary.parameter_count.delta) == (True, [], 0)
    assert "Figure" not in diff_markdown(changes)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(
    "estimator", [forest(2), linear_model.LogisticRegression(), naive_bayes.GaussianNB()]
)
def test_other_labels_break_a_caller(estimator, zipmap):
    def labelled(*labels, shift=0):
        return exported(estimator, np.array(labels)[(np.arange(300) + shift) % len(labels)], zipmap=zipmap)

    base = labelled("cat", "dog")
    assert diff_of(base, labelled("cat", "dog", shift=1)).breaking == []
    (renamed,) = diff_of(base, labelled("cat", "hound")).breaking
    assert renamed.code == "labels_changed"
    assert '"dog" removed; "hound" added' in renamed.message
    assert "labels_changed" in breaking_codes(diff_of(base, labelled("cat", "dog", "eel")))


def encoding(colours, order=(0, 1), imputed=False, **settings):
    rows = np.array([[size, colour] for size in ("s", "l") for colour in colours], object)
    encoder = preprocessing.OneHotEncoder(**settings)
    if imputed:
        encoder = pipeline.make_pipeline(
            impute.SimpleImputer(missing_values="", strategy="most_frequent"), encoder
        )
    encoders = [(str(column), encoder, [column]) for column in order]
    steps = pipeline.make_pipeline(compose.ColumnTransformer(encoders), linear_model.LogisticRegression())
    steps.fit(rows, np.arange(len(rows)) % 2)
    return skl2onnx.to_onnx(steps, initial_types=[("X", StringTensorType([None, 2]))])


def takes(proto, colour):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    try:
        session.run(None, {"X": np.array([["s", colour]], object)})
    except onnxruntime.capi.onnxruntime_pybind11_state.Fail:
        return False
    return True


@pytest.mark.parametrize(
    ("base", "head", "is_breaking"),
    [
        ({"colours": "rgb"}, {"colours": "rg"}, True),
        ({"colours": "rgb"}, {"colours": "rgy"}, True),
        ({"colours": "rgb", "imputed": True}, {"colours": "rg", "imputed": True}, True),
        ({"colours": "rgb", "handle_unknown": "ignore"}, {"colours": "rgb"}, True),
        ({"colours": "rgb"}, {"colours": "rgby"}, False),
        ({"colours": "rgb"}, {"colours": "rg", "handle_unknown": "ignore"}, False),
        ({"colours": "rgb"}, {"colours": "rgb", "order": (1, 0)}, False),
    ],
)
def test_categories_break_a_caller_only_where_the_runtime_now_throws(base, head, is_breaking):
    old, new = encoding(**base), encoding(**head)
    assert any(takes(old, colour) and not takes(new, colour) for colour in "rgby") == is_breaking
    changes = diff_of(old, new)
    assert set(breaking_codes(changes)) == ({"input_narrowed"} if is_breaking else set())
    assert any('column 1 of input "X"' in change.message for change in changes.breaking) == is_breaking
    if not is_breaking and base["colours"] != head["colours"]:
        assert [change.code for change in changes.interface] == ["categories_changed"]
