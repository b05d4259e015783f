"""A version's figures at the sizes of one scenario."""

import sqlalchemy as sa

from onnxray.analysis import Limits, analyze_scenarios
from onnxray.registry import Registry
from onnxray.registry.jobs.records import SCENARIO, Claim
from onnxray.registry.records import Failure
from onnxray.registry.reports.computing import take_snapshot
from onnxray.registry.scenarios import figures
from onnxray.report import ModelError
from onnxray.report.scenarios import ScenarioFigures
from onnxray.text.cleaning import clean_text
from onnxray_workers.kind import Context, Kind, Task, register


def prepare(context: Context) -> Task[ScenarioFigures]:
    settings = context.registry.settings
    version_id, sizes = figures.Wanted.by_job(context.claim.job)
    with context.registry.database.read() as connection:
        snapshot = take_snapshot(connection, version_id)
    model, data = context.fetch_files(version_id)
    limits = Limits(max_nodes=settings.max_nodes, max_depth=settings.max_depth)

    def compute() -> ScenarioFigures | Failure:
        try:
            by_name = analyze_scenarios(model, data, snapshot.report(), {SCENARIO: sizes}, limits=limits)
        except ModelError as error:
            return Failure(error.code, clean_text(error.message))
        return by_name[SCENARIO]

    return compute


def store(_: Registry, connection: sa.Connection, claim: Claim, result: ScenarioFigures | Failure) -> None:
    figures.store(connection, figures.Wanted.by_job(claim.job), result)


register(Kind(SCENARIO, prepare, ScenarioFigures, store, remedy="reanalyze this version"))
