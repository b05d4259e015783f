"""Judges a version, records the verdict that its build was given, and accepts regressions.

Nothing but that build, or an acceptance, changes a recorded verdict.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import upsert
from onnxray.gate import Policy, PolicyError, Verdict, apply_acceptances
from onnxray.registry.catalog import Catalog
from onnxray.registry.errors import Conflict, Invalid
from onnxray.registry.history import acceptances, pushes
from onnxray.registry.history.baselines import FoundBaseline, find_baseline
from onnxray.registry.history.kinds import History, Row
from onnxray.registry.jobs.results import LONGEST_WAIT_SECONDS
from onnxray.registry.records import AcceptedRegression
from onnxray.registry.webhooks import events


class Gate(ABC):
    """The verdicts and acceptances of NAME@REF. Making one raises NotFound if there is no such version."""

    history: ClassVar[History]

    def __init__(self, catalog: Catalog, name: str, ref: str) -> None:
        self.catalog = catalog
        self.name = name
        with catalog.registry.database.read() as connection:
            self.version = self.history.locate(connection, catalog.access, name, ref)
        self.label: str = self.version.label
        self.subject = f"{name}@{self.label}"

    @abstractmethod
    def require_reports(self) -> None:
        """Raises Conflict unless the version has been analysed."""

    @abstractmethod
    def _check(self, policy: Policy | None, baseline: FoundBaseline, wait: float | None) -> Verdict:
        """Returns the verdict against this baseline, before any acceptance."""

    def judge(self, policy: Policy | None, wait: float | None) -> Verdict:
        """Returns the verdict of this policy, or else of the stored one.

        It starts the runs and scenarios that the policy needs, and raises RunsPending unless they end within `wait`
        seconds. With None, it starts no run.
        """
        self.require_reports()
        history, version = self.history, self.version
        with self.catalog.registry.database.read() as connection:
            policy = policy or history.stored_policy(connection, history.owner_of(version))
            # Settled once, so that an alias which moves meanwhile cannot give parts different baselines.
            baseline = find_baseline(connection, history, version, (policy or Policy()).baseline)
        verdict = self._check(policy, baseline, wait)
        with self.catalog.registry.database.read() as connection:
            return apply_acceptances(
                verdict, acceptances.covering(connection, history, version, baseline.version)
            )

    def recorded(self) -> Verdict | None:
        with self.catalog.registry.database.read() as connection:
            return self.history.recorded_verdict(connection, self.version.id)

    def record(self, verdict: Verdict) -> Verdict:
        """Keeps the verdict in place of any earlier one, and returns it as kept."""
        with self.catalog.registry.write() as connection:
            return self._keep(connection, self.history.by_id(connection, self.version.id, lock=True), verdict)

    def accepted(self) -> list[AcceptedRegression]:
        """Returns the acceptances that were made for this version, oldest first."""
        with self.catalog.registry.database.read() as connection:
            return acceptances.made_for(connection, self.history, self.version.id)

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
        verdict = self.recorded()
        if not (verdict and verdict.results) and (lasting or not rules):
            verdict = self.judge(None, LONGEST_WAIT_SECONDS)
        rules = list(rules) or _broken_rules(verdict, reason, lasting)
        with self.catalog.registry.write() as connection:
            version = self.history.by_id(connection, self.version.id, lock=True)
            by, lasting_for = self.catalog.access.name, verdict if lasting else None
            accepted = acceptances.add(connection, self.history, version, reason, rules, by, lasting_for)
            if recorded := self.history.recorded_verdict(connection, version.id):
                self._keep(connection, version, recorded)
        return accepted

    def _keep(self, connection: sa.Connection, version: Row, verdict: Verdict) -> Verdict:
        # Under the version's lock, so that an acceptance which came while it was being judged is not lost.
        kept = apply_acceptances(verdict, acceptances.own(connection, self.history, version.id))
        values = {"verdict": msgspec.to_builtins(kept)}
        insert = upsert(connection, self.history.verdicts).values(version_id=version.id, **values)
        connection.execute(insert.on_conflict_do_update(index_elements=["version_id"], set_=values))
        pushes.note_verdict(connection, self.history, version, kept)
        events.verdict_recorded(connection, self.history, version.id, kept)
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
