"""Judges a build of a version, records the verdict that it was given, and accepts regressions.

Nothing but that build, an acceptance or the version's missing data changes a recorded verdict.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import upsert
from onnxray.gate import Policy, PolicyError, Verdict, apply_acceptances
from onnxray.gate.policy import AUTO
from onnxray.registry import hiding
from onnxray.registry.access import Access
from onnxray.registry.catalog import Catalog
from onnxray.registry.errors import Busy, Conflict, Invalid, Refusal
from onnxray.registry.evidence import RunsPending
from onnxray.registry.history import acceptances, builds
from onnxray.registry.history.baselines import FoundBaseline, find_baseline
from onnxray.registry.history.builds import Origin
from onnxray.registry.history.kinds import History, Row
from onnxray.registry.jobs.results import LONGEST_WAIT_SECONDS
from onnxray.registry.records import AcceptedRegression
from onnxray.registry.webhooks import events

_log = logging.getLogger(__name__)


def awaiting_service(history: History) -> sa.Select[Any]:
    """Selects the builds whose verdicts the service has to record, with their owners' names and their labels."""
    query = sa.select(history.builds.c.id, history.owners.c.name, history.versions.c.label)
    query = query.select_from(
        history.builds.join(history.versions).join(history.owners, history.owner_id == history.owners.c.id)
    )
    return query.where(history.builds.c.unattended_for.is_not(None), history.failed.is_not(True))


