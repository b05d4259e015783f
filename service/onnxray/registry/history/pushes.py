"""Where a push comes from, and which version it adds to the history or repeats. The caller has locked the owner.

One version can be pushed by several builds: a pull request's, then its base branch's after a fast-forward merge.
It is judged as the last of them. It is *barred* from being a branch's baseline while a branch's build of it has
failed or still awaits its verdict.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.gate import Verdict
from onnxray.registry.errors import Conflict
from onnxray.registry.history.kinds import MODELS, Condition, History, Row
from onnxray.registry.names import LATEST
from onnxray.report.input_sizes import InputSizes


@dataclass(frozen=True)
class Origin:
    branch: str | None = None
    pull_request: str | None = None
    base_branch: str | None = None
    gated: bool = False  # The build will have a verdict recorded.

    @property
    def line(self) -> str | None:
        """The branch whose history it continues."""
        return self.base_branch if self.pull_request else self.branch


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

    def completing(self, version: Row) -> Self:
        """Returns this push with whatever it leaves out taken from the version whose missing data it brings."""
        origin = self.origin
        if not (origin.branch or origin.pull_request):
            origin = replace(last_origin(version), gated=origin.gated or bool(version.barred))
        return replace(
            self,
            origin=origin,
            commit=self.commit or version.commit,
            build_url=self.build_url or version.build_url,
            tags=version.tags | self.tags,
            sizes=self.sizes or version.sizes,
        )


def last_origin(version: Row) -> Origin:
    if version.last_origin is not None:
        return Origin(**version.last_origin)
    return Origin(version.branch, version.pull_request, version.base_branch)


def later_branch(version: Row, origin: Origin) -> str | None:
    """Returns the branch that pushes a version again, unless that very branch pushed it first."""
    is_new = version.pull_request or origin.branch != version.branch
    return origin.branch if is_new and not origin.pull_request else None


def find_earlier(
    connection: sa.Connection, history: History, owner: Row, push: Push, fingerprint: str
) -> Row | None:
    """Returns and locks the version that has the push's label. With no label, the one that the push repeats."""
    if push.label:
        return history.by_label(connection, owner.id, push.label, lock=True)
    same = _same_build(connection, history, owner, push, fingerprint)
    if same is None or same.fingerprint != fingerprint:
        return None
    return history.by_id(connection, same.id, lock=True)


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
    aliases: Sequence[Row],
    **columns: object,
) -> Row:
    """Stores a new version with these further columns. `aliases` are those of a version that it replaces."""
    if history.by_ref(connection, owner.id, label) is not None:
        raise Conflict("name_taken", f"{label} is an alias of {owner.name}. Give the version another label.")
    time, origin = now(connection), push.origin
    insert = sa.insert(history.versions).values(
        label=label,
        commit=push.commit,
        branch=origin.branch,
        pull_request=origin.pull_request,
        base_branch=origin.base_branch,
        barred=origin.gated,
        build_url=push.build_url,
        tags=push.tags,
        created_at=time,
        **{history.owner_id.name: owner.id} | columns,
    )
    version = connection.execute(insert.returning(history.versions)).one()
    for alias in aliases:
        connection.execute(sa.insert(history.aliases).values({**alias._mapping, "version_id": version.id}))
    # Automatic labels go on after the highest number. A commit that is all digits does not count.
    is_commit = len(label) > 6 and (push.commit or "").startswith(label)
    number = int(label) if label.isdigit() and len(label) <= 15 and not is_commit else 0
    next_number = max(owner.next_number, number + 1)
    history.update_owner(connection, owner.id, next_number=next_number, updated_at=time)
    return version


def repeat(connection: sa.Connection, history: History, version: Row, origin: Origin) -> None:
    """Notes that a build has pushed this version's files again."""
    if not (origin.branch or origin.pull_request):
        return
    values: dict[str, object] = {"last_origin": asdict(origin)}
    if branch := later_branch(version, origin):
        history.note_pushed_again(connection, version.id, branch)
        values["pushed_to"] = branch
        if version.pushed_to is None:
            values["merged_at"] = now(connection)
        if origin.gated and not _is_on_a_branch(version):
            values["barred"] = True
    history.update_version(connection, version.id, **values)


def note_verdict(connection: sa.Connection, history: History, version: Row, verdict: Verdict) -> None:
    """Notes whether the version's build passed, and so whether it may be a baseline."""
    values = {"passed": verdict.passed if verdict.results else None}
    # A pull request from a branch does not decide whether that branch's build was good.
    if not (last_origin(version).pull_request and _is_on_a_branch(version)):
        values["barred"] = not verdict.passed
    history.update_version(connection, version.id, **values)


def label_taken(
    owner: Row, version: Row, advice: str = "Use another label, or delete that version."
) -> Conflict:
    return Conflict(
        "version_exists",
        f"{owner.name}@{version.label} exists with other bytes, and a version never changes. {advice}",
    )


def _same_build(
    connection: sa.Connection, history: History, owner: Row, push: Push, fingerprint: str
) -> Row | None:
    """Returns the version that a push with no label would repeat, if their files are the same."""
    origin, columns = push.origin, history.versions.c
    if origin.gated and push.commit:
        # Else running an old build again would make its model the branch's newest.
        same: Condition = (columns.branch == origin.branch) & (columns.pull_request == origin.pull_request)
        if origin.branch and not origin.pull_request:
            same = history.is_from(origin.branch)
        same &= (columns.commit == push.commit) & (columns.fingerprint == fingerprint)
        if first_run := history.newest(connection, same & (history.owner_id == owner.id)):
            return first_run
    latest = history.by_ref(connection, owner.id, LATEST)
    if latest is None or latest.commit != push.commit:
        return None
    # A pull request has another baseline than the branch that it comes from, so each needs its own version.
    if origin.pull_request:
        return latest if latest.pull_request == origin.pull_request else None
    if latest.base_branch and origin.branch:
        return latest if latest.base_branch == origin.branch else None
    return latest


def _is_on_a_branch(version: Row) -> bool:
    return version.pull_request is None or version.pushed_to is not None
