import pytest

from tests.support.builders import parsed, tensor, weight
from tests.support.checked import codes, shape_of
from tests.support.runtime import compare_with_runtime, run_everything

STEP = 2 * 4 * 4  # The MACs of a 2x4 state times the 4x4 weight.
LOOP = """g (float[2, 4] x, int64 given, bool flag) => (float[?, ?] last, float[?, ?, ?] all) {
    last, all = Loop<body = body (int64 i, bool go, float[?, ?] state)
            => (bool again, float[?, ?] next, float[?, ?] seen) {
        again = %s
        next = MatMul(state, w)
        seen = Relu(next)
    }>(%s, yes, x)
}"""
CONSTANTS = [weight("w", 4, 4), tensor("three", 3, "int64"), tensor("yes", True, "bool")]


def cost(report):
    return report.summary.macs, report.summary.macs_complete


def test_a_loop_with_a_known_trip_count_multiplies_its_body(report_of):
    proto = parsed(LOOP % ("Identity(go)", "three"), *CONSTANTS)
    report = report_of(proto)
    assert cost(report) == (3 * STEP, True)
    assert compare_with_runtime(report, run_everything(proto)) == ([], [])


@pytest.mark.parametrize(
    ("again", "trips", "least"), [("Identity(go)", "given", None), ("Identity(flag)", "three", STEP)]
)
def test_an_unknown_trip_count_gives_a_lower_bound(report_of, again, trips, least):
    report = report_of(parsed(LOOP % (again, trips), *CONSTANTS))
    assert cost(report) == (least, False)
    assert (shape_of(report, "last"), shape_of(report, "all")) == ([2, 4], [None, 2, 4])


def test_a_counter_that_is_declared_as_a_list_is_one(report_of):
    text = """g (float[4, 2] x) => (float[?, ?, ?] rows) {
        rows = Loop<body = body (int64[1] i, bool go) => (bool again, float[?, ?] row) {
            again = Identity(go)
            row = Gather(x, i)
        }>(three, yes)
    }"""
    proto = parsed(text, *CONSTANTS[1:])
    report = report_of(proto)
    assert shape_of(report, "rows") == [3, 1, 2]
    assert compare_with_runtime(report, run_everything(proto)) == ([], [])


def test_a_carried_value_that_grows_is_not_taken_at_its_first_size(report_of):
    text = """g (float[2, 4] x) => (float[?, ?] last) {
        last = Loop<body = body (int64 i, bool go, float[?, ?] state) => (bool again, float[?, ?] next) {
            again = Identity(go)
            mixed = MatMul(state, w)
            next = Concat<axis = 0>(mixed, x)
        }>(three, yes, x)
    }"""
    report = report_of(parsed(text, *CONSTANTS))
    assert (shape_of(report, "mixed"), shape_of(report, "last")) == ([None, 4], [None, 4])
    assert (cost(report), report.summary.node_count) == ((None, False), 4)


def test_a_scan_runs_once_for_each_slice(report_of):
    text = """g (float[2, 4] x, float[2, steps, 4] inputs) => (float[?, ?] last, float[?, ?, ?] all) {
        last, all = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
            body = body (float[2, 4] state, float[2, 4] item) => (float[2, 4] next, float[2, 4] seen) {
                seen = MatMul(item, w)
                next = Add(state, seen)
        }>(x, inputs)
    }"""
    proto = parsed(text, weight("w", 4, 4))
    report = report_of(proto, {"steps": 5})
    assert cost(report) == (5 * STEP, True)
    assert compare_with_runtime(report, run_everything(proto, {"steps": 5})) == ([], [])


BRANCHES = """g (float[rows, 4] x, bool flag) => (float[?, ?] y) {
    count = Size(x)
    single = Equal(count, four)
    y = If<then_branch = a () => (float[?, ?] wide) { wide = MatMul(x, w) },
           else_branch = b () => (float[?, ?] narrow) { narrow = MatMul(x, v) }>(%s)
}"""


@pytest.mark.parametrize(
    ("condition", "rows", "columns", "shape", "macs"),
    [
        ("single", 1, 2, [1, 6], (24, True)),
        ("single", 3, 2, [3, 2], (24, True)),
        ("flag", 3, 2, [3, None], (24, False)),
        ("flag", 3, 6, [3, 6], (72, True)),
    ],
)
def test_a_branch_counts_if_it_is_known_to_run_and_else_the_cheaper_does(
    report_of, condition, rows, columns, shape, macs
):
    stored = [weight("w", 4, 6), weight("v", 4, columns), tensor("four", 4, "int64")]
    report = report_of(parsed(BRANCHES % condition, *stored), {"rows": rows})
    assert (shape_of(report, "y"), cost(report)) == (shape, macs)


def test_a_branch_meant_for_other_sizes_does_not_contradict_its_declaration(report_of):
    text = """g (float[new] x, float[past] cache, float[total] mask, bool cached) => (float[?] y, float[total] z) {
        z = Relu(mask)
        y = If<then_branch = a () => (float[total] both) { both = Concat<axis = 0>(cache, x) },
               else_branch = b () => (float[total] alone) { alone = Relu(x) }>(cached)
    }"""
    assert "shape_mismatch" not in codes(report_of(parsed(text), {"new": 2, "past": 3, "total": 5}))


def test_a_function_takes_its_callers_attributes_and_omitted_inputs(report_of):
    text = """g (float[2, 3, 4] x) => (float[?, ?] a, float[?, ?] b) {
        a = own.Flat<at = 1>(x)
        b = own.Flat(x, top)
    }
    <domain: "own", opset_import: ["" : 18]>
    Flat <at: int = 2> (data, ceiling) => (out) {
        clipped = Clip(data, "", ceiling)
        out = Flatten<axis: int = @at>(clipped)
    }"""
    report = report_of(parsed(text, tensor("top", 1, "float32"), imports=', "own" : 1'))
    assert (shape_of(report, "a"), shape_of(report, "b"), codes(report)) == ([2, 12], [6, 4], set())
    assert [node.attributes for node in report.function_nodes] == [{}, {"axis": 1}, {}, {"axis": 2}]
    assert [(each.name, each.node_count, each.calls) for each in report.structure.functions] == [
        ("Flat", 2, 2)
    ]


def test_a_recursive_function_is_a_finding(report_of):
    text = """g (float x) => (float y) { y = own.F(x) }
    <domain: "own", opset_import: ["own" : 1]> F (a) => (b) { b = own.F(a) }"""
    report = report_of(parsed(text, imports=', "own" : 1'))
    assert "cyclic_graph" in codes(report)
    assert cost(report) == (None, False)
