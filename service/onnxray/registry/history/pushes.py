"""Which version a push adds or repeats, and which build it is. The caller has locked the owner."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.registry.errors import Conflict
from onnxray.registry.history import acceptances, aliases, builds
from onnxray.registry.history.builds import Origin
from onnxray.registry.history.kinds import MODELS, History, Row
from onnxray.registry.names import LATEST
from onnxray.report.input_sizes import InputSizes

_LISTED_SIZES = 8


@dataclass(frozen=True, kw_only=True)
class Push:
    """What any upload says about its files."""

    label: str | None = None
    commit: str | None = None
    origin: Origin = field(default_factory=Origin)
    build_url: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    sizes: InputSizes = field(default_factory=InputSizes)
    run: bool = True
    derived_from: str | None = None  # The MODEL@LABEL that a fix made the files from.
    token_pattern: str | None = None  # The models that the uploader may see. None is all.

    def completing(self, version: Row) -> Self:
        """Returns this push with whatever it leaves out taken from the version whose missing data it brings."""
        return replace(
            self,
            commit=self.commit or version.commit,
            build_url=self.build_url or version.build_url,
            tags=version.tags | self.tags,
            sizes=self.sizes or version.sizes,
        )

    def repeats(self, version: Row, fingerprint: str) -> bool:
        """Whether the version has this push's files, and was analysed at any sizes that it gives."""
        return bool(version.fingerprint == fingerprint and (not self.sizes or self.sizes == version.sizes))


@dataclass(frozen=True)
class Handover:
    """The rows that a new version takes over from the one whose label it takes."""

    aliases: Sequence[Row] = ()
    completed: Row | None = None  # The version, if the new one completes it. Only then are the others set.
    builds: Sequence[Row] = ()
    acceptances: Sequence[dict[str, object]] = ()
    verdict: object = None


def hand_over(connection: sa.Connection, history: History, version: Row | None) -> Handover:
    """Reads what is kept of a version that failed or lacks data, which is about to be replaced."""
    if version is None:
        return Handover()
    pointing = aliases.pointing_at(connection, history, version)
    if history.has_failed(connection, version):
        return Handover(pointing)
    return Handover(
        pointing,
        version,
        builds.of_version(connection, history, version.id),
        acceptances.before_completion(connection, history, version.id),
        msgspec.to_builtins(history.recorded_verdict(connection, version.id)),
    )


def find_earlier(
    connection: sa.Connection, history: History, owner: Row, push: Push, fingerprint: str
) -> Row | None:
    """Returns and locks the version that has the push's label. With no label, the one that the push repeats.

    Raises Conflict if the labelled version has the push's files, but its figures at other sizes.
    """
    if push.label:
        labelled = history.by_label(connection, owner.id, push.label, lock=True)
        is_resized = (
            labelled and labelled.fingerprint == fingerprint and not push.repeats(labelled, fingerprint)
        )
        if labelled and is_resized and not history.has_failed(connection, labelled):
            raise _other_sizes(owner, labelled)
        return labelled
    for version in _same_commit(connection, history, owner, push, fingerprint):
        if push.repeats(version, fingerprint) and getattr(version, "derived_from", None) == push.derived_from:
            return history.by_id(connection, version.id, lock=True)
    return None


def next_label(
    connection: sa.Connection, history: History, owner: Row, part_model_ids: Sequence[int] = ()
) -> str:
    """Returns the next number that is no label or alias of the owner, nor of the models of a bundle's parts."""
    number = owner.next_number
    owners = [(history, owner.id), *((MODELS, model_id) for model_id in part_model_ids)]
    while any(kind.by_ref(connection, owner_id, str(number)) for kind, owner_id in owners):
        number += 1
    return str(number)


def add(
    connection: sa.Connection,
    history: History,
    owner: Row,
    push: Push,
    label: str,
    handover: Handover,
    **columns: object,
) -> Row:
    """Stores a new version with these further columns, and its build."""
    if history.by_ref(connection, owner.id, label) is not None:
        raise Conflict("name_taken", f"{label} is an alias of {owner.name}. Give the version another label.")
    time = now(connection)
    origin = push.origin if push.origin.is_known else handover.completed or push.origin
    insert = sa.insert(history.versions).values(
        label=label,
        commit=push.commit,
        branch=origin.branch,
        pull_request=origin.pull_request,
        base_branch=origin.base_branch,
        build_url=push.build_url,
        tags=push.tags,
        created_at=time,
        **{history.owner_id.name: owner.id} | columns,
    )
    version = connection.execute(insert.returning(history.versions)).one()
    for alias in handover.aliases:
        connection.execute(sa.insert(history.aliases).values({**alias._mapping, "version_id": version.id}))
    if handover.completed is None:
        _add_build(connection, history, owner, version, push, excluded=False)
    else:
        _take_over(connection, history, version, push, handover)
        repeat(connection, history, owner, version, push)
    # Automatic labels go on after the highest number. A commit that is all digits does not count.
    is_commit = len(label) > 6 and (push.commit or "").startswith(label)
    number = int(label) if label.isdigit() and len(label) <= 15 and not is_commit else 0
    next_number = max(owner.next_number, number + 1)
    history.update_owner(connection, owner.id, next_number=next_number, updated_at=time)
    return version


