"""Regressions that someone has accepted, and which versions each acceptance covers."""

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.gate import Acceptance, Breach, Verdict, breaches_of
from onnxray.registry.errors import Conflict
from onnxray.registry.history.kinds import History, Row
from onnxray.registry.records import AcceptedRegression

_NO_BASELINE = ""


def made_for(connection: sa.Connection, history: History, version_id: int) -> list[AcceptedRegression]:
    return [_shown(row) for row in _rows(connection, history, version_id)]


def add(
    connection: sa.Connection,
    history: History,
    version: Row,
    reason: str,
    rules: list[str],
    by: str | None,
    lasting_for: Verdict | None,
) -> AcceptedRegression:
    """Stores an acceptance, unless it repeats one. Given a verdict, it lasts for breaches up to that verdict's."""
    values: dict[str, object] = {
        "reason": reason,
        "rules": rules,
        "breaches": None,
        "baseline_fingerprint": None,
    }
    if lasting_for is not None:
        values["breaches"] = msgspec.to_builtins(breaches_of(lasting_for, rules))
        values["baseline_fingerprint"] = _fingerprint(connection, history, version, lasting_for.baseline)
        if not values["breaches"]:
            raise Conflict(
                "nothing_to_accept",
                "This version's verdict does not say by how much these rules are broken, so an acceptance could "
                "not last. Check the rules' names, or run its build again.",
            )
    for earlier in _rows(connection, history, version.id):
        if all(getattr(earlier, name) == value for name, value in values.items()):
            return _shown(earlier)
    insert = sa.insert(history.acceptances).values(
        version_id=version.id, accepted_by=by, created_at=now(connection), **values
    )
    return _shown(connection.execute(insert.returning(history.acceptances)).one())


def own(connection: sa.Connection, history: History, version_id: int) -> list[Acceptance]:
    """Returns those that were made for this version. They cover their rules however badly those are broken."""
    rows = _rows(connection, history, version_id)
    return [Acceptance(row.reason, row.rules, row.accepted_by) for row in rows]


def covering(
    connection: sa.Connection, history: History, version: Row, baseline: Row | None
) -> list[Acceptance]:
    """Returns the lasting acceptances of earlier versions against the same baseline, then the version's own.

    A baseline is the same if its files are, since a branch pushes the same model again with every commit.
    """
    acceptances, versions = history.acceptances, history.versions
    query = sa.select(acceptances).join(versions)
    query = query.where(history.siblings(version), versions.c.id < version.id)
    query = query.where(
        acceptances.c.baseline_fingerprint == (baseline.fingerprint if baseline else _NO_BASELINE)
    )
    lasting = [
        Acceptance(row.reason, row.rules, row.accepted_by, msgspec.convert(row.breaches, dict[str, Breach]))
        for row in connection.execute(query.order_by(acceptances.c.id))
    ]
    return lasting + own(connection, history, version.id)


def _fingerprint(
    connection: sa.Connection, history: History, version: Row, baseline: str | None
) -> str | None:
    """Returns None for a baseline that has been deleted, which nothing can be compared with again."""
    if baseline is None:
        return _NO_BASELINE
    row = history.by_label(connection, history.owner_of(version), baseline)
    return None if row is None else str(row.fingerprint)


def _rows(connection: sa.Connection, history: History, version_id: int) -> list[Row]:
    acceptances = history.acceptances
    query = sa.select(acceptances).where(acceptances.c.version_id == version_id)
    return list(connection.execute(query.order_by(acceptances.c.id)))


def _shown(row: Row) -> AcceptedRegression:
    is_lasting = row.breaches is not None and row.baseline_fingerprint is not None
    return AcceptedRegression(row.reason, row.rules, row.accepted_by, row.created_at, is_lasting)
