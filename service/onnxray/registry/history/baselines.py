"""Which version a build is compared with. docs/gating.md gives the rules, for a bundle's versions too."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from onnxray.gate.policy import AUTO, BRANCH_PREFIX, PREVIOUS
from onnxray.registry.bundles.lookup import part_versions, release_of
from onnxray.registry.history import builds
from onnxray.registry.history.builds import Origin, line_of
from onnxray.registry.history.kinds import BUNDLES, MODELS, Condition, History, Row
from onnxray.registry.names import split_address
from onnxray.text.cleaning import clean_text

_USUAL_TRUNKS = ("main", "master")


@dataclass(frozen=True)
class FoundBaseline:
    version: Row | None
    # With no version: true if there just is none yet, false if the policy names one that ought to exist.
    none_yet: bool = True


def find_baseline(connection: sa.Connection, history: History, build: Row, baseline: str) -> FoundBaseline:
    """Returns what a policy's `baseline` means for this build, which is never the build's own version.

    For a part of a bundle, it is the same part of its release's baseline.
    """
    if history is MODELS and (release := release_of(connection, build.version_id)):
        of_release = builds.of_version(connection, BUNDLES, release.id)
        alike = (each for each in of_release if line_of(each) == line_of(build))
        found = Baselines(connection, BUNDLES).find(next(alike, of_release[0]), baseline)
        return same_part(connection, found, release.part)
    return Baselines(connection, history).find(build, baseline)


def same_part(connection: sa.Connection, release: FoundBaseline, part: str) -> FoundBaseline:
    """Returns a part's baseline, given that of its release. A part that is new has none yet."""
    if release.version is None:
        return release
    return FoundBaseline(part_versions(connection, release.version.id).get(part))


def usual_baseline(connection: sa.Connection, version: Row) -> Row | None:
    """Returns the baseline of its last build, by the stored policy of its bundle or model, or else by `auto`.

    For a fix it is the version that it was made from, which may be another model's. Two fixes of one
    version differ by their options, and comparing them says nothing of either.
    """
    if version.derived_from is not None:
        return _source_of(connection, version)
    if release := release_of(connection, version.id):
        baseline = Baselines(connection, BUNDLES).stored(release.bundle_id)
    else:
        baseline = Baselines(connection, MODELS).stored(version.model_id)
    build = builds.of_version(connection, MODELS, version.id)[0]
    return find_baseline(connection, MODELS, build, baseline).version


def _source_of(connection: sa.Connection, fix: Row) -> Row | None:
    """Returns None once the source is deleted, even if its label has been used again."""
    model, label = split_address(fix.derived_from)
    versions = MODELS.versions.c
    owner_id = sa.select(MODELS.owners.c.id).where(MODELS.owners.c.name == model).scalar_subquery()
    is_named = (versions.model_id == owner_id) & (versions.label == label)
    return MODELS.where(connection, is_named & (versions.created_at <= fix.created_at) & MODELS.analysed)


def is_good(columns: sa.ColumnCollection[str, sa.ColumnElement[bool]]) -> Condition:
    """The condition, on the columns of builds, that a branch made the build and that it may be a baseline."""
    return columns.pull_request.is_(None) & ~columns.excluded


def live_baselines(history: History, since: datetime) -> sa.CompoundSelect[tuple[int]]:
    """Selects the ids of the versions that a build may yet be compared with, apart from those that have an alias.

    A build that was pushed after `since` and awaits its verdict still needs the baseline of its own time.
    """
    owner_id, owners, versions = history.owner_id.name, history.owners.c, history.versions.c
    build, later, waiting = (history.builds.alias().c for _ in range(3))
    waits_between = sa.exists().where(
        waiting[owner_id] == build[owner_id],
        waiting.id.between(build.id + 1, later.id - 1),
        waiting.pending,
        waiting.pushed_at > since,
    )
    superseded = sa.exists().where(
        later[owner_id] == build[owner_id],
        (later.branch == build.branch) | (later.branch.is_(None) & build.branch.is_(None)),
        later.id > build.id,
        is_good(later),
        build.is_fix | ~later.is_fix,
        versions.id == later.version_id,
        history.analysed,
        ~waits_between.correlate_except(waiting.id.table),
    )
    named = sa.select(versions.id).join(history.owners).where(owners.policy_baseline == versions.label)
    newest = sa.select(sa.func.max(versions.id)).join(history.owners)
    newest = newest.where(owners.policy_baseline == PREVIOUS, history.analysed).group_by(owners.id)
    unsuperseded = ~superseded.correlate(build.id.table)
    last_good = sa.select(build.version_id).where(is_good(build), unsuperseded)
    return sa.union(*(each.correlate(None) for each in (last_good, named, newest)))


