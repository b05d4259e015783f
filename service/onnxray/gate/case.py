"""What the rules are given to judge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxray.compare.comparison import diff
from onnxray.compare.records import Diff
from onnxray.gate.evidence import Missing, ScenarioEvidence
from onnxray.gate.policy import Policy
from onnxray.gate.verdict import Baseline
from onnxray.report import Report
from onnxray.report.runs import Run


@dataclass(frozen=True)
class Case:
    """A report may decode a section only when it is first read, so a rule reads no more than it needs."""

    policy: Policy
    report: Report
    baseline: Baseline | None
    first_version: bool
    runs: Sequence[Run | Missing]  # At least one for each run that the policy requires.
    scenarios: Mapping[str, ScenarioEvidence]

    @cached_property
    def changes(self) -> Diff:
        """The diff from the baseline. It reads both reports whole, so only a broken rule asks for it."""
        assert self.baseline is not None
        return diff(self.baseline.report, self.report)
