"""Whether a model runs on a deployment target, which nodes stop it, and what to do.

Judging reads only the report and imports no onnx, so a new target applies to stored versions at once.
"""

from onnxray.targets.catalog import builtin_targets
from onnxray.targets.check import check_targets, oldest_ort_version, ort_versions
from onnxray.targets.correction import correct_by_run
from onnxray.targets.definition.parsing import load_target, parse_target, read_definition
from onnxray.targets.explaining.issues import placement_text
from onnxray.targets.runtimes import target_of
from onnxray.targets.spec import Target, TargetError, describe_target

__all__ = [
    "Target",
    "TargetError",
    "builtin_targets",
    "check_targets",
    "correct_by_run",
    "describe_target",
    "load_target",
    "oldest_ort_version",
    "ort_versions",
    "parse_target",
    "placement_text",
    "read_definition",
    "target_of",
]
