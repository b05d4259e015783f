"""Models and bundles: their versions, files, aliases, verdicts and acceptances. What both have is declared once."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Integer, Table, Text, UniqueConstraint
from sqlalchemy.schema import SchemaItem

from onnxray.db.tables.base import metadata, numbered, owner
from onnxray.db.types import Id, Json, Time
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Run
from onnxray.report.scenarios import Scenario


def _owner_columns() -> list[Column[Any]]:
    return [
        Column("name", Text, nullable=False, unique=True),
        Column("next_number", BigInteger, nullable=False),
        Column("policy", Json(dict[str, Any])),
        Column("policy_text", Text),  # As its author wrote it.
        Column("created_at", Time, nullable=False),
    ]


def _version_columns(noun: str) -> list[SchemaItem]:
    return [
        owner(noun),
        Column("label", Text, nullable=False),
        Column("fingerprint", Text, nullable=False),  # Of all its files together.
        Column("commit", Text),
        Column("branch", Text),
        Column("pull_request", Text),
        Column("base_branch", Text),
        Column("pushed_to", Text),  # The last branch that pushed it again, as after a fast-forward merge.
        Column("merged_at", Time),  # When a branch first pushed it again.
        Column("last_origin", Json(dict[str, Any])),  # Of its last push, if it was pushed again.
        Column("build_url", Text),
        Column("tags", Json(dict[str, str]), nullable=False),
        Column("sizes", Json(InputSizes), nullable=False),
        Column("barred", Boolean),  # Not a baseline: its verdict is pending, or it failed.
        Column("passed", Boolean),  # By its recorded verdict. NULL if it has none, or one without rules.
        Column("created_at", Time, nullable=False),
        UniqueConstraint(f"{noun}_id", "label"),
        Index(None, f"{noun}_id", "merged_at"),
    ]


def _version_id(of: Table, **options: Any) -> Column[int]:
    return Column("version_id", Id, ForeignKey(of.c.id, ondelete="CASCADE"), nullable=False, **options)


def _aliases(name: str, noun: str, of: Table) -> Table:
    return Table(
        name,
        metadata,
        owner(noun, primary_key=True),
        Column("name", Text, primary_key=True),
        _version_id(of, index=True),
        Column("updated_at", Time, nullable=False),
    )


def _verdicts(name: str, of: Table) -> Table:
    """Returns a table of the verdicts returned to CI, each with a copy of its policy."""
    verdict: Column[Any] = Column("verdict", Json(dict[str, Any]), nullable=False)
    return Table(name, metadata, _version_id(of, primary_key=True), verdict)


def _acceptances(name: str, of: Table) -> Table:
    return numbered(
        name,
        _version_id(of, index=True),
        Column("reason", Text, nullable=False),
        Column("rules", Json(list[str]), nullable=False),
        Column("accepted_by", Text),
        # Set for a lasting one: the worst that it covers, and the files of the baseline ("" if there was none).
        Column("breaches", Json(dict[str, Any])),
        Column("baseline_fingerprint", Text),
        Column("created_at", Time, nullable=False),
    )


models = numbered(
    "models",
    *_owner_columns(),
    Column("version_count", BigInteger, nullable=False),
    Column("sizes", Json(InputSizes), nullable=False),
    Column("updated_at", Time, nullable=False, index=True),
)

versions = numbered(
    "versions",
    *_version_columns("model"),
    # How the analysis ended. NULL while an analysis is pending, whose job then gives its status.
    Column("outcome", Text),
    Column("error_code", Text),
    Column("error_message", Text),
    Column("sha256", Text, nullable=False),
    Column("derived_from", Text),  # MODEL@LABEL of the version that a fix made it from, which may be gone.
    Column("summary", Text),  # A copy of the report's section, as JSON.
    Column("finding_counts", Json(dict[str, int])),
    Column("automatic_scenarios", Json(dict[str, Scenario])),  # As its analysis suggested them.
    Column("run_on_arrival", Boolean),
    Column("samples", Text),  # The sample set that came with it, which stands in for the model's default.
    Column("real_loads", Json(list[Run])),  # How it loads on each runtime, without the runs' other figures.
    Column("format_version", Integer),
    Column("analyser_version", Text),
    Column("analysed_at", Time),  # Set if and only if there is a report.
    Column("files_since", Time, index=True),  # NULL once retention has dropped the files.
    # With the columns that filters test, so that counting a model's versions reads none of their wide rows.
    Index("ix_versions_of_model", "model_id", "id", "outcome", "branch", "created_at", "analysed_at"),
    Index(None, "branch", "id"),
    Index(None, "outcome", "id"),
    Index(None, "created_at"),
)

version_files = Table(
    "version_files",
    metadata,
    owner("version", primary_key=True),
    Column("position", Integer, primary_key=True),  # The model is 0.
    Column("path", Text, nullable=False),
    Column("sha256", Text, nullable=False, index=True),
    Column("size", BigInteger, nullable=False),
)

# Keeps a stored file until it expires; after that, the file goes unless a version uses it.
file_holds = numbered(
    "file_holds",
    Column("holder", Text, nullable=False, index=True),
    Column("sha256", Text, nullable=False, index=True),
    Column("expires_at", Time, nullable=False, index=True),
)

bundles = numbered("bundles", *_owner_columns(), Column("updated_at", Time, nullable=False))

# The versions of bundles. One is stored in the same transaction as all its parts.
releases = numbered(
    "releases",
    *_version_columns("bundle"),
    Column("file_bytes", BigInteger, nullable=False),
    Column("unused_sizes", Json(list[str]), nullable=False),  # The names in `sizes` that no part has.
    Index(None, "bundle_id", "id"),
)

release_parts = Table(
    "release_parts",
    metadata,
    owner("release", primary_key=True),
    Column("name", Text, primary_key=True),
    Column("path", Text, nullable=False),
    # No cascade, so that the database itself refuses to take a part from under its release.
    Column("version_id", Id, ForeignKey("versions.id"), nullable=False, unique=True),
)

# The branches that pushed a release again, as after a fast-forward merge.
release_branches = Table(
    "release_branches",
    metadata,
    _version_id(releases, primary_key=True),
    Column("branch", Text, primary_key=True),
)

aliases = _aliases("aliases", "model", versions)
recorded_verdicts = _verdicts("recorded_verdicts", versions)
acceptances = _acceptances("acceptances", versions)

release_aliases = _aliases("release_aliases", "bundle", releases)
release_verdicts = _verdicts("release_verdicts", releases)
release_acceptances = _acceptances("release_acceptances", releases)
