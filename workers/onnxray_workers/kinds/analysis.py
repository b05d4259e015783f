"""From a version's files to its report."""

import sqlalchemy as sa

from onnxray.analysis import Limits, analyze_files, suggested_scenarios
from onnxray.garbage import without_garbage_collection
from onnxray.registry import Registry
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.jobs.records import ANALYSIS, Claim
from onnxray.registry.records import Failure
from onnxray.registry.reports import analyses
from onnxray.registry.reports.parts import PackedReport, pack
from onnxray.registry.runs.version_runs import run_on_arrival
from onnxray.registry.scenarios.version_scenarios import follow_report
from onnxray.registry.webhooks import events
from onnxray.report import ModelError
from onnxray.report.base import Record
from onnxray.report.scenarios import Scenario
from onnxray.text.cleaning import clean_text
from onnxray_workers.kind import Context, Kind, Task, register


class Analysed(Record):
    report: PackedReport
    scenarios: dict[str, Scenario]  # Only their sizes. Jobs of their own compute the figures.


def prepare(context: Context) -> Task[Analysed]:
    settings, version_id = context.registry.settings, context.claim.version_id
    with context.registry.database.read() as connection:
        sizes = MODELS.by_id(connection, version_id).sizes
    model, data = context.fetch_files(version_id)
    limits = Limits(max_nodes=settings.max_nodes, max_depth=settings.max_depth)

    @without_garbage_collection()  # Also while packing, which would else walk the whole report.
    def analyse() -> Analysed | Failure:
        try:
            analysis = analyze_files(model, data, sizes, limits=limits)
        except ModelError as error:
            return Failure(error.code, clean_text(error.message))
        return Analysed(pack(analysis.report, analysis.graph), suggested_scenarios(analysis.report))

    return analyse


def store(registry: Registry, connection: sa.Connection, claim: Claim, result: Analysed | Failure) -> None:
    if isinstance(result, Failure):
        analyses.store_failure(connection, claim.version_id, result)
        events.version_analysed(connection, claim.version_id, result)
        return
    version = MODELS.by_id(connection, claim.version_id)
    analyses.store_report(connection, version.id, result.report)
    follow_report(connection, version.id, result.scenarios)
    events.version_analysed(connection, version.id, None)
    if version.analysed_at is None:
        run_on_arrival(registry.settings, connection, version)


register(Kind(ANALYSIS, prepare, Analysed, store, remedy="reanalyze this version"))
