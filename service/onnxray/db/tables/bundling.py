"""Bundles and their releases. A column means the same as the one of its name in a model's tables."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Table, Text, UniqueConstraint

from onnxray.db.tables.base import metadata, numbered, owner
from onnxray.db.types import Id, Json, Time
from onnxray.report.input_sizes import InputSizes


def _release(**options: Any) -> Column[int]:
    return Column("version_id", Id, ForeignKey("releases.id", ondelete="CASCADE"), nullable=False, **options)


bundles = numbered(
    "bundles",
    Column("name", Text, nullable=False, unique=True),
    Column("next_number", BigInteger, nullable=False),
    Column("policy", Json(dict[str, Any])),
    Column("policy_text", Text),
    Column("created_at", Time, nullable=False),
    Column("updated_at", Time, nullable=False),
)

# The versions of bundles. One is stored in the same transaction as all its parts.
releases = numbered(
    "releases",
    owner("bundle"),
    Column("label", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("file_bytes", BigInteger, nullable=False),
    Column("commit", Text),
    Column("branch", Text),
    Column("pull_request", Text),
    Column("base_branch", Text),
    Column("pushed_to", Text),
    Column("merged_at", Time),
    Column("build_url", Text),
    Column("tags", Json(dict[str, str]), nullable=False),
    Column("sizes", Json(InputSizes), nullable=False),
    Column("unused_sizes", Json(list[str]), nullable=False),  # The names in `sizes` that no part has.
    Column("last_origin", Json(dict[str, Any])),  # Of its last push, if it was pushed again.
    Column("barred", Boolean),  # From being a baseline; registry/gates/pushes.py says when.
    Column("passed", Boolean),
    Column("created_at", Time, nullable=False),
    UniqueConstraint("bundle_id", "label"),
    Index(None, "bundle_id", "id"),
    Index(None, "bundle_id", "merged_at"),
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
    _release(primary_key=True),
    Column("branch", Text, primary_key=True),
)

release_aliases = Table(
    "release_aliases",
    metadata,
    owner("bundle", primary_key=True),
    Column("name", Text, primary_key=True),
    _release(index=True),
    Column("updated_at", Time, nullable=False),
)

release_verdicts = Table(
    "release_verdicts",
    metadata,
    _release(primary_key=True),
    Column("verdict", Json(dict[str, Any]), nullable=False),
)

release_acceptances = numbered(
    "release_acceptances",
    _release(index=True),
    Column("reason", Text, nullable=False),
    Column("rules", Json(list[str]), nullable=False),
    Column("accepted_by", Text),
    Column("breaches", Json(dict[str, Any])),
    Column("baseline_fingerprint", Text),
    Column("created_at", Time, nullable=False),
)
