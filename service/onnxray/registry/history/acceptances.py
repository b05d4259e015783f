"""Regressions that someone has accepted, and which builds each acceptance covers.

An acceptance says that one change was reviewed, so a lasting one follows that change: to later commits of its pull
request or branch, and to its merge. There it ends, and the branch's last good build passes on what was accepted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.gate import Acceptance, Breach, Verdict, apply_acceptances, breaches_of
from onnxray.gate.verdict import inherited_acceptances, repeats_accepted
from onnxray.registry.errors import Conflict
from onnxray.registry.history import builds
from onnxray.registry.history.baselines import Baselines
from onnxray.registry.history.builds import Origin
from onnxray.registry.history.kinds import History, Row
from onnxray.registry.records import AcceptedRegression


def made_for(connection: sa.Connection, history: History, version_id: int) -> list[AcceptedRegression]:
    return [_shown(row) for row in rows_of(connection, history, version_id)]


def add(
    connection: sa.Connection,
    history: History,
    build: Row,
    reason: str,
    rules: list[str],
    by: str | None,
    lasting_for: Verdict | None,
) -> AcceptedRegression:
    """Stores an acceptance, unless it repeats one. Given a verdict, it lasts for breaches up to that verdict's."""
    breaches = None if lasting_for is None else breaches_of(lasting_for, rules)
    if lasting_for is not None and not breaches:
        raise Conflict("nothing_to_accept", _why_nothing_lasts(lasting_for, rules))
    values = {
        "build_id": build.id,
        "reason": reason,
        "rules": rules,
        "breaches": msgspec.to_builtins(breaches),
        "lasting": bool(_checked(breaches or {})),
        "before_completion": None,
    }
    for earlier in rows_of(connection, history, build.version_id):
        if msgspec.json.encode([getattr(earlier, name) for name in values]) == msgspec.json.encode(
            list(values.values())
        ):
            return _shown(earlier)
    insert = sa.insert(history.acceptances).values(
        version_id=build.version_id, accepted_by=by, created_at=now(connection), **values
    )
    return _shown(connection.execute(insert.returning(history.acceptances)).one())


def _why_nothing_lasts(verdict: Verdict, rules: list[str]) -> str:
    named = [result for result in verdict.results if result.rule in rules]
    if not named:
        return "This version's verdict has none of these rules. Check their names."
    if all(result.passed for result in named):
        against = f" against its baseline, {verdict.baseline}" if verdict.baseline else ""
        return f"This version breaks none of these rules{against}, so there is nothing to accept."
    return (
        "This version's verdict does not say by how much these rules are broken, so an acceptance could not last. "
        "Accept them for this version alone, or run its build again."
    )


def own(connection: sa.Connection, history: History, build: Row) -> list[Acceptance]:
    """Returns those that were made for the build's version, unless that was for another pull request.

    They cover their rules however badly those are broken, except that data which came later was not reviewed.
    """
    of_version = {each.id: each for each in builds.of_version(connection, history, build.version_id)}
    found = []
    for row in rows_of(connection, history, build.version_id):
        if build.pull_request in (None, of_version[row.build_id].pull_request):
            breaches = _checked(_breaches(row)) if row.before_completion else None
            found.append(Acceptance(row.reason, row.rules, row.accepted_by, breaches))
    return found


def before_completion(
    connection: sa.Connection, history: History, version_id: int
) -> list[dict[str, object]]:
    """Returns the version's acceptances as rows for its completed form, each limited to what its build showed."""
    rows = []
    for row in rows_of(connection, history, version_id):
        verdict = builds.verdict_of(history, builds.by_id(connection, history, row.build_id))
        breaches = row.breaches or msgspec.to_builtins(breaches_of(verdict, row.rules) if verdict else {})
        rows.append({**row._mapping, "breaches": breaches, "before_completion": True})
    return rows


@dataclass(frozen=True)
class _Merge:
    """A change that the build may be the merge of."""

    acceptance_id: int
    acceptance: Acceptance
    verdicts: list[Verdict]  # Of the change's builds.
    has_its_files: bool
    ends_here: bool  # A pull request's acceptance ends in its base branch, and not in its source branch.


@dataclass
class Coverage:
    """The acceptances that may cover one build."""

    inherited: list[Acceptance] = field(default_factory=list)
    of_its_change: list[Acceptance] = field(default_factory=list)
    merges: list[_Merge] = field(default_factory=list)

    def apply(self, verdict: Verdict) -> tuple[Verdict, list[int]]:
        """Returns the verdict with what is covered accepted, and the ids of the acceptances that the build merges."""
        covering, merged = [*self.inherited, *self.of_its_change], []
        failing = {
            each.rule for each in apply_acceptances(verdict, covering).results if each.status == "failed"
        }
        for merge in self.merges:
            rules = [rule for rule in merge.acceptance.rules if rule in failing]
            has_its_files = merge.has_its_files and not verdict.unchanged
            if not has_its_files:
                # A branch's build does not say what it merges, so the merge is known by making the same change.
                rules = [rule for rule in rules if repeats_accepted(verdict, merge.verdicts, rule)]
            covering.append(msgspec.structs.replace(merge.acceptance, rules=rules))
            if (rules or has_its_files) and merge.ends_here:
                merged.append(merge.acceptance_id)
        return apply_acceptances(verdict, covering), merged


