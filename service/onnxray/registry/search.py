"""Find versions by what they contain and where they came from, from indexes alone."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import sqlalchemy as sa
import xxhash

from onnxray.db.engine import upsert
from onnxray.db.tables import jobs, models, search_terms, target_verdicts, targets, versions
from onnxray.registry.access import Access
from onnxray.registry.errors import Invalid
from onnxray.registry.jobs.records import ANALYSIS
from onnxray.registry.records import AnalysisStatus, Page, Window
from onnxray.report import Report
from onnxray.report.compatibility import TargetVerdict
from onnxray.report.runs import RUN_FINDING_SEVERITIES
from onnxray.targets import builtin_targets

# What a version can be found by.
#
# A term is the 64-bit hash of a kind and a text, so the index is small and takes a text of any length. Stored terms
# outlive releases: changing how one is made needs a migration.


SHORT_COMMIT = 7

_WORD = re.compile(r"[^\W_]+(?:\.\d+)*")
_SHORTEST_PREFIX, _LONGEST_PREFIX = 3, 256  # No search is longer.
# The rest of a commit's hash is compared in the version's row, since its terms would be a third of the index.
_INDEXED_HASH = 12
_LONG_HASH = re.compile(rf"[0-9a-f]{{{_INDEXED_HASH + 1},}}")


def hash_term(kind: str, *texts: str) -> int:
    return int.from_bytes(xxhash.xxh3_64_digest("\0".join((kind, *texts)).encode()), "big", signed=True)


def commit_term(commit: str) -> int:
    return hash_term("commit", commit[:SHORT_COMMIT].lower())


def later_branch_term(branch: str) -> int:
    """A branch that a version was pushed from again, as after a fast-forward merge."""
    return hash_term("later_branch", branch)


def add_terms(
    connection: sa.Connection, version_id: int, terms: Iterable[int], *, from_report: bool = False
) -> None:
    if rows := [{"term": each, "version_id": version_id, "from_report": from_report} for each in terms]:
        # A run may have given it the same finding as the report does.
        connection.execute(upsert(connection, search_terms).on_conflict_do_nothing(), rows)


def replace_run_findings(connection: sa.Connection, version_id: int, codes: Iterable[str]) -> None:
    """Makes the version found by these findings of its runs, and no longer by any others."""
    any_run_finding = search_terms.c.term.in_([hash_term("finding", code) for code in RUN_FINDING_SEVERITIES])
    own = search_terms.c.version_id == version_id, ~search_terms.c.from_report
    connection.execute(sa.delete(search_terms).where(*own, any_run_finding))
    add_terms(connection, version_id, {hash_term("finding", code) for code in codes})


def prefix_terms(text: str) -> set[int]:
    """What a text is found by: its words, and their starts."""
    return {
        hash_term("word", word[:length])
        for word in _words(text)
        for length in range(min(_SHORTEST_PREFIX, len(word)), len(word) + 1)
    }


def upload_terms(
    model: str, label: str, commit: str | None, branch: str | None, tags: Mapping[str, str]
) -> set[int]:
    indexed = commit[:_INDEXED_HASH] if commit and _LONG_HASH.fullmatch(commit.lower()) else commit
    found = prefix_terms(" ".join([model, label, indexed or "", branch or "", *tags.values()]))
    found |= {hash_term("tag", key) for key in tags} | {hash_term("tag", *pair) for pair in tags.items()}
    return found | ({commit_term(commit)} if commit else set())


def report_terms(report: Report) -> set[int]:
    operators = {(node.domain, node.op_type) for node in (*report.nodes, *report.function_nodes)}
    return {
        *(hash_term("op_type", op_type) for _, op_type in operators),
        *(hash_term("op_type", f"{domain}::{op_type}") for domain, op_type in operators),
        *(hash_term("finding", finding.code) for finding in report.findings),
        *(hash_term("verdict", entry.target, entry.verdict) for entry in report.compatibility),
    }


def store_terms(
    connection: sa.Connection, version_id: int, terms: Iterable[int], *, from_report: bool
) -> None:
    """Replaces the version's earlier terms of the same origin."""
    own = search_terms.c.version_id == version_id, search_terms.c.from_report == from_report
    connection.execute(sa.delete(search_terms).where(*own))
    add_terms(connection, version_id, terms, from_report=from_report)


def swap_report_terms(connection: sa.Connection, version_id: int, stale: set[int], fresh: set[int]) -> None:
    own = search_terms.c.version_id == version_id
    connection.execute(sa.delete(search_terms).where(own, search_terms.c.term.in_(stale | fresh)))
    add_terms(connection, version_id, fresh, from_report=True)


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(word[:_LONGEST_PREFIX] for word in _WORD.findall(text.casefold())))


# Counting costs time in step with the matches, so it stops here and says so.
MOST_COUNTED = 10_000
MOST_TERMS = 32


@dataclass(frozen=True)
class VersionQuery:
    """Every given condition must hold."""

    q: str | None = None  # Words, or their starts, of the model's name, label, commit, branch and tag values.
    status: AnalysisStatus | None = None
    branch: str | None = None  # That pushed it, first or again.
    commit: str | None = None  # In full, or its first seven characters or more.
    tag: Sequence[str] = ()  # KEY or KEY=VALUE.
    since: datetime | None = None
    until: datetime | None = None  # Not included.
    op_type: Sequence[str] = ()  # "Conv" or "com.microsoft::Attention".
    finding: Sequence[str] = ()
    target: str | None = None
    verdict: TargetVerdict | None = None
    analysed: bool = False  # Only versions that have a report.


