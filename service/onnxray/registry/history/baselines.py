"""Which version a version is compared with. docs/gating.md gives the rules, for a bundle's versions too."""

from dataclasses import dataclass

import sqlalchemy as sa

from onnxray.gate.policy import AUTO, BRANCH_PREFIX, PREVIOUS
from onnxray.registry.bundles.lookup import part_versions, release_of
from onnxray.registry.history.kinds import BUNDLES, MODELS, Condition, History, Row
from onnxray.registry.history.pushes import Origin, last_origin, later_branch
from onnxray.text.cleaning import clean_text


@dataclass(frozen=True)
class FoundBaseline:
    version: Row | None
    # With no version: true if there just is none yet, false if the policy names one that ought to exist.
    none_yet: bool = True


def find_baseline(connection: sa.Connection, history: History, version: Row, baseline: str) -> FoundBaseline:
    """Returns what a policy's `baseline` means for this version, which is never the version itself.

    For a part of a bundle, it is the same part of its release's baseline.
    """
    if history is MODELS and (release := release_of(connection, version.id)):
        return same_part(connection, Baselines(connection, BUNDLES).find(release, baseline), release.part)
    return Baselines(connection, history).find(version, baseline)


def same_part(connection: sa.Connection, release: FoundBaseline, part: str) -> FoundBaseline:
    """Returns a part's baseline, given that of its release. A part that is new has none yet."""
    if release.version is None:
        return release
    return FoundBaseline(part_versions(connection, release.version.id).get(part))


def usual_baseline(connection: sa.Connection, version: Row) -> Row | None:
    """Returns the baseline by the stored policy of its bundle or model, or else by `auto`."""
    if release := release_of(connection, version.id):
        baseline = Baselines(connection, BUNDLES).stored(release.bundle_id)
    else:
        baseline = Baselines(connection, MODELS).stored(version.model_id)
    return find_baseline(connection, MODELS, version, baseline).version


class Baselines:
    """Searches the versions of models, or those of bundles."""

    def __init__(self, connection: sa.Connection, history: History) -> None:
        self._connection = connection
        self._history = history
        self._columns = history.versions.c
        self._not_barred = self._columns.barred.is_not(True)

    def find(self, version: Row, baseline: str) -> FoundBaseline:
        history = self._history
        baseline = clean_text(baseline)
        origin = last_origin(version)
        earlier = history.siblings(version) & (self._columns.id < version.id) & history.analysed
        is_first = self._newest(earlier) is None
        if baseline == PREVIOUS:
            return FoundBaseline(self._newest(earlier))
        if baseline.startswith(BRANCH_PREFIX):
            branch = baseline.removeprefix(BRANCH_PREFIX)
            found = self._last_good(branch, self._earlier_on(branch, version))
            # A misspelt branch must not open the gate, so there has to be some sign that it exists.
            on_branch = history.siblings(version) & history.is_from(branch)
            exists = branch == origin.base_branch or self._newest(on_branch) is not None
            return FoundBaseline(found, is_first or exists)
        on_its_line = earlier if origin.line is None else self._earlier_on(origin.line, version)
        named = history.by_ref(self._connection, history.owner_of(version), baseline)
        if named is None and baseline == AUTO:
            return FoundBaseline(self._automatic(on_its_line, origin))
        if named is not None and named.id >= version.id:
            # It has been promoted, or overtaken, since its build. Running that build again changes nothing.
            if recorded := self._recorded(version, baseline, is_first):
                return recorded
            if named.id == version.id:
                return FoundBaseline(self._automatic(on_its_line, origin))
        return FoundBaseline(self._if_analysed(named), is_first)

    def predecessor(self, owner_id: int, origin: Origin) -> Row | None:
        """Returns the version whose sizes a new upload inherits: the newest in its baseline's line of history."""
        own = self._history.owner_id == owner_id
        baseline = self.stored(owner_id)
        names_a_branch = baseline.startswith(BRANCH_PREFIX)
        if names_a_branch and (found := self._last_good(baseline.removeprefix(BRANCH_PREFIX), own)):
            return found
        return self._automatic(own, origin)

    def stored(self, owner_id: int) -> str:
        """Returns the `baseline` of the stored policy, or else `auto`."""
        policy = self._history.stored_policy(self._connection, owner_id)
        return AUTO if policy is None else clean_text(policy.baseline)

    def _automatic(self, candidates: Condition, origin: Origin) -> Row | None:
        if origin.line is not None:
            found = self._last_good(origin.line, candidates)
            if found is not None or origin.pull_request:
                return found
        pushed_by_a_branch = self._columns.pull_request.is_(None) | self._columns.pushed_to.is_not(None)
        return self._newest(candidates & self._not_barred & pushed_by_a_branch)

    def _earlier_on(self, branch: str, version: Row) -> Condition:
        """The analysed versions that came before this one. One that was merged counts from its merge."""
        columns, origin = self._columns, last_origin(version)
        others = self._history.siblings(version) & self._history.analysed
        if origin.pull_request:
            return sa.and_(others, columns.id < version.id)
        if version.merged_at is not None and later_branch(version, origin):
            moment, made = version.merged_at, (columns.created_at <= version.merged_at)
        else:
            moment, made = version.created_at, columns.id < version.id
        merged = columns.merged_at.is_(None) | (columns.merged_at <= moment) | self._history.began_on(branch)
        return sa.and_(others, columns.id != version.id, made, merged)

    def _last_good(self, branch: str, candidates: Condition) -> Row | None:
        """Returns the version that the branch took last: its newest, or an older one that it merged after that."""
        candidates &= self._history.is_from(branch) & self._not_barred
        newest = self._newest(candidates)
        if newest is None:
            return None
        merged_since = ~self._history.began_on(branch) & (self._columns.merged_at > newest.created_at)
        return self._newest(candidates & merged_since, by="merged_at") or newest

    def _recorded(self, version: Row, baseline: str, is_first: bool) -> FoundBaseline | None:
        """Returns the baseline of the version's recorded verdict, if that was asked for by the same name."""
        history = self._history
        verdict = history.recorded_verdict(self._connection, version.id)
        if verdict is None or (verdict.policy and verdict.policy.baseline != baseline):
            return None
        if verdict.baseline is None or verdict.baseline == version.label:
            return FoundBaseline(None) if is_first else None
        found = history.by_label(self._connection, history.owner_of(version), verdict.baseline)
        analysed = self._if_analysed(found)
        return None if analysed is None else FoundBaseline(analysed)

    def _if_analysed(self, version: Row | None) -> Row | None:
        if version is None:
            return None
        return self._newest((self._columns.id == version.id) & self._history.analysed)

    def _newest(self, condition: Condition, by: str = "id") -> Row | None:
        return self._history.newest(self._connection, condition, by)