def coverage(connection: sa.Connection, history: History, build: Row, baseline: Row | None) -> Coverage:
    """Returns what covers a build against this baseline, apart from the acceptances of its own version."""
    columns, found = history.acceptances.c, Coverage(_inherited(connection, history, build, baseline))
    query = sa.select(history.acceptances).join(history.versions).where(history.siblings(build))
    query = query.where(columns.lasting, columns.build_id < build.id)
    query = query.where(columns.merged_in.is_(None) | (columns.merged_in >= build.id))
    for row in connection.execute(query.order_by(columns.id)).all():
        reviewed = builds.by_id(connection, history, row.build_id)
        of_change = builds.made_by(history, Origin(reviewed.branch, reviewed.pull_request))
        of_change &= history.siblings(build) & history.builds.c.id.between(reviewed.id, build.id - 1)
        breaches = _checked(_breaches(row))
        if reviewed.pull_request:
            continues = build.pull_request == reviewed.pull_request
            may_merge = build.branch in (reviewed.base_branch, reviewed.branch) or not reviewed.base_branch
        else:
            in_baseline = of_change & (history.versions.c.id == (baseline.id if baseline else None))
            if builds.newest(connection, history, in_baseline):
                continue
            continues, may_merge = build.branch == reviewed.branch, True
            if not continues:  # Any branch may hold this change by now, so one more step like it is no merge.
                breaches = {rule: msgspec.structs.replace(each, base=None) for rule, each in breaches.items()}
        acceptance = Acceptance(row.reason, row.rules, row.accepted_by, breaches)
        if continues:
            found.of_its_change.append(acceptance)
        elif may_merge and not build.pull_request and not build.is_fix:
            of_builds = sa.select(history.builds, history.versions.c.fingerprint)
            pushed: Sequence[Row] = connection.execute(
                of_builds.join(history.versions).where(of_change)
            ).all()
            verdicts = [verdict for each in pushed if (verdict := builds.verdict_of(history, each))]
            fingerprint = history.by_id(connection, build.version_id).fingerprint
            has_its_files = any(each.fingerprint == fingerprint for each in pushed)
            ends_here = build.branch != reviewed.branch or build.branch == reviewed.base_branch
            found.merges.append(_Merge(row.id, acceptance, verdicts, has_its_files, ends_here))
    return found


def note_merged(connection: sa.Connection, history: History, acceptance_ids: list[int], build: Row) -> None:
    """Ends these acceptances with this build, so that the same step cannot be taken twice."""
    columns = history.acceptances.c
    unmerged = columns.id.in_(acceptance_ids), columns.merged_in.is_(None)
    connection.execute(sa.update(history.acceptances).where(*unmerged).values(merged_in=build.id))


def rows_of(connection: sa.Connection, history: History, version_id: int) -> list[Row]:
    acceptances = history.acceptances
    query = sa.select(acceptances).where(acceptances.c.version_id == version_id)
    return list(connection.execute(query.order_by(acceptances.c.id)))


def _inherited(
    connection: sa.Connection, history: History, build: Row, baseline: Row | None
) -> list[Acceptance]:
    """Returns what the branch's last good build was let through with, since this build has that change too."""
    last_good = Baselines(connection, history).last_good_of_line(build)
    verdict = last_good and builds.verdict_of(history, last_good)
    if not verdict:
        return []
    # An alias that has not moved is still the baseline, so the accepted change is measured once more.
    before = verdict.baseline and history.by_label(connection, history.owner_of(build), verdict.baseline)
    same_baseline = bool(before and baseline and before.fingerprint == baseline.fingerprint)
    return inherited_acceptances(verdict, same_baseline=same_baseline)


def _breaches(row: Row) -> dict[str, Breach]:
    return msgspec.convert(row.breaches, dict[str, Breach])


def _checked(breaches: dict[str, Breach]) -> dict[str, Breach]:
    """Leaves out "could not be checked", which is accepted for one version only."""
    return {rule: breach for rule, breach in breaches.items() if not breach.unchecked}


def _shown(row: Row) -> AcceptedRegression:
    return AcceptedRegression(row.reason, row.rules, row.accepted_by, row.created_at, bool(row.lasting))
