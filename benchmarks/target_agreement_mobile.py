"""NNAPI and CoreML figures beside those of onnxruntime.tools.check_onnx_model_mobile_usability.

    python -m benchmarks.target_agreement_mobile MODEL...

That tool first optimises the model and then counts by operator name. So that its optimiser and our rules can
be told apart, each model is also analysed as the optimiser leaves it.
"""

import argparse
import os
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from onnxruntime.tools.mobile_helpers import usability_checker
from onnxruntime.tools.onnx_model_utils import ModelProtoWithShapeInfo, optimize_model

from onnxray.analysis import analyze
from onnxray.report import Report
from onnxray.report.compatibility import Compatibility

TABLES = {
    "ort-nnapi": None,
    "ort-coreml-nn": "coreml_supported_neuralnetwork_ops.md",
    "ort-coreml": "coreml_supported_mlprogram_ops.md",
}


def theirs(model, target: str, fixed: bool) -> usability_checker.PartitioningInfo:
    if TABLES[target] is None:
        return usability_checker.check_nnapi_partitions(model, not fixed)
    return usability_checker.check_coreml_partitions(model, not fixed, TABLES[target])


def result_for(report: Report, target: str) -> Compatibility:
    return next(each for each in report.compatibility if each.target == target)


def ours(report: Report, target: str, fixed: bool) -> str:
    result = result_for(report, target)
    placement = (fixed and result.if_fixed) or result
    return f"{placement.node_share:.1%}, {placement.partitions}"


def lasting_issues(report: Report, target: str) -> list[str]:
    """Our causes that fixing the shapes would not end."""
    issues = result_for(report, target).issues
    return [f"{issue.node_count} x {issue.reason}" for issue in issues if issue.fix != "dims"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    print("| Model | Target | Shapes | Their tool | Ours, optimised model | Ours |\n" + "| --- " * 6 + "|")
    notes = []
    for path in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            optimised = Path(folder, path.name)
            optimize_model(path, optimised, use_external_initializers=True)
            model = ModelProtoWithShapeInfo(optimised).model_with_shape_info
            reports = analyze(optimised), analyze(path)
        for target in TABLES:
            for fixed in (False, True) if reports[1].summary.dims else (False,):
                info = theirs(model, target, fixed)
                figures = [f"{info.num_supported_nodes / info.num_nodes:.1%}, {info.num_partitions}"]
                figures += [ours(report, target, fixed) for report in reports]
                print(
                    f"| {path.stem} | `{target}` | {'fixed' if fixed else 'as declared'} | {' | '.join(figures)} |"
                )
            notes.append(f"{path.stem}, {target}: the tool lacks {sorted(info.unsupported_ops)}")
            notes += [f"    {issue}" for issue in lasting_issues(reports[1], target)]
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