def repeat(connection: sa.Connection, history: History, owner: Row, version: Row, push: Push) -> None:
    """Notes that the version's files were pushed again: by one of its builds run again, or by a new one."""
    origin, earlier = push.origin, builds.of_version(connection, history, version.id)
    if same := _same_build(connection, history, earlier, push):
        attended = {"pending": True, "unattended_for": None} if origin.gated else {}
        builds.update(connection, history, same.id, pushed_at=now(connection), **attended)
    else:
        _add_build(connection, history, owner, version, push, excluded=earlier[0].excluded)
    if (
        origin.branch
        and not origin.pull_request
        and (version.pull_request or origin.branch != version.branch)
    ):
        history.note_pushed_again(connection, version.id, origin.branch)
        history.update_version(connection, version.id, pushed_to=origin.branch)


def _other_sizes(owner: Row, version: Row) -> Conflict:
    sizes = version.sizes.describe(_LISTED_SIZES) or "assumed sizes"
    return Conflict(
        "version_exists",
        f"{owner.name}@{version.label} has these files, with its figures at {sizes}. For other sizes, use "
        "another label or a scenario of the policy. To replace its figures, reanalyze it.",
    )


def label_taken(
    owner: Row, version: Row, advice: str = "Use another label, or delete that version."
) -> Conflict:
    return Conflict(
        "version_exists",
        f"{owner.name}@{version.label} exists with other bytes, and a version never changes. {advice}",
    )


def _add_build(
    connection: sa.Connection, history: History, owner: Row, version: Row, push: Push, *, excluded: bool
) -> None:
    """A build that has a verdict to come is no baseline until that passes."""
    pending = push.origin.gated or owner.policy is not None
    builds.add(
        connection,
        history,
        version,
        push.origin,
        commit=push.commit,
        is_fix=push.derived_from is not None,
        pending=pending,
        excluded=pending or excluded,
        unattended_for=_models_seen(push) if pending and not push.origin.gated else None,
    )


def _take_over(connection: sa.Connection, history: History, version: Row, push: Push, old: Handover) -> None:
    """Gives a completed version its records. A verdict that did not see the data must be given again."""
    own = {"version_id": version.id}
    again = {"pending": True, "excluded": True, "unattended_for": _models_seen(push)}
    for build in old.builds:
        row = {**build._mapping, **own, **(again if build.verdict else {})}
        connection.execute(sa.insert(history.builds).values(row))
    for acceptance in old.acceptances:
        connection.execute(sa.insert(history.acceptances).values(acceptance | own))
    if old.completed is not None and old.verdict is not None:
        connection.execute(sa.insert(history.verdicts).values(verdict=old.verdict, **own))
        history.update_version(connection, version.id, passed=old.completed.passed)


def _models_seen(push: Push) -> str:
    return push.token_pattern or builds.ALL_MODELS


def _same_build(connection: sa.Connection, history: History, earlier: list[Row], push: Push) -> Row | None:
    """Returns the one of a version's builds that this push runs again. A revert or a merge is a new build."""
    origin = push.origin
    alike = [
        build
        for build in earlier
        if (build.branch, build.pull_request, build.base_branch)
        == (origin.branch, origin.pull_request, origin.base_branch)
    ]
    if not alike:
        return None if origin.is_known else earlier[0]
    if push.commit:
        return next((build for build in alike if build.commit == push.commit), None)
    # With no commit to tell by, a gated push of an overtaken version is a revert. Any other only brings files.
    later = history.siblings(alike[0]) & builds.made_by(history, origin) & (history.builds.c.id > alike[0].id)
    return None if origin.gated and builds.newest(connection, history, later) else alike[0]


def _same_commit(
    connection: sa.Connection, history: History, owner: Row, push: Push, fingerprint: str
) -> list[Row]:
    """Returns the versions that a push with no label would repeat, if their files and sizes are the same."""
    origin, columns, found = push.origin, history.builds.c, []
    if origin.gated and push.commit:
        # Else running an old build again would make its model the branch's newest.
        built = sa.select(columns.version_id).where(
            columns[history.owner_id.name] == owner.id,
            builds.made_by(history, origin),
            columns.commit == push.commit,
        )
        same = history.versions.c.id.in_(built), history.versions.c.fingerprint == fingerprint
        query = sa.select(history.versions).where(*same).order_by(history.versions.c.id.desc())
        found = list(connection.execute(query))
    latest = history.by_ref(connection, owner.id, LATEST)
    if latest is None or latest.commit != push.commit:
        return found
    # A pull request has another baseline than the branch that it comes from, so each gets its own version.
    if origin.pull_request:
        is_same = latest.pull_request == origin.pull_request
    else:
        is_same = not (latest.base_branch and origin.branch) or latest.base_branch == origin.branch
    return [*found, latest] if is_same else found