class Baselines:
    """Searches the builds of models, or those of bundles."""

    def __init__(self, connection: sa.Connection, history: History) -> None:
        self._connection = connection
        self._history = history
        self._columns = history.builds.c

    def find(self, build: Row, baseline: str) -> FoundBaseline:
        history, owner_id = self._history, self._history.owner_of(build)
        baseline = clean_text(baseline)
        earlier = self._before(build)
        is_first = self._newest(earlier) is None
        if baseline == PREVIOUS:
            return FoundBaseline(self._version(self._newest(earlier)))
        if baseline.startswith(BRANCH_PREFIX):
            branch = baseline.removeprefix(BRANCH_PREFIX)
            # A misspelt branch must not open the gate, so there has to be some sign that it exists.
            on_branch = self._of(owner_id) & builds.made_by(history, Origin(branch))
            exists = branch == build.base_branch or self._newest(on_branch) is not None
            return FoundBaseline(self._version(self._last_good(branch, earlier)), is_first or exists)
        named = history.by_ref(self._connection, owner_id, baseline)
        if named is None and baseline == AUTO:
            return FoundBaseline(self._version(self.last_good_before(build)))
        if named is not None and named.id >= build.version_id:
            # It has been promoted, or overtaken, since its build. Running that build again changes nothing.
            if recorded := self._recorded(build, baseline, is_first):
                return recorded
            if named.id == build.version_id:
                return FoundBaseline(self._version(self.last_good_before(build)))
        return FoundBaseline(self._if_analysed(named), is_first)

    def last_good_before(self, build: Row) -> Row | None:
        """Returns the build that `auto` means for this one."""
        return self._automatic(self._before(build), build)

    def last_good_of_line(self, build: Row) -> Row | None:
        """Like `last_good_before`, but it may be of the same version, as when a label outlives a commit."""
        return self._automatic(self._earlier(build), build)

    def predecessor(self, owner_id: int, origin: Origin) -> Row | None:
        """Returns the version whose sizes a new upload inherits: the newest in its baseline's line of history."""
        own = self._of(owner_id) & ~self._columns.is_fix
        baseline = self.stored(owner_id)
        names_a_branch = baseline.startswith(BRANCH_PREFIX)
        if names_a_branch and (found := self._last_good(baseline.removeprefix(BRANCH_PREFIX), own)):
            return self._version(found)
        return self._version(self._automatic(own, origin))

    def stored(self, owner_id: int) -> str:
        """Returns the `baseline` of the stored policy, or else `auto`."""
        policy = self._history.stored_policy(self._connection, owner_id)
        return AUTO if policy is None else clean_text(policy.baseline)

    def _of(self, owner_id: int) -> Condition:
        own: Condition = self._columns[self._history.owner_id.name] == owner_id
        return own

    def _before(self, build: Row) -> Condition:
        """The earlier builds of other versions."""
        others: Condition = self._columns.version_id != build.version_id
        return self._earlier(build) & others

    def _earlier(self, build: Row) -> Condition:
        """The earlier builds that are analysed. Only a fix is compared with a fix, which no commit holds."""
        columns, history = self._columns, self._history
        earlier: Condition = self._of(history.owner_of(build)) & (columns.id < build.id) & history.analysed
        return earlier if build.is_fix else earlier & ~columns.is_fix

    def _automatic(self, candidates: Condition, origin: Origin | Row) -> Row | None:
        if (line := line_of(origin)) is not None:
            found = self._last_good(line, candidates)
            if found is not None or origin.pull_request:
                return found
            # A new branch does not hold the change of whichever other branch was built last.
            if found := self._last_good_of_trunk(candidates):
                return found
        return self._newest(candidates & is_good(self._columns))

    def _last_good_of_trunk(self, candidates: Condition) -> Row | None:
        """The trunk is the branch that most pull requests are for, or else one with a trunk's usual name."""
        base_branch = self._columns.base_branch
        query = (
            sa.select(base_branch).join(self._history.versions).where(candidates, base_branch.is_not(None))
        )
        requests = sa.func.count(self._columns.pull_request.distinct())
        query = query.group_by(base_branch).order_by(requests.desc(), base_branch).limit(1)
        trunks = [*self._connection.scalars(query), *_USUAL_TRUNKS]
        return next(filter(None, (self._last_good(trunk, candidates) for trunk in trunks)), None)

    def _last_good(self, branch: str, candidates: Condition) -> Row | None:
        return self._newest(candidates & (self._columns.branch == branch) & is_good(self._columns))

    def _recorded(self, build: Row, baseline: str, is_first: bool) -> FoundBaseline | None:
        """Returns the baseline of the build's recorded verdict, if that was asked for by the same name."""
        history = self._history
        verdict = builds.verdict_of(history, build)
        if verdict is None or (verdict.policy and verdict.policy.baseline != baseline):
            return None
        found = None
        if verdict.baseline is not None:
            found = history.by_label(self._connection, history.owner_of(build), verdict.baseline)
        if verdict.baseline is None or (found is not None and found.id == build.version_id):
            return FoundBaseline(None) if is_first else None
        analysed = self._if_analysed(found)
        return None if analysed is None else FoundBaseline(analysed)

    def _if_analysed(self, version: Row | None) -> Row | None:
        if version is None:
            return None
        history = self._history
        return history.where(self._connection, (history.versions.c.id == version.id) & history.analysed)

    def _version(self, build: Row | None) -> Row | None:
        history = self._history
        return build and history.where(self._connection, history.versions.c.id == build.version_id)

    def _newest(self, condition: Condition) -> Row | None:
        return builds.newest(self._connection, self._history, condition)
