"""The schema. A change here needs a migration and a new REVISION; a test compares them."""

from onnxray.db.tables.access import sessions, tokens
from onnxray.db.tables.base import metadata
from onnxray.db.tables.fixing import fixes
from onnxray.db.tables.history import (
    acceptances,
    aliases,
    bundles,
    file_holds,
    models,
    recorded_verdicts,
    release_acceptances,
    release_aliases,
    release_branches,
    release_parts,
    release_verdicts,
    releases,
    version_files,
    versions,
)
from onnxray.db.tables.notifying import deliveries, webhooks
from onnxray.db.tables.reporting import report_parts, search_terms, target_verdicts, targets
from onnxray.db.tables.running import runners, runs, sample_sets
from onnxray.db.tables.scenarios import scenario_figures
from onnxray.db.tables.work import counters, job_results, jobs

REVISION = "0012"

__all__ = [
    "REVISION",
    "acceptances",
    "aliases",
    "bundles",
    "counters",
    "deliveries",
    "file_holds",
    "fixes",
    "job_results",
    "jobs",
    "metadata",
    "models",
    "recorded_verdicts",
    "release_acceptances",
    "release_aliases",
    "release_branches",
    "release_parts",
    "release_verdicts",
    "releases",
    "report_parts",
    "runners",
    "runs",
    "sample_sets",
    "scenario_figures",
    "search_terms",
    "sessions",
    "target_verdicts",
    "targets",
    "tokens",
    "version_files",
    "versions",
    "webhooks",
]
