"""An analysis whose invariants are checked, and short ways to look into a report."""

import json

from onnxray.analysis import analyze
from onnxray.report import decode_report, encode_report


def checked_report(path, dims=None, **options):
    report = analyze(path, dims, **options)
    size, summary = report.size, report.summary
    on_disk = path.stat().st_size + sum((path.parent / file.path).stat().st_size for file in size.data_files)
    assert sum(size.by_category.values()) == summary.file_bytes == on_disk
    assert min(size.by_category.values()) >= 0
    weights = size.by_category["weights"]
    assert sum(size.by_dtype.values()) == sum(size.by_op_type.values()) == size.by_module.bytes == weights
    assert [node.id for node in report.nodes + report.function_nodes] == list(
        range(summary.node_count + len(report.function_nodes))
    )
    assert min(sum(node.macs or 0 for node in report.nodes), 2**63 - 1) == (summary.macs or 0)
    encoded = encode_report(report)
    assert decode_report(encoded) == report
    assert "\x00" not in json.dumps(json.loads(encoded), ensure_ascii=False).replace("\\\\", "").replace(
        "\\u0000", "\x00"
    )
    return report


def codes(report):
    return {finding.code for finding in report.findings}


def finding(report, code):
    (found,) = [each for each in report.findings if each.code == code]
    assert all(name[:20] in found.message for name in found.named)
    return found


def places(report, code):
    return [place.name for place in finding(report, code).places]


def value_named(report, name):
    return next(value for node in report.nodes for value in node.outputs if value.name == name)


def shape_of(report, name):
    return value_named(report, name).shape
