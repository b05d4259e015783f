"""Across opsets, a node is changed exactly where ONNX Runtime's outputs differ."""

import itertools

import numpy as np
import onnx
import pytest

from onnxray.compare.opsets import REVISIONS
from onnxray.compare.records import Change
from tests.compare.reports import diff_of, model_of, node_edits, weight_edits
from tests.support.runtime import run_everything

COORDINATES = "coordinate_transformation_mode"
IMAGE = "N,2,6,6"
WIDE = "N,1,40,40"


def model(opset, body, stored="", shape=IMAGE):
    stored = f"<{stored}>" if stored else ""
    return model_of(f"g (float[{shape}] x) => (y) {stored} {{ {body} }}", opset)


def restamped(old, new, body, stored="", shape=IMAGE):
    return model(old, body, stored, shape), model(new, body, stored, shape)


def answer_alike(base, head):
    """With the free dimensions at 3, since a size of 1 hides a wrong axis."""
    declared = base.graph.input[0].type.tensor_type.shape.dim
    x = np.random.default_rng(0).standard_normal([dim.dim_value or 3 for dim in declared]).astype(np.float32)
    before, after = (run_everything(each, feeds={"x": x})["y"] for each in (base, head))
    return before.shape == after.shape and np.allclose(before, after, atol=1e-5)


def causes(base, head):
    """The attributes that the diff blames, which must be the same in both directions."""
    found = []
    for changes in (diff_of(base, head), diff_of(head, base)):
        assert not changes.identical
        assert node_edits(changes)[:2] == ([], [])
        assert weight_edits(changes) == (0, 0, 0)
        found.append({name for node in changes.nodes.changed for name in node.attributes | node.rewired})
    assert found[0] == found[1]
    return found[0]


def resize(opset, attributes, scales="2, 2"):
    stored = f"float[4] s = {{1, 1, {scales}}}"
    if opset == 10:
        return model(opset, f"y = Resize <{attributes}> (x, s)", stored, WIDE)
    if opset == 11:
        return model(opset, f"y = Resize <{attributes}> (x, roi, s)", f"{stored}, float[0] roi = {{}}", WIDE)
    return model(opset, f'y = Resize <{attributes}> (x, "", s)', stored, WIDE)


def roi_align(opset, attributes=""):
    stored = "float[1,4] r = {1, 1, 4, 4}, int64[1] b = {0}"
    return model(opset, f"y = RoiAlign <output_height = 2 {attributes}> (x, r, b)", stored)


def grid_sample(opset, attributes):
    return model(opset, f"y = GridSample {attributes} (x, g)", "float[1,1,1,2] g = {0.1, 0.3}", "1,2,6,6")


def ints(**values):
    return ", ".join(f"int64[{len(v)}] {name} = {{{str(v)[1:-1]}}}" for name, v in values.items())


