"""Judges a model's version by a policy."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from onnxray.gate import Baseline, Evidence, Policy, Verdict, check, default_policy
from onnxray.registry import evidence, lookup
from onnxray.registry.bundles.lookup import release_of
from onnxray.registry.catalog import Catalog
from onnxray.registry.errors import Conflict
from onnxray.registry.history import baselines
from onnxray.registry.history.gate import Gate
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.records import AcceptedRegression
from onnxray.registry.reports.computing import Computation, add_newer_targets
from onnxray.registry.reports.stored import StoredReport
from onnxray.registry.runs import results
from onnxray.report import Report
from onnxray.report.base import Record
from onnxray.report.runs import Run


class BaselineFacts(Record):
    """A `Baseline` without its report."""

    label: str
    commit: str | None
    branch: str | None
    same_files: bool
    runs: list[Run]


class Question(Record):
    """All that a verdict depends on, besides the two reports and what has been accepted."""

    policy: Policy
    baseline: BaselineFacts | None
    no_baseline_yet: bool
    evidence: Evidence


def _check(question: Question, report: Report, base: Report | None) -> dict[str, object]:
    for each in (report, base):
        if each is not None:
            add_newer_targets(each, (required.target for required in question.policy.targets))
    baseline = None
    if question.baseline is not None and base is not None:
        baseline = Baseline(report=base, **msgspec.structs.asdict(question.baseline))
    verdict = check(
        question.policy,
        report,
        baseline,
        first_version=question.no_baseline_yet,
        runs=question.evidence.runs,
        scenarios=question.evidence.scenarios,
    )
    return {"verdict": verdict}


VERDICT = Computation("verdict", Question, _check)


class VersionGate(Gate):
    history = MODELS

    def require_reports(self) -> None:
        if self.version.analysed_at is None:
            self.catalog.report(self.name, self.label)

    def _check(self, policy: Policy | None, baseline: baselines.FoundBaseline, wait: float | None) -> Verdict:
        return check_version(self.catalog, self.version.id, policy or default_policy(), baseline, wait)

    def accept(self, reason: str, rules: Sequence[str], *, lasting: bool) -> AcceptedRegression:
        """Refuses a part that has no verdict of its own, since a part's acceptance does not count for its release."""
        with self.catalog.registry.database.read() as connection:
            release = release_of(connection, self.version.id)
            policy = MODELS.stored_policy(connection, self.version.model_id)
        if release is not None and policy is None and self.recorded() is None:
            raise Conflict(
                "part_of_bundle",
                f"{self.subject} is judged as a part of its bundle. Accept the rule for that version of the bundle, "
                f"where it is named {release.part}:RULE.",
            )
        return super().accept(reason, rules, lasting=lasting)


def check_version(
    catalog: Catalog, version_id: int, policy: Policy, found: baselines.FoundBaseline, wait: float | None
) -> Verdict:
    """Returns the verdict on an analysed version, before any acceptance. `wait` is as for `Gate.judge`."""
    base = found.version
    with catalog.registry.database.read() as connection:
        version = MODELS.by_id(connection, version_id)
    gathered = evidence.gather(catalog, version, base, policy, wait)
    with catalog.registry.database.read() as connection:  # The baseline's run may have gone on meanwhile.
        facts = None if base is None else _facts(connection, version, base)
    question = Question(policy, facts, found.none_yet, gathered)
    result = VERDICT.obtain(catalog.registry, catalog.waiter, question, version.id, base.id if base else None)
    return result.decode("verdict", Verdict)


def usual_baseline_label(catalog: Catalog, stored: StoredReport) -> str | None:
    """Returns the label of the baseline by the stored policy, or else by `auto`. It reads no report."""
    with catalog.registry.database.read() as connection:
        base = baselines.usual_baseline(connection, MODELS.by_id(connection, stored.id))
    return None if base is None else str(base.label)


def _facts(connection: sa.Connection, version: lookup.Row, base: lookup.Row) -> BaselineFacts:
    runs = [run] if (run := results.headline_run(connection, base.id)) else []
    same_files = base.fingerprint == version.fingerprint
    return BaselineFacts(base.label, base.commit, base.pushed_to or base.branch, same_files, runs)
