"""The sizes that are assumed when a model does not work at 1."""

import pytest

from tests.analysis.outcomes import runs_at
from tests.support.builders import parsed, tensor, weight
from tests.support.checked import codes
from tests.support.dynamic_models import detector, recogniser


def patches(side):
    """A vision transformer's start: its table of positions fixes the number of patches."""
    return parsed(
        """g (float[batch, channels, height, width] x) => (float[batch, 4, ?] y) {
            cut = Conv<strides = [14, 14]>(x, kernel)
            row = Reshape(cut, flat)
            y = Add(row, positions)
        }""",
        weight("kernel", 4, 3, 14, 14),
        tensor("flat", [0, 4, -1], "int64"),
        weight("positions", 1, 4, (side // 14) ** 2),
    )


def listener():
    text = "g (float[batch, 1, length] x) => (float[batch, 1, length] y) { y = Conv<strides = [320]>(x, w) }"
    return parsed(text, weight("w", 1, 1, 400))


def transcriber():
    """A speech encoder's start, with a position for each of 1,500 steps of two frames."""
    return parsed(
        """g (float[batch, 2, frames] x) => (float[batch, 4, ?] y) {
            steps = Conv<strides = [2]>(x, kernel)
            y = Add(steps, positions)
        }""",
        weight("kernel", 4, 2, 2),
        weight("positions", 4, 1500),
    )


@pytest.mark.parametrize(
    ("proto", "dims"),
    [
        (recogniser(), {"batch": 1, "height": 48, "width": 224}),
        (detector(5), {"batch": 1, "height": 224, "width": 224}),
        (detector(6), {"batch": 1, "height": 256, "width": 256}),
        (patches(224), {"batch": 1, "channels": 3, "height": 224, "width": 224}),
        (patches(336), {"batch": 1, "channels": 3, "height": 336, "width": 336}),
        (transcriber(), {"batch": 1, "frames": 3000}),
        (listener(), {"batch": 1, "length": 512}),
    ],
)
def test_the_assumed_sizes_are_ones_at_which_the_model_runs(report_of, proto, dims):
    report = report_of(proto)
    assert not runs_at(proto, dict.fromkeys(dims, 1)) and runs_at(proto, dims)
    assert (report.summary.dims, report.summary.assumed_dims) == (dims, list(dims))
    assert codes(report) == set() and report.summary.macs_complete
    assert report.summary.macs == report_of(proto, dims).summary.macs


def test_given_sizes_stay(report_of):
    summary = report_of(recogniser(), {"batch": 2, "width": 320}).summary
    assert (summary.dims, summary.assumed_dims) == ({"batch": 2, "height": 48, "width": 320}, ["height"])


def test_a_model_that_works_at_1_is_analysed_there(report_of):
    assert set(report_of(detector(0)).summary.dims.values()) == {1}


def test_a_detector_is_not_blamed_for_shapes_that_depend_on_data(report_of):
    [nnapi] = [each for each in report_of(detector(5)).compatibility if each.target == "ort-nnapi"]
    assert (nnapi.if_fixed.node_share, nnapi.if_fixed.partitions) == (1, 1)