LINEAR = 'mode = "linear"'
ASYMMETRIC = f'{COORDINATES} = "asymmetric"'
SIGNAL = "N,4,6,1"
# The base, the head, and the cause that a diff names, if they differ.
PAIRS = {
    "resize left on the new default": (resize(10, LINEAR), resize(11, LINEAR), COORDINATES),
    "resize two revisions on": (resize(10, LINEAR), resize(19, LINEAR), COORDINATES),
    "resize upgraded well": (
        resize(10, LINEAR),
        resize(13, f'{LINEAR}, {ASYMMETRIC}, nearest_mode = "floor", cubic_coeff_a = -0.5'),
        None,
    ),
    "resize without its empty roi": (resize(11, LINEAR), resize(13, LINEAR), None),
    "resize by other scales": (resize(10, LINEAR), resize(11, f"{LINEAR}, {ASYMMETRIC}", "3, 2"), "scales"),
    "softmax on a middle axis": (*restamped(11, 13, "y = Softmax <axis = 1> (x)"), "axis"),
    "softmax on the last axis": (*restamped(11, 13, "y = Softmax <axis = 3> (x)"), None),
    "softmax counted from the end": (
        model(9, "y = Softmax <axis = 3> (x)"),
        model(17, "y = Softmax (x)"),
        None,
    ),
    "softmax default on a matrix": (*restamped(12, 13, "y = Softmax (x)", shape="N,5"), None),
    "log softmax default": (*restamped(12, 13, "y = LogSoftmax (x)", shape="N,5,4"), "axis"),
    "hardmax": (*restamped(11, 13, "y = Hardmax <axis = 2> (x)"), "axis"),
    "softmax before fixed ones": (*restamped(11, 13, "y = Softmax <axis = 1> (x)", shape="N,5,1,1"), None),
    "softmax default before fixed ones": (*restamped(11, 13, "y = Softmax (x)", shape="2,5,1,1"), "axis"),
    "softmax before a free axis": (*restamped(11, 13, "y = Softmax <axis = 1> (x)", shape="1,5,T"), "axis"),
    "softmax after a global pool": (
        *restamped(11, 13, "p = GlobalAveragePool (x) y = Softmax <axis = 1> (p)", shape="N,5,H,W"),
        None,
    ),
    "softmax within one revision": (*restamped(13, 18, "y = Softmax <axis = 1> (x)"), None),
    "roi align left on the new default": (roi_align(10), roi_align(16), COORDINATES),
    "roi align upgraded well": (roi_align(10), roi_align(16, f', {COORDINATES} = "output_half_pixel"'), None),
    "grid sample default": (grid_sample(16, ""), grid_sample(20, ""), None),
    "grid sample renamed": (grid_sample(16, '<mode = "bicubic">'), grid_sample(20, '<mode = "cubic">'), None),
    "grid sample in another mode": (grid_sample(16, '<mode = "bicubic">'), grid_sample(20, ""), "mode"),
    "dft default": (*restamped(17, 20, "y = DFT (x)", shape=SIGNAL), "axis"),
    "dft default on one signal axis": (*restamped(17, 20, "y = DFT (x)", shape="N,6,1"), None),
    "dft upgraded well": (
        model(17, "y = DFT (x)", shape=SIGNAL),
        model(20, 'y = DFT (x, "", a)', "int64 a = {1}", SIGNAL),
        None,
    ),
    "clip": (model(10, "y = Clip <min = 0.1> (x)"), model(11, "y = Clip (x, a)", "float a = {0.1}"), None),
    "clip lost a bound": (
        model(10, "y = Clip <min = 0.1, max = 0.5> (x)"),
        model(11, "y = Clip (x, a)", "float a = {0.1}"),
        "max",
    ),
    "pad": (
        model(10, "y = Pad <pads = [0, 1, 0, 2]> (x)", shape="N,3"),
        model(11, "y = Pad (x, p, v)", ints(p=[0, 1, 0, 2]) + ", float v = {0}", "N,3"),
        None,
    ),
    "slice": (
        model(9, "y = Slice <starts = [1], ends = [2]> (x)"),
        model(10, "y = Slice (x, s, e, a, one)", ints(s=[1], e=[2], a=[0], one=[1])),
        None,
    ),
    "slice with a step": (
        model(9, "y = Slice <starts = [0], ends = [3]> (x)"),
        model(10, "y = Slice (x, s, e, a, two)", ints(s=[0], e=[3], a=[0], two=[2])),
        "steps",
    ),
    "top k": (model(9, "y, i = TopK <k = 2> (x)"), model(11, "y, i = TopK (x, k)", ints(k=[2])), None),
    "upsample": (
        model(8, "y = Upsample <scales = [1.0, 1.0, 2.0, 2.0]> (x)"),
        model(9, "y = Upsample (x, s)", "float[4] s = {1, 1, 2, 2}"),
        None,
    ),
    "dropout": (
        model(10, "y = Dropout <ratio = 0.2> (x)"),
        model(13, "y = Dropout (x, r, t)", "float r = {0.2}, bool t = {0}"),
        None,
    ),
    "unsqueeze": (
        model(11, "y = Unsqueeze <axes = [1]> (x)"),
        model(13, "a = Constant <value_ints = [1]> () y = Unsqueeze (x, a)"),
        None,
    ),
    "split by sizes": (
        model(11, "y, z = Split <axis = 2, split = [2, 4]> (x)"),
        model(18, "y, z = Split <axis = 2> (x, s)", ints(s=[2, 4])),
        None,
    ),
    "split evenly": (
        model(13, "y, z = Split <axis = 2> (x)"),
        model(18, "y, z = Split <axis = 2, num_outputs = 2> (x)"),
        None,
    ),
    "mean": (
        model(17, "y = ReduceMean <axes = [2]> (x)"),
        model(18, "y = ReduceMean (x, a)", ints(a=[2])),
        None,
    ),
    "sum lost its axes": (
        model(12, "y = ReduceSum <axes = [2]> (x)"),
        model(13, "y = ReduceSum (x)"),
        "axes",
    ),
}


