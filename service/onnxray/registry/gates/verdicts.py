"""Judges a version by a policy, and keeps what its build was told."""

import msgspec
import sqlalchemy as sa

from onnxray.gate import Baseline, Evidence, Policy, Verdict, apply_acceptances, check
from onnxray.registry import evidence, lookup
from onnxray.registry.catalog import Catalog
from onnxray.registry.gates import acceptances, baselines, policies
from onnxray.registry.reports.computing import Computation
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


def judge(
    catalog: Catalog,
    stored: StoredReport,
    policy: Policy | None,
    wait: float | None,
    found: baselines.FoundBaseline | None = None,
) -> Verdict:
    """Returns the verdict of this policy, or else of the model's own.

    It starts the runs and scenarios that the policy needs, and raises RunsPending unless they end within `wait`
    seconds. With None, it starts no run. `found` is the baseline, if the caller has settled that already.
    """
    if policy is None:
        own = policies.find_policy(catalog, stored.version.model)
        policy = own.policy if own else Policy()
    with catalog.registry.database.read() as connection:
        version = lookup.version_by_id(connection, stored.id)
        found = found or baselines.find_baseline(connection, version, policy.baseline)
        base = found.version
        facts = None if base is None else _facts(connection, version, base)
    question = Question(policy, facts, found.none_yet, evidence.gather(catalog, version, base, policy, wait))
    result = VERDICT.obtain(catalog.registry, catalog.waiter, question, version.id, base.id if base else None)
    with catalog.registry.database.read() as connection:
        return apply_acceptances(
            result.decode("verdict", Verdict), acceptances.covering(connection, version, base)
        )


def usual_baseline_label(catalog: Catalog, stored: StoredReport) -> str | None:
    """Returns the label of the baseline by the stored policy, or else by `auto`. It reads no report."""
    with catalog.registry.database.read() as connection:
        base = baselines.usual_baseline(connection, lookup.version_by_id(connection, stored.id))
    return None if base is None else str(base.label)


def _facts(connection: sa.Connection, version: lookup.Row, base: lookup.Row) -> BaselineFacts:
    run_id = results.newest_run_id(connection, base.id, ended=True)
    runs = results.load_runs(connection, [run_id] if run_id else [])
    same_files = base.fingerprint == version.fingerprint
    return BaselineFacts(base.label, base.commit, base.pushed_to or base.branch, same_files, runs)
