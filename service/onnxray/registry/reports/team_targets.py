"""A team's own targets. team_verdicts.py keeps what they make of each report."""

import logging
from typing import Any

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import Lock, lock
from onnxray.db.tables import bundles, models, target_verdicts, targets, versions
from onnxray.registry.access import Access
from onnxray.registry.core import Registry
from onnxray.registry.errors import Conflict, Invalid, NotFound
from onnxray.registry.reports import parts
from onnxray.registry.reports.parts import SectionTooLarge
from onnxray.registry.revisions import Expectation, require_expected, revision_of
from onnxray.report import Report
from onnxray.report.base import Record
from onnxray.report.compatibility import Compatibility
from onnxray.targets import Target, TargetError, builtin_targets, check_targets, parse_target, read_definition
from onnxray.text.suggestions import suggestion
from onnxray.text.units import first_few

_log = logging.getLogger(__name__)


class TeamVerdict(Record):
    """One of the team's targets, and its verdict on one report if that has been computed."""

    id: int
    name: str
    definition: dict[str, Any]  # Empty for a built-in target.
    verdict: Compatibility | None


def all_targets(registry: Registry) -> list[Target]:
    """The built-in ones, then the team's own."""
    with registry.database.read() as connection:
        rows = connection.execute(sa.select(targets).order_by(targets.c.name)).all()
    return [*builtin_targets().values(), *(parse_target(row.definition, row.name) for row in rows)]


def target_ids(registry: Registry) -> list[str]:
    with registry.database.read() as connection:
        return [*builtin_targets(), *connection.scalars(sa.select(targets.c.name))]


def find_target(registry: Registry, name: str) -> Target:
    if name in builtin_targets():
        return builtin_targets()[name]
    return parse_target(find_definition(registry, name), name)


def find_definition(registry: Registry, name: str) -> dict[str, Any]:
    """Returns the fields that the team gave for one of its targets, without those that it inherits."""
    with registry.database.read() as connection:
        definition: dict[str, Any] | None = connection.scalar(
            sa.select(targets.c.definition).where(targets.c.name == name)
        )
    if definition is None:
        advice = suggestion(name, target_ids(registry))
        raise NotFound("target_not_found", f"There is no target {name[:200]!r}.{advice}")
    return definition


def put_target(
    registry: Registry, access: Access, name: str, text: bytes, is_expected: Expectation
) -> tuple[Target, str, bool]:
    """Returns the target, its revision, and whether it is new."""
    access.require_all_models()
    _refuse_built_in(name)
    try:
        definition = read_definition(text)
        definition.pop("built_in", None)  # So that what GET gives can be PUT back.
        target = parse_target(definition, name)
    except TargetError as error:
        raise Invalid("invalid_target", str(error)) from error
    with registry.database.write() as connection:
        lock(connection, Lock.TARGETS)
        before = _expected_definition(connection, name, is_expected)
        if before != definition:
            connection.execute(sa.delete(targets).where(targets.c.name == name))
            insert = sa.insert(targets).values(name=name, definition=definition).returning(targets.c.id)
            pairs = sa.select(versions.c.id, sa.literal(connection.scalar(insert), sa.BigInteger))
            pairs = pairs.where(versions.c.analysed_at.is_not(None)).with_for_update(
                read=True, key_share=True
            )
            connection.execute(sa.insert(target_verdicts).from_select(["version_id", "target_id"], pairs))
    return target, revision_of(definition), before is None


def delete_target(registry: Registry, access: Access, name: str, is_expected: Expectation) -> None:
    access.require_all_models()
    _refuse_built_in(name)
    find_target(registry, name)
    with registry.database.write() as connection:
        lock(connection, Lock.TARGETS)
        _expected_definition(connection, name, is_expected)
        if users := _models_that_require(connection, name):
            listed = first_few(users, 10)
            raise Conflict("target_in_use", f"{name} is in the policy of {listed}. Remove it there first.")
        connection.execute(sa.delete(targets).where(targets.c.name == name))


def _expected_definition(connection: sa.Connection, name: str, is_expected: Expectation) -> object:
    """Returns the stored definition, or None. Raises Changed unless that is what the caller expects."""
    stored = connection.scalar(sa.select(targets.c.definition).where(targets.c.name == name))
    require_expected(is_expected, None if stored is None else revision_of(stored), "target", name)
    return stored


def _models_that_require(connection: sa.Connection, target: str) -> list[str]:
    """Returns the names of the models and bundles whose stored policies list the target."""
    names = []
    for table in (models, bundles):
        with_policy = sa.select(*table.c["name", "policy"]).where(table.c.policy.is_not(None))
        for name, policy in connection.execute(with_policy.order_by(table.c.name)):
            sections = [policy, *policy.get("parts", {}).values()]
            if any(each["target"] == target for section in sections for each in section.get("targets", ())):
                names.append(name)
    return names


def verdict_rows(connection: sa.Connection, version_id: int) -> list[TeamVerdict]:
    """Returns a row for each of the team's targets, in the order of their names."""
    query = sa.select(*target_verdicts.c["id", "body"], *targets.c["name", "definition"]).join(targets)
    found = []
    for row in connection.execute(query.where(target_verdicts.c.version_id == version_id)):
        verdict = row.body and msgspec.json.decode(parts.expand(row.body), type=Compatibility)
        found.append(TeamVerdict(row.id, row.name, row.definition, verdict))
    return sorted(found, key=lambda row: row.name)


def judge(report: Report, row: TeamVerdict) -> Compatibility:
    target = parse_target(row.definition, row.name) if row.definition else builtin_targets()[row.name]
    try:
        return check_targets(report, [target])[0]
    except SectionTooLarge:
        raise
    except Exception:  # One pair that trips the engine must not hide a version, or hold up all older ones.
        _log.exception("The target %s could not be checked", target.id)
        message = "This target could not be checked, through a fault in onnxray. The service's log has more."
        return Compatibility(
            target.id, "unknown", "documented", None, None, None, [], target.title, message=message
        )


def _refuse_built_in(name: str) -> None:
    if name in builtin_targets():
        raise Conflict("built_in_target", f"{name} is built in. Give yours another id, and extend {name}.")