@pytest.mark.parametrize("case", PAIRS)
def test_the_cause_is_named_where_the_outputs_differ(case):
    base, head, cause = PAIRS[case]
    assert answer_alike(base, head) == (cause is None)
    assert causes(base, head) == ({cause} if cause else set())


@pytest.mark.parametrize("scales", ["2, 2", "3, 1", "1.5, 1.5", "0.5, 0.5", "0.7, 0.7", "0.7, 1.5"])
def test_a_nearest_resize_is_changed_where_it_picks_other_pixels(scales):
    base = resize(10, 'mode = "nearest"', scales)
    for coordinates in ("asymmetric", "half_pixel", "tf_half_pixel_for_nn"):
        for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"):
            head = resize(11, f'{COORDINATES} = "{coordinates}", nearest_mode = "{rounding}"', scales)
            unchanged = not diff_of(base, head).nodes.changed
            assert unchanged == answer_alike(base, head), (coordinates, rounding)


def test_a_change_shows_what_each_side_means():
    [softmax] = diff_of(*restamped(11, 13, "y = Softmax <axis = 1> (x)")).nodes.changed
    assert softmax.attributes == {"axis": Change([1, 2, 3], 1)}
    [resized] = diff_of(resize(10, LINEAR), resize(11, LINEAR)).nodes.changed
    assert resized.attributes == {COORDINATES: Change("asymmetric", "half_pixel")}


def test_computed_scales_are_followed_to_their_new_place():
    stored = "float[4] a = {1, 1, 2, 2}"
    base = model(10, f"s = Abs (a) y = Resize <{LINEAR}> (x, s)", stored, WIDE)
    head = model(13, f's = Abs (a) y = Resize <{LINEAR}, {ASYMMETRIC}> (x, "", s)', stored, WIDE)
    assert answer_alike(base, head)
    assert causes(base, head) == set()


def test_changes_that_the_runtime_cannot_show():
    """It refuses the restamped GroupNormalization, and does not load opset 29."""
    norm = "y = GroupNormalization <num_groups = 2> (x, s, s)"
    assert causes(*restamped(18, 21, norm, "float[2] s = {1, 2}", "N,4,3")) == {"scale"}
    assert causes(*restamped(18, 21, norm, "float[2] s = {1, 2}", "N,2,3")) == set()
    window = "w = HammingWindow (n) y = Mul (x, w)"
    assert causes(*restamped(17, 29, window, "int64 n = {6}")) == {"alpha", "beta"}


def test_every_revision_that_moves_or_redefaults_an_attribute_is_known():
    """From opset 7, the oldest that runtimes load. A new release of onnx may add to these."""
    known = {(op_type, revision.opset) for revision in REVISIONS for op_type in revision.operators}
    # These dropped a feature, so that the attribute or the inputs differ as they stand.
    known |= {("BatchNormalization", 9), ("Scan", 9)}
    schemas = [each for each in onnx.defs.get_all_schemas_with_history() if not each.domain]
    schemas.sort(key=lambda each: (each.name, each.since_version))
    revised = set()
    for old, new in itertools.pairwise(schemas):
        if old.name == new.name and new.since_version > 7:
            for name, attribute in old.attributes.items():
                if (
                    name not in new.attributes
                    or new.attributes[name].default_value != attribute.default_value
                ):
                    revised.add((new.name, new.since_version))
    assert len(revised) > 20
    assert revised - known == set()
