"""The schema. A change here needs a migration and a new REVISION; a test compares them."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)
from sqlalchemy.schema import SchemaItem

from onnxray.db.types import Id, Json, Time
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Machine, Run, Runtime
from onnxray.report.scenarios import Scenario, ScenarioFigures

REVISION = "0017"

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
    }
)


def numbered(name: str, *items: Any) -> Table:
    """An id is never used twice, so work on a deleted row cannot land on a new one."""
    return Table(name, metadata, Column("id", Id, primary_key=True), *items, sqlite_autoincrement=True)


def owner(name: str, *, nullable: bool = False, **options: Any) -> Column[int]:
    return Column(
        f"{name}_id", Id, ForeignKey(f"{name}s.id", ondelete="CASCADE"), nullable=nullable, **options
    )


# --- Models and bundles: their versions, files, aliases, verdicts and acceptances. What both have is declared once.


def _owner_columns() -> list[Column[Any]]:
    return [
        Column("name", Text, nullable=False, unique=True),
        Column("next_number", BigInteger, nullable=False),
        Column("policy", Json(dict[str, Any])),
        Column("policy_text", Text),  # As its author wrote it.
        Column("policy_baseline", Text),  # The `baseline` of the last policy that was stored or applied.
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
        Column("build_url", Text),
        Column("tags", Json(dict[str, str]), nullable=False),
        Column("sizes", Json(InputSizes), nullable=False),
        Column("passed", Boolean),  # By its recorded verdict. NULL if it has none, or one without rules.
        Column("created_at", Time, nullable=False),
        UniqueConstraint(f"{noun}_id", "label"),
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


def _builds(name: str, noun: str, of: Table) -> Table:
    return numbered(
        name,
        owner(noun),
        _version_id(of, index=True),
        Column("commit", Text),
        Column("branch", Text),
        Column("pull_request", Text),
        Column("base_branch", Text),
        Column("is_fix", Boolean, nullable=False),
        Column("pending", Boolean, nullable=False),  # A verdict has yet to be recorded for its last push.
        Column(
            "excluded", Boolean, nullable=False
        ),  # No baseline: its first verdict is pending, or it failed.
        # While the service itself has to record that verdict: the models that the uploader's token could see.
        Column("unattended_for", Text, index=True),
        Column("verdict", Json(dict[str, Any])),
        Column("pushed_at", Time, nullable=False),  # The last time, if it was run again.
        Index(None, f"{noun}_id", "branch", "id"),
    )


def _verdicts(name: str, of: Table) -> Table:
    """Returns a table of the last verdict that was recorded for each version, with a copy of its policy."""
    verdict: Column[Any] = Column("verdict", Json(dict[str, Any]), nullable=False)
    return Table(name, metadata, _version_id(of, primary_key=True), verdict)


def _acceptances(name: str, of: Table) -> Table:
    return numbered(
        name,
        _version_id(of, index=True),
        Column("reason", Text, nullable=False),
        Column("rules", Json(list[str]), nullable=False),
        Column("accepted_by", Text),
        Column("build_id", Id),  # The build of that version that was reviewed.
        Column("lasting", Boolean),
        Column("before_completion", Boolean),  # The version lacked data then.
        Column("breaches", Json(dict[str, Any])),  # In those two cases, the worst that it covers.
        Column("merged_in", Id),  # The build that merged the change, after which it covers no other.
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
builds = _builds("builds", "model", versions)
recorded_verdicts = _verdicts("recorded_verdicts", versions)
acceptances = _acceptances("acceptances", versions)

release_aliases = _aliases("release_aliases", "bundle", releases)
release_builds = _builds("release_builds", "bundle", releases)
release_verdicts = _verdicts("release_verdicts", releases)
release_acceptances = _acceptances("release_acceptances", releases)


# --- Stored reports, the index that finds them, and a team's targets.

report_parts = Table(
    "report_parts",
    metadata,
    owner("version", primary_key=True),
    Column("name", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

search_terms = Table(
    "search_terms",
    metadata,
    Column("term", BigInteger, primary_key=True),
    owner("version", primary_key=True, index=True),
    Column("from_report", Boolean, nullable=False),
)

targets = numbered(
    "targets",
    Column("name", Text, nullable=False, unique=True),
    Column("definition", Json(dict[str, Any]), nullable=False),
)

# One row for each report and each of a team's own targets. It has no verdict until someone works it out.
target_verdicts = numbered(
    "target_verdicts",
    owner("version"),
    owner("target"),
    Column("verdict", Text),
    Column("body", LargeBinary),
    UniqueConstraint("version_id", "target_id"),
    Index(None, "target_id", "verdict", "version_id"),
)


# --- A version's figures at other sizes than its own.

# Rows are found by their sizes and never by a name, so a scenario that is redefined finds no old figures.
scenario_figures = Table(
    "scenario_figures",
    metadata,
    owner("version", primary_key=True),
    Column("key", Text, primary_key=True),  # A digest of the sizes.
    Column("sizes", Json(Scenario), nullable=False),
    Column("figures", Json(ScenarioFigures)),  # NULL if the job failed.
    # When the sweeper next looks whether a scenario has these sizes. NULL until it has seen the row.
    Column("keep_until", Time, index=True),
    Column("error_code", Text),
    Column("error_message", Text),
)


# --- Runs, the samples that they use, and the runners on other machines.

runs = numbered(
    "runs",
    owner("version", index=True),
    Column("request", Text, nullable=False),  # JSON.
    Column("key", Text),  # A digest of the request. NULL if a gate may not reuse the run.
    Column("outcome", Text),  # NULL until it has ended, and so is the result.
    Column("created_at", Time, nullable=False),
    Column("result", Text),  # JSON.
    Column("profile", LargeBinary),
    Column("runner", Text, index=True),  # NULL for the built-in one.
    Column("changed_samples", LargeBinary),  # MessagePack.
    Column("reproducer", LargeBinary),  # A zip archive.
)

runners = numbered(
    "runners",
    Column("name", Text, nullable=False, unique=True),
    # The name of the token that owns it, so a new token of that name takes over. NULL under open access.
    Column("token", Text),
    Column("pattern", Text),  # That token's.
    Column("runtime", Json(Runtime), nullable=False),
    Column("machine", Json(Machine), nullable=False),
    Column("last_seen_at", Time, nullable=False),
    Column("created_at", Time, nullable=False),
)

sample_sets = numbered(
    "sample_sets",
    owner("model"),
    Column("name", Text, nullable=False),
    Column("sha256", Text, nullable=False, index=True),
    Column("size", BigInteger, nullable=False),
    Column("case_count", Integer, nullable=False),
    Column("created_at", Time, nullable=False),
    Column("summary", Text, nullable=False),  # JSON: the names, types and shapes of its arrays.
    UniqueConstraint("model_id", "name"),
)


# --- Fixes of versions.

fixes = numbered(
    "fixes",
    owner("version", index=True),
    Column("request", Text, nullable=False),  # JSON.
    Column("created_at", Time, nullable=False),
    Column("result", Text),  # JSON. NULL until it has ended.
)


# --- Jobs, their results and their counters.

# Pending jobs only: storing the result deletes the row.
jobs = numbered(
    "jobs",
    Column("kind", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("parameters", Json(dict[str, Any]), nullable=False),
    owner("version", nullable=True, index=True),
    # Only for taking turns, so a delivery has its webhook's id here, negated.
    # A foreign key would lock the model after its version.
    Column("model_id", Id),
    Column("request_id", Text),
    Column("attempt", Integer, nullable=False),  # Counts claims; only the latest may store a result.
    Column("crashes", Integer, nullable=False),
    Column("lease_until", Time),  # NULL while queued.
    Column("turn", Time, nullable=False),  # The earliest is claimed first.
    Column("available_at", Time, nullable=False),
    Column("created_at", Time, nullable=False),
    Column("runner", Text),  # The runner that alone may claim it. NULL for the service's own workers.
    Column("awaited", Boolean),  # True once a gate waits for it.
    UniqueConstraint("kind", "key"),
    Index(None, "queue", "turn"),
)

# Results that can be computed again, so any of them may be deleted.
job_results = numbered(
    "job_results",
    Column("kind", Text, nullable=False),
    Column("key", Text, nullable=False),
    owner("version", nullable=True, index=True),
    Column("base_id", Id, ForeignKey("versions.id", ondelete="CASCADE"), index=True),
    Column("failure", Json(dict[str, str])),
    Column("size", BigInteger, nullable=False),
    Column("created_at", Time, nullable=False),
    Column("body", LargeBinary),
    UniqueConstraint("kind", "key"),
)

# Metrics of jobs live here, so that they are right however many machines run workers.
counters = Table(
    "counters",
    metadata,
    Column("name", Text, primary_key=True),
    Column("label", Text, primary_key=True),
    Column("value", Double, nullable=False),
)


# --- Webhooks and their deliveries.

webhooks = numbered(
    "webhooks",
    Column("name", Text, nullable=False, unique=True),
    Column("url", Text, nullable=False),
    Column("events", Json(list[str]), nullable=False),
    Column("models", Json(list[str])),  # NULL for every model.
    Column("secret", Text, nullable=False),  # Signing needs the secret itself, so a digest will not do.
    Column("old_secret", Text),
    Column("old_secret_until", Time),
    Column("rests_until", Time),  # After a slow failure, it is sent nothing before this time.
    Column("created_at", Time, nullable=False),
    Column("updated_at", Time, nullable=False),
)

# One event for one webhook. It holds all that it says, so it outlives its model and version.
deliveries = numbered(
    "deliveries",
    owner("webhook"),
    Column("message_id", Text, nullable=False, unique=True),
    Column("type", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("failures", Integer, nullable=False),  # Since it was queued or last resent.
    Column("created_at", Time, nullable=False),
    Column("data", Json(dict[str, Any]), nullable=False),
    Column("attempts", Json(list[dict[str, Any]]), nullable=False),
    Index(None, "webhook_id", "id", "status"),
)


# --- Tokens and browser sessions.

tokens = numbered(
    "tokens",
    Column("name", Text, nullable=False, unique=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("scope", Text, nullable=False),
    Column("pattern", Text),
    Column("created_at", Time, nullable=False),
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    owner("token", index=True),
    Column("expires_at", Time, nullable=False, index=True),
)