class Gate(ABC):
    """The verdicts and acceptances of NAME@REF. Making one raises NotFound if there is no such version.

    `origin` or `build_id` says which of the version's builds is meant. By default it is the one that pushed last.
    """

    history: ClassVar[History]

    def __init__(
        self,
        catalog: Catalog,
        name: str,
        ref: str,
        origin: Origin | None = None,
        *,
        build_id: int | None = None,
    ) -> None:
        self.catalog = catalog
        self.name = name
        with catalog.registry.database.read() as connection:
            self.version = self.history.locate(connection, catalog.access, name, ref)
            self._builds = builds.of_version(connection, self.history, self.version.id)
            origin = origin or Origin()
            self.build = (
                builds.by_id(connection, self.history, build_id)
                if build_id
                else builds.choose(self._builds, origin)
            )
        self._names_build = origin.is_known or build_id is not None
        self.label: str = self.version.label
        self.subject = f"{name}@{self.label}"

    @abstractmethod
    def require_reports(self) -> None:
        """Raises Conflict unless the version has been analysed."""

    @abstractmethod
    def _check(self, policy: Policy | None, baseline: FoundBaseline, wait: float | None) -> Verdict:
        """Returns the verdict against this baseline, before any acceptance."""

    def judge(self, policy: Policy | None, wait: float | None, *, record: bool = False) -> Verdict:
        """Returns the verdict of this policy, or else of the stored one. `record` keeps it as the build's.

        It starts the runs and scenarios that the policy needs, and raises RunsPending unless they end within `wait`
        seconds. With None, it starts no run.
        """
        self.require_reports()
        if record and not self._names_build:
            builds.refuse_if_ambiguous(self._builds)
        if wait is not None:
            wait = self._settle_earlier(wait)
        verdict, merged = self._judge(policy, wait)
        if not record:
            return verdict
        with self.catalog.registry.write() as connection:
            return self._record(connection, self._locked_build(connection), verdict, merged)

    def record_unattended(self, wait: float) -> None:
        """Records the verdict of an upload that no build will ask about. Raises Busy while that has to wait."""
        self._as_uploader(self.build.id, self.label)._record_unattended(self._settle_earlier(wait))

    def recorded(self) -> Verdict | None:
        """Returns the verdict of the build that was named, or else the last that was recorded for the version.

        It shows nothing of a model that the caller may not see.
        """
        verdict = self._whole_recorded()
        return verdict and hiding.visible_verdict(self.catalog.access, verdict)

    def _whole_recorded(self) -> Verdict | None:
        with self.catalog.registry.database.read() as connection:
            if self._names_build:
                return builds.verdict_of(self.history, builds.by_id(connection, self.history, self.build.id))
            return self.history.recorded_verdict(connection, self.version.id)

    def accepted(self) -> list[AcceptedRegression]:
        """Returns the acceptances that were made for this version, oldest first."""
        with self.catalog.registry.database.read() as connection:
            found = acceptances.made_for(connection, self.history, self.version.id)
        return [hiding.visible_acceptance(self.catalog.access, each) for each in found]

    def accept(self, reason: str, rules: Sequence[str], *, lasting: bool) -> AcceptedRegression:
        """Lets the version pass although these rules fail; with none given, those that its verdict fails.

        That verdict is the recorded one, or else the stored policy's. A rule that fails later still stops it.
        """
        self.require_reports()
        try:
            for rule in rules:
                self.history.check_rule_name(rule)
        except PolicyError as error:
            raise Invalid("invalid_body", str(error)) from error
        if not self._names_build:
            failed = (each for each in self._builds if each.verdict and not each.verdict["passed"])
            self.build = next(failed, self.build)
        verdict = builds.verdict_of(self.history, self.build) or self._whole_recorded()
        if not (verdict and verdict.results) and (lasting or not rules):
            verdict = self.judge(None, LONGEST_WAIT_SECONDS)
        rules = list(rules) or _broken_rules(verdict, reason, lasting)
        with self.catalog.registry.write() as connection:
            build = self._locked_build(connection)
            by, lasting_for = self.catalog.access.name, verdict if lasting else None
            accepted = acceptances.add(connection, self.history, build, reason, rules, by, lasting_for)
            if recorded := builds.verdict_of(self.history, build):
                self._keep(connection, build, recorded)
        return hiding.visible_acceptance(self.catalog.access, accepted)

    def _judge(self, policy: Policy | None, wait: float | None) -> tuple[Verdict, list[int]]:
        """Returns the verdict, and the ids of the acceptances whose changes this build merges."""
        history, build = self.history, self.build
        with self.catalog.registry.database.read() as connection:
            policy = policy or history.stored_policy(connection, history.owner_of(build))
            # Settled once, so that an alias which moves meanwhile cannot give parts different baselines.
            baseline = find_baseline(connection, history, build, (policy or Policy()).baseline)
            coverage = acceptances.coverage(connection, history, build, baseline.version)
        verdict, merged = coverage.apply(self._check(policy, baseline, wait))
        with self.catalog.registry.database.read() as connection:
            return apply_acceptances(verdict, acceptances.own(connection, history, build)), merged

    def _settle_earlier(self, wait: float) -> float:
        """Records the unattended verdicts that may decide this build's baseline. Returns what is left of `wait`."""
        deadline, columns = time.monotonic() + wait, self.history.builds.c
        query = awaiting_service(self.history).where(self.history.siblings(self.build))
        query = query.where(columns.id < self.build.id, columns.pull_request.is_(None))
        query = query if self.build.is_fix else query.where(~columns.is_fix)

        def awaiting(*conditions: sa.ColumnElement[bool]) -> list[Row]:
            with self.catalog.registry.database.read() as connection:
                return list(connection.execute(query.where(*conditions).order_by(columns.id)))

        if not self.catalog.waiter(lambda: not awaiting(~self.history.analysed), wait):
            raise RunsPending("An earlier upload, which may be the baseline, is still being analysed.")
        for earlier in awaiting():
            self._as_uploader(earlier.id, earlier.label)._record_unattended(
                max(deadline - time.monotonic(), 0)
            )
        return max(deadline - time.monotonic(), 0)

    def _as_uploader(self, build_id: int, label: str) -> "Gate":
        """Returns a build's gate with the view of its uploader, so that a policy compares with nothing hidden."""
        with self.catalog.registry.database.read() as connection:
            pattern = builds.by_id(connection, self.history, build_id).unattended_for
        access = Access(pattern=None if pattern == builds.ALL_MODELS else pattern)
        catalog = Catalog(self.catalog.registry, access, self.catalog.waiter)
        return type(self)(catalog, self.name, label, build_id=build_id)

    def _record_unattended(self, wait: float) -> None:
        if self.build.unattended_for is None:
            return
        earlier = builds.verdict_of(
            self.history, self.build
        )  # A completed version is judged by the same policy.
        judged = None
        try:
            judged = self._judge(earlier.policy if earlier else None, wait)
        except Busy:
            raise
        except Refusal as refusal:
            _log.warning("%s gets no verdict, and so is no baseline: %s", self.subject, refusal.detail)
        with self.catalog.registry.write() as connection:
            build = self._locked_build(connection)
            if judged is None:
                builds.update(connection, self.history, build.id, unattended_for=None)
            elif build.unattended_for is not None:  # Else a caller has recorded one meanwhile.
                self._record(connection, build, *judged)

    def _locked_build(self, connection: sa.Connection) -> Row:
        """Locks the owner and the version, so that an acceptance which came during the judging is not lost."""
        self.history.find_owner(connection, self.catalog.access, self.name, lock=True)
        self.history.by_id(connection, self.version.id, lock=True)
        return builds.by_id(connection, self.history, self.build.id)

    def _record(self, connection: sa.Connection, build: Row, verdict: Verdict, merged: list[int]) -> Verdict:
        history = self.history
        builds.update(connection, history, build.id, pending=False, unattended_for=None)
        if verdict.policy is not None and verdict.policy.baseline != AUTO:
            history.update_owner(connection, history.owner_of(build), policy_baseline=verdict.policy.baseline)
        kept = self._keep(connection, builds.by_id(connection, history, build.id), verdict)
        if kept.passed:
            acceptances.note_merged(connection, history, merged, build)
        return kept

    def _keep(self, connection: sa.Connection, build: Row, verdict: Verdict) -> Verdict:
        history, version_id = self.history, self.version.id
        kept = apply_acceptances(verdict, acceptances.own(connection, history, build))
        values = {"verdict": msgspec.to_builtins(kept)}
        insert = upsert(connection, history.verdicts).values(version_id=version_id, **values)
        connection.execute(insert.on_conflict_do_update(index_elements=["version_id"], set_=values))
        excluded = not kept.passed or build.unattended_for is not None
        builds.update(connection, history, build.id, excluded=excluded, **values)
        history.update_version(connection, version_id, passed=kept.passed if kept.results else None)
        events.verdict_recorded(connection, history, version_id, kept)
        return kept


def _broken_rules(verdict: Verdict | None, reason: str, lasting: bool) -> list[str]:
    """Returns the rules that fail, with those that a repeated request, or a lasting one, accepts again."""
    rules = []
    for result in verdict.results if verdict else []:
        again = result.status == "accepted" and (lasting or result.accepted_because == reason)
        if result.status == "failed" or again:
            rules.append(result.rule)
    if not rules:
        raise Conflict("nothing_to_accept", "No rule fails for this version. Name the rules to accept.")
    return rules
