"""The two kinds of history, and how a name leads to its row. An owner outside the token's pattern is absent."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import msgspec
import sqlalchemy as sa

from onnxray.db import tables
from onnxray.db.engine import now, upsert
from onnxray.gate import Policy, Verdict, parse_policy
from onnxray.gate.bundles.checking import BundleVerdict
from onnxray.gate.bundles.policy import BundlePolicy, parse_bundle_policy
from onnxray.gate.rule_names import check_bundle_rule_name, check_rule_name
from onnxray.registry import names, search
from onnxray.registry.access import Access
from onnxray.registry.errors import NotFound, deleted
from onnxray.report.input_sizes import InputSizes

Row = sa.Row[Any]
Condition = sa.ColumnElement[bool]


@dataclass(frozen=True)
class History:
    """The tables and types of models, or those of bundles."""

    noun: str
    owners: sa.Table
    versions: sa.Table
    aliases: sa.Table
    builds: sa.Table
    verdicts: sa.Table
    acceptances: sa.Table
    new_owner: dict[str, object]  # First values of the columns that only this kind of owner has.
    visible: Callable[[Access], Condition]  # On `owners`.
    require_visible: Callable[[Access, str], None]
    analysed: Condition  # The version has all its reports.
    failed: Condition  # An analysis of the version has failed.
    pushed_again: Callable[[str], sa.Select[Any]]  # The ids of the versions that a branch pushed again.
    note_pushed_again: Callable[[sa.Connection, int, str], None]
    policy_type: type[Policy]
    verdict_type: type[Verdict]
    parse_policy: Callable[[bytes, Collection[str]], Policy]
    check_rule_name: Callable[[str], None]

    @property
    def owner_id(self) -> sa.ColumnElement[int]:
        """The column of `versions` that refers to `owners`."""
        return self.versions.c[f"{self.noun}_id"]

    def owner_of(self, version: Row) -> int:
        return int(getattr(version, self.owner_id.name))

    def check_names(self, access: Access, name: str, label: str | None = None) -> None:
        """Raises a Refusal unless the caller may create an owner and a version with these names."""
        names.check_model_name(name, f"A {self.noun}'s name")
        self.require_visible(access, name)
        if label is not None:
            names.check_label(label)

    def find_owner(self, connection: sa.Connection, access: Access, name: str, *, lock: bool = False) -> Row:
        """Returns the model or bundle. Changes to its versions and aliases take turns by locking this row.

        The lock leaves the row's key free. A worker that holds a version and updates it twice makes PostgreSQL check
        the version's foreign key, and that must not wait for someone who holds the model and waits for the version.
        A bundle is locked before the models of its parts.
        """
        query = sa.select(self.owners).where(self.owners.c.name == name, self.visible(access))
        row = connection.execute(query.with_for_update(key_share=True) if lock else query).first()
        if row is None:
            raise NotFound(
                f"{self.noun}_not_found",
                f"There is no {self.noun} {name[:200]!r}. Its first upload creates it.",
            )
        return row

    def lock_or_create_owner(self, connection: sa.Connection, name: str) -> Row:
        time = now(connection)
        insert = upsert(connection, self.owners).values(
            name=name, next_number=1, created_at=time, updated_at=time, **self.new_owner
        )
        # It changes nothing, and names no key, so that it takes the same lock as `find_owner`.
        unchanged = {"next_number": self.owners.c.next_number}
        locking = insert.on_conflict_do_update(index_elements=["name"], set_=unchanged)
        return connection.execute(locking.returning(self.owners)).one()

    def locate(
        self, connection: sa.Connection, access: Access, name: str, ref: str, *, lock: bool = False
    ) -> Row:
        """Returns the version NAME@REF, or raises NotFound. `lock` locks its owner, and then the version."""
        row = self.by_ref(connection, self.find_owner(connection, access, name, lock=lock).id, ref, lock=lock)
        if row is None:
            raise NotFound(
                "version_not_found",
                f"{name} has no version {ref[:200]!r}. Give a version's label, an alias, or {names.LATEST}.",
            )
        return row

    def by_ref(self, connection: sa.Connection, owner_id: int, ref: str, *, lock: bool = False) -> Row | None:
        """Returns the version that a label, an alias or "latest" names."""
        if ref == names.LATEST:
            return self.where(connection, self.versions.c.id == self.latest_id(owner_id), lock=lock)
        aliases = self.aliases.c
        aliased = sa.select(aliases.version_id).where(
            aliases[self.owner_id.name] == owner_id, aliases.name == ref
        )
        return self.by_label(connection, owner_id, ref, lock=lock) or self.where(
            connection, self.versions.c.id == aliased.scalar_subquery(), lock=lock
        )

    def by_label(
        self, connection: sa.Connection, owner_id: int, label: str, *, lock: bool = False
    ) -> Row | None:
        labelled = (self.owner_id == owner_id) & (self.versions.c.label == label)
        return self.where(connection, labelled, lock=lock)

    def by_id(self, connection: sa.Connection, version_id: int, *, lock: bool = False) -> Row:
        row = self.where(connection, self.versions.c.id == version_id, lock=lock)
        if row is None:
            raise deleted()
        return row

    def where(self, connection: sa.Connection, condition: Condition, *, lock: bool = False) -> Row | None:
        query = sa.select(self.versions).where(condition)
        return connection.execute(query.with_for_update() if lock else query).first()

    def latest_id(self, owner_id: int | sa.ColumnElement[int]) -> sa.ScalarSelect[int]:
        newer = self.versions.alias().c
        owner = newer[self.owner_id.name]
        # Ordering by both columns keeps the planner on their index, and off a walk down every owner's versions.
        query = sa.select(newer.id).where(owner.between(owner_id, owner_id))
        return query.order_by(owner.desc(), newer.id.desc()).limit(1).scalar_subquery()

    def has_failed(self, connection: sa.Connection, version: Row) -> bool:
        return self.where(connection, (self.versions.c.id == version.id) & self.failed) is not None

    def stored_policy(self, connection: sa.Connection, owner_id: int) -> Policy | None:
        stored = connection.scalar(sa.select(self.owners.c.policy).where(self.owners.c.id == owner_id))
        return None if stored is None else msgspec.convert(stored, self.policy_type)

    def recorded_verdict(self, connection: sa.Connection, version_id: int) -> Verdict | None:
        columns = self.verdicts.c
        stored = connection.scalar(sa.select(columns.verdict).where(columns.version_id == version_id))
        return None if stored is None else msgspec.convert(stored, self.verdict_type)

    def update_owner(self, connection: sa.Connection, owner_id: int, **values: Any) -> None:
        connection.execute(sa.update(self.owners).where(self.owners.c.id == owner_id).values(values))

    def update_version(self, connection: sa.Connection, version_id: int, **values: Any) -> None:
        connection.execute(sa.update(self.versions).where(self.versions.c.id == version_id).values(values))

    def siblings(self, version: Row) -> Condition:
        """The condition that a version has the same owner as this one."""
        return self.owner_id == self.owner_of(version)


def _note_version_pushed_again(connection: sa.Connection, version_id: int, branch: str) -> None:
    search.add_terms(connection, version_id, {search.later_branch_term(branch), *search.prefix_terms(branch)})


def _releases_pushed_again(branch: str) -> sa.Select[Any]:
    found = tables.release_branches.c
    return sa.select(found.version_id).where(found.branch == branch)


def _note_release_pushed_again(connection: sa.Connection, release_id: int, branch: str) -> None:
    insert = upsert(connection, tables.release_branches).values(version_id=release_id, branch=branch)
    connection.execute(insert.on_conflict_do_nothing())


def _any_part(condition: Condition) -> Condition:
    parts = tables.release_parts.c
    return sa.exists().where(
        parts.release_id == tables.releases.c.id, parts.version_id == tables.versions.c.id, condition
    )


MODELS = History(
    noun="model",
    owners=tables.models,
    versions=tables.versions,
    aliases=tables.aliases,
    builds=tables.builds,
    verdicts=tables.recorded_verdicts,
    acceptances=tables.acceptances,
    new_owner={"version_count": 0, "sizes": InputSizes()},
    visible=Access.visible,
    require_visible=Access.require_model,
    analysed=tables.versions.c.analysed_at.is_not(None),
    failed=tables.versions.c.outcome == "failed",
    pushed_again=search.pushed_again,
    note_pushed_again=_note_version_pushed_again,
    policy_type=Policy,
    verdict_type=Verdict,
    parse_policy=parse_policy,
    check_rule_name=check_rule_name,
)

BUNDLES = History(
    noun="bundle",
    owners=tables.bundles,
    versions=tables.releases,
    aliases=tables.release_aliases,
    builds=tables.release_builds,
    verdicts=tables.release_verdicts,
    acceptances=tables.release_acceptances,
    new_owner={},
    visible=Access.visible_bundles,
    require_visible=Access.require_bundle,
    analysed=~_any_part(~MODELS.analysed),
    failed=_any_part(MODELS.failed),
    pushed_again=_releases_pushed_again,
    note_pushed_again=_note_release_pushed_again,
    policy_type=BundlePolicy,
    verdict_type=BundleVerdict,
    parse_policy=parse_bundle_policy,
    check_rule_name=check_bundle_rule_name,
)
