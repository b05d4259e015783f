"""Report x report -> diff; report x policy -> verdict. Nothing here opens a model."""

from onnxray.compare.changes import Diff
from onnxray.compare.comparison import diff
from onnxray.compare.diff_formats import diff_markdown
from onnxray.compare.gate import check
from onnxray.compare.policy import Policy, PolicyError
from onnxray.compare.policy_parser import parse_policy
from onnxray.compare.verdict import Acceptance, Baseline, Verdict
from onnxray.compare.verdict_formats import verdict_junit, verdict_markdown

__all__ = [
    "Acceptance",
    "Baseline",
    "Diff",
    "Policy",
    "PolicyError",
    "Verdict",
    "check",
    "diff",
    "diff_markdown",
    "parse_policy",
    "verdict_junit",
    "verdict_markdown",
]
