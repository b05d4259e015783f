"""The stored diff of two versions."""

from collections.abc import Iterator

from onnxray.compare import Diff, diff
from onnxray.compare.records import (
    BreakingChange,
    FindingChanges,
    ModuleChange,
    SummaryChanges,
    TargetChange,
)
from onnxray.registry.reports.computing import Computation
from onnxray.registry.reports.stored import StoredReport
from onnxray.render.diff import diff_markdown
from onnxray.report import Report
from onnxray.report.base import Record


class Subjects(Record):
    base: str
    head: str


class DiffDigest(Record):
    """A diff without its lists of nodes and weights, which grow with the model."""

    identical: bool
    headline: str
    warnings: list[str]
    breaking: list[BreakingChange]
    summary: SummaryChanges
    compatibility: list[TargetChange]
    findings: FindingChanges
    modules: list[ModuleChange]


def _compare(subjects: Subjects, head: Report, base: Report | None) -> dict[str, object]:
    assert base is not None
    changes = diff(base, head)
    digest = DiffDigest(*(getattr(changes, name) for name in DiffDigest.__struct_fields__))
    return {
        "whole": changes,
        "digest": digest,
        "markdown": diff_markdown(changes, subjects.base, subjects.head),
    }


DIFF = Computation("diff", Subjects, _compare)


class StoredDiff:
    """Making one waits for a worker if the reports are large and were not compared before."""

    def __init__(self, base: StoredReport, head: StoredReport) -> None:
        self._result = head.compute(DIFF, Subjects(base.version.subject, head.version.subject), base)

    def whole(self) -> Diff:
        return self._result.decode("whole", Diff)

    def json(self) -> Iterator[bytes]:
        return self._result.stream("whole")

    def digest(self) -> DiffDigest:
        return self._result.decode("digest", DiffDigest)

    def markdown(self) -> str:
        return self._result.decode("markdown", str)
