"""Every node's shape and the MACs of real exports, against running them in ONNX Runtime."""

import onnx

from benchmarks.harness import Row, model_path
from onnxray.analysis import analyze
from tests.support.runtime import compare_with_runtime, real_macs, run_everything

_EXPORTS = {
    "resnet50": [{"batch": 1}, {"batch": 3}],
    "mobilenetv2": [{"batch": 1}, {"batch": 3}],
    "swin": [{"batch": 1}, {"batch": 3}],
    "vit": [{"batch": 1}, {"batch": 3}],
    "gpt2": [{"batch": 1, "seq": 8}, {"batch": 3, "seq": 70}],
    "llama": [{"batch": 1, "seq": 8}, {"batch": 3, "seq": 70}],
}


def rows() -> list[Row]:
    return [
        _row(f"{name}-{exporter}", dims)
        for name, sizes in _EXPORTS.items()
        for exporter in ("script", "dynamo")
        for dims in sizes
    ]


def _row(name: str, dims: dict[str, int]) -> Row:
    report, proto = analyze(model_path(name), dims), onnx.load(model_path(name))
    flowed = run_everything(proto, dims)
    wrong, unknown = compare_with_runtime(report, flowed)
    macs = real_macs(proto, flowed)
    return Row(
        what=f"{name} at {', '.join(f'{dim}={size}' for dim, size in dims.items())}",
        ours=f"{report.summary.macs:,} MACs",
        beside=f"{macs:,} MACs",
        result=f"{len(wrong)} wrong and {len(unknown)} unknown of {report.structure.shapes.total:,} shapes",
        goal="exact",
        met=not wrong and not unknown and report.summary.macs == macs,
    )
