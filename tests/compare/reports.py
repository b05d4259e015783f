"""Reports of models that a test holds in memory."""

import tempfile
from pathlib import Path

import onnx

from onnxray.analysis import analyze
from onnxray.compare import diff
from onnxray.report import decode_report, encode_report


def model_of(text, opset=17, imports=""):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}{imports}]>\n{text}')


def report_of(model, dims=None):
    """As the service has it: read back from its stored form."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(model_of(model) if isinstance(model, str) else model, path)
        return decode_report(encode_report(analyze(path, dims)))


def diff_of(base, head):
    return diff(report_of(base), report_of(head))


def node_edits(changes):
    """The operators that were added, removed and changed."""
    nodes = changes.nodes
    return tuple([node.op_type for node in group] for group in (nodes.added, nodes.removed, nodes.changed))


def weight_edits(changes):
    weights = changes.weights
    return len(weights.added), len(weights.removed), len(weights.changed)