def find_version_ids(
    connection: sa.Connection, access: Access, model_id: int | None, query: VersionQuery, window: Window
) -> Page[int]:
    scope = access.visible() if model_id is None else models.c.id == model_id
    matches, key = _matching(query, of_one_model=model_id is not None)
    if model_id is not None:
        matches = matches.where(versions.c.model_id == model_id)
    elif access.pattern:
        matches = matches.where(versions.c.model_id.in_(sa.select(models.c.id).where(scope)))

    newest = matches.order_by(key.desc())
    listed = newest if window.cursor is None else newest.where(key < window.cursor)
    ids = list(connection.scalars(listed.limit(window.limit + 1).offset(window.offset)))
    following = Window(window.limit, cursor=ids[window.limit - 1]) if len(ids) > window.limit else None
    if query == VersionQuery():
        total = connection.scalar(sa.select(sa.func.sum(models.c.version_count)).where(scope))
        return Page(ids[: window.limit], int(total or 0), following)
    if following is None and window == Window(window.limit):
        return Page(ids, len(ids), None)
    counted = sa.select(sa.func.count()).select_from(newest.limit(MOST_COUNTED + 1).subquery())
    total = connection.execute(counted).scalar_one()
    return Page(ids[: window.limit], min(total, MOST_COUNTED), following, total <= MOST_COUNTED)


def _matching(query: VersionQuery, *, of_one_model: bool) -> tuple[sa.Select[int], sa.ColumnElement[int]]:
    """The ids that match, and the column to order them by."""
    indexes = _indexes(query)
    if query.branch and not (indexes or of_one_model):
        indexes, query = [_branch_index(query.branch)], replace(query, branch=None)
    if not indexes:
        return sa.select(versions.c.id).where(*_conditions(query)), versions.c.id
    first, *others = indexes
    key = first.c.version_id
    # Both databases drop this join when no condition uses it, and then read nothing but one index.
    source = first.outerjoin(versions, versions.c.id == key)
    for other in others:
        source = source.join(other, other.c.version_id == key)
    return sa.select(key).select_from(source).where(*_conditions(query)), key


def _indexes(query: VersionQuery) -> list[sa.Subquery]:
    words = _words(query.q or "")
    wanted = [
        *([commit_term(query.commit)] if query.commit else []),
        *(hash_term("tag", *tag.split("=", 1)) for tag in query.tag),
        *(hash_term("finding", code) for code in query.finding),
        *(hash_term("op_type", op_type) for op_type in query.op_type),
    ]
    if len(words) + len(wanted) > MOST_TERMS:
        raise Invalid("invalid_parameter", f"A search takes at most {MOST_TERMS} words and filters.")
    if (query.target is None) != (query.verdict is None):
        raise Invalid(
            "invalid_parameter", "Give target and verdict together: target=tensorrt&verdict=blocked."
        )
    found = [_with_word(word) for word in words]
    if query.target and query.verdict and query.target in builtin_targets():
        wanted.append(hash_term("verdict", query.target, query.verdict))
    elif query.target:
        target_id = sa.select(targets.c.id).where(targets.c.name == query.target).scalar_subquery()
        own = target_verdicts.c.target_id == target_id, target_verdicts.c.verdict == query.verdict
        found.append(sa.select(target_verdicts.c.version_id).where(*own))
    return [each.subquery() for each in (*found, *map(_with_term, wanted))]


def _with_term(term: int) -> sa.Select[int]:
    return sa.select(search_terms.c.version_id).where(search_terms.c.term == term)


def _with_word(word: str) -> sa.SelectBase:
    indexed = _with_term(hash_term("word", word))
    if not _LONG_HASH.fullmatch(word):
        return indexed
    of_commit = _with_term(commit_term(word)).join(versions).where(versions.c.commit.istartswith(word))
    return indexed.union(of_commit)


def _conditions(query: VersionQuery) -> list[sa.ColumnElement[bool]]:
    conditions = []
    if query.status:
        conditions.append(_has_status(query.status))
    if query.branch:
        conditions.append(_pushed_from(query.branch))
    if query.commit:
        conditions.append(versions.c.commit.istartswith(query.commit, autoescape=True))
    if query.since:
        conditions.append(versions.c.created_at >= query.since)
    if query.until:
        conditions.append(versions.c.created_at < query.until)
    if query.analysed:
        conditions.append(versions.c.analysed_at.is_not(None))
    return conditions


def pushed_again(branch: str) -> sa.Select[int]:
    return _with_term(later_branch_term(branch))


def _pushed_from(branch: str) -> sa.ColumnElement[bool]:
    return (versions.c.branch == branch) | versions.c.id.in_(pushed_again(branch))


def _branch_index(branch: str) -> sa.Subquery:
    """The same versions as two lists in order, which a database merges. Alone, the OR would sort them all."""
    first = sa.select(versions.c.id.label("version_id")).where(versions.c.branch == branch)
    also_first = sa.exists().where(versions.c.id == search_terms.c.version_id, versions.c.branch == branch)
    return first.union_all(pushed_again(branch).where(~also_first)).subquery()


def _has_status(status: AnalysisStatus) -> sa.ColumnElement[bool]:
    pending = sa.select(jobs.c.version_id).where(jobs.c.kind == ANALYSIS)
    if status == "queued":
        return versions.c.id.in_(pending.where(jobs.c.lease_until.is_(None)))
    if status == "running":
        return versions.c.id.in_(pending.where(jobs.c.lease_until.is_not(None)))
    return versions.c.outcome == status
