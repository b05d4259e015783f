"""Models, their versions, aliases and files."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, Table, Text, UniqueConstraint

from onnxray.db.tables.base import metadata, numbered, owner
from onnxray.db.types import Json, Time
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Run
from onnxray.report.scenarios import Scenario

models = numbered(
    "models",
    Column("name", Text, nullable=False, unique=True),
    Column("next_number", BigInteger, nullable=False),
    Column("version_count", BigInteger, nullable=False),
    Column("sizes", Json(InputSizes), nullable=False),
    Column("policy", Json(dict[str, Any])),
    Column("policy_text", Text),  # As its author wrote it. NULL for a policy that 0.1.0 stored.
    Column("created_at", Time, nullable=False),
    Column("updated_at", Time, nullable=False, index=True),
)

versions = numbered(
    "versions",
    owner("model"),
    Column("label", Text, nullable=False),
    # How the analysis ended. NULL while an analysis is pending, whose job then gives its status.
    Column("outcome", Text),
    Column("error_code", Text),
    Column("error_message", Text),
    Column("sha256", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),  # Of the model and its data files together.
    Column("commit", Text),
    Column("branch", Text),
    Column("pull_request", Text),
    Column("base_branch", Text),
    Column("pushed_to", Text),  # The last branch that pushed it again, as after a fast-forward merge.
    Column("merged_at", Time),  # When a branch first pushed it again.
    Column("build_url", Text),
    Column("derived_from", Text),  # MODEL@LABEL of the version that a fix made it from, which may be gone.
    Column("tags", Json(dict[str, str]), nullable=False),
    Column("sizes", Json(InputSizes), nullable=False),
    Column("summary", Text),  # A copy of the report's section, as JSON.
    Column("finding_counts", Json(dict[str, int])),
    Column("automatic_scenarios", Json(dict[str, Scenario])),  # As its analysis suggested them.
    Column("run_on_arrival", Boolean),
    Column("samples", Text),  # The sample set that came with it, which stands in for the model's default.
    Column("real_loads", Json(list[Run])),  # How it loads on each runtime, without the runs' other figures.
    Column("last_origin", Json(dict[str, Any])),  # Of its last push, if it was pushed again.
    Column("barred", Boolean),  # From being a baseline; registry/gates/pushes.py says when.
    Column("passed", Boolean),  # By its recorded verdict. NULL if it has none, or one without rules.
    Column("format_version", Integer),
    Column("analyser_version", Text),
    Column("created_at", Time, nullable=False, index=True),
    Column("analysed_at", Time),  # Set if and only if there is a report.
    Column("files_since", Time, index=True),  # NULL once retention has dropped the files.
    UniqueConstraint("model_id", "label"),
    # With the columns that filters test, so that counting a model's versions reads none of their wide rows.
    Index("ix_versions_of_model", "model_id", "id", "outcome", "branch", "created_at", "analysed_at"),
    Index(None, "branch", "id"),
    Index(None, "outcome", "id"),
    Index(None, "model_id", "merged_at"),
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

aliases = Table(
    "aliases",
    metadata,
    owner("model", primary_key=True),
    Column("name", Text, primary_key=True),
    owner("version", index=True),
    Column("updated_at", Time, nullable=False),
)
