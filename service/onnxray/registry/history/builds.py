"""The builds of a version. The order of builds, and not of versions, is the history of a branch.

One version can have several: a pull request's, its source branch's, its base branch's after a fast-forward merge,
and that of a revert. Each has its own baseline and its own verdict.
"""

from dataclasses import dataclass
from typing import Any

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.gate import Verdict
from onnxray.registry.errors import Conflict, NotFound, deleted
from onnxray.registry.history.kinds import Condition, History, Row

ALL_MODELS = "*"


@dataclass(frozen=True)
class Origin:
    branch: str | None = None
    pull_request: str | None = None
    base_branch: str | None = None
    gated: bool = False  # The build will have its verdict recorded.

    @property
    def is_known(self) -> bool:
        return bool(self.branch or self.pull_request)


def line_of(build: Origin | Row) -> str | None:
    """Returns the branch whose history the build continues."""
    return build.base_branch if build.pull_request else build.branch


def made_by(history: History, origin: Origin) -> Condition:
    """The condition that a build is the pull request's, or else the branch's own."""
    columns = history.builds.c
    if origin.pull_request:
        return columns.pull_request == origin.pull_request
    return columns.pull_request.is_(None) & (columns.branch == origin.branch)


def of_version(connection: sa.Connection, history: History, version_id: int) -> list[Row]:
    """Returns the version's builds, the one that pushed it last first."""
    columns = history.builds.c
    query = sa.select(history.builds).where(columns.version_id == version_id)
    if found := list(connection.execute(query.order_by(columns.pushed_at.desc(), columns.id.desc()))):
        return found
    raise deleted()


def by_id(connection: sa.Connection, history: History, build_id: int) -> Row:
    if build := newest(connection, history, history.builds.c.id == build_id):
        return build
    raise deleted()


def newest(connection: sa.Connection, history: History, condition: Condition) -> Row | None:
    """The condition may also be on the build's version."""
    query = sa.select(history.builds).join(history.versions).where(condition)
    return connection.execute(query.order_by(history.builds.c.id.desc()).limit(1)).first()


def choose(builds: list[Row], origin: Origin) -> Row:
    """Returns the build that a request names by its pull request or branch, or else the last one."""
    for build in builds:
        same_branch = origin.pull_request or build.branch == origin.branch
        if not origin.is_known or (build.pull_request == origin.pull_request and same_branch):
            return build
    named = f"pull request {origin.pull_request}" if origin.pull_request else f"branch {origin.branch}"
    raise NotFound("build_not_found", f"The {named} has not pushed this version.")


def refuse_if_ambiguous(builds: list[Row]) -> None:
    """Raises Conflict if builds with different baselines await their verdicts, so that either may be asking."""
    if len({line_of(build) for build in builds if build.pending and build.unattended_for is None}) > 1:
        raise Conflict(
            "build_ambiguous",
            "Several builds with different baselines have pushed this version. "
            "Say which this is, by the `branch` and `pull_request` of its upload.",
        )


def verdict_of(history: History, build: Row) -> Verdict | None:
    return None if build.verdict is None else msgspec.convert(build.verdict, history.verdict_type)


def update(connection: sa.Connection, history: History, build_id: int, **values: Any) -> None:
    connection.execute(sa.update(history.builds).where(history.builds.c.id == build_id).values(values))


def add(connection: sa.Connection, history: History, version: Row, origin: Origin, **columns: object) -> None:
    values = {
        history.owner_id.name: history.owner_of(version),
        "version_id": version.id,
        "branch": origin.branch,
        "pull_request": origin.pull_request,
        "base_branch": origin.base_branch,
        "pushed_at": now(connection),
    }
    connection.execute(sa.insert(history.builds).values(values | columns))
