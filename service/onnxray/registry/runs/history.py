"""A model's history with what each version's headline run measured."""

import msgspec

from onnxray.registry.catalog import Catalog
from onnxray.registry.records import HistoryPoint, Page, Window
from onnxray.registry.runs.current import current_runs
from onnxray.registry.search import VersionQuery
from onnxray.report.runs import Outcome, Run


class HistoryEntry(HistoryPoint):
    """The figures of one analysed version, and those of its headline run. What was not measured is None."""

    run_id: int | None = None
    runner: str | None = None
    samples: str | None = None  # None also for generated inputs.
    run_outcome: Outcome | None = None
    run_error: str | None = None  # Why it did not load or run.
    baseline: str | None = None  # The MODEL@LABEL that the run compared it with.
    output_error: float | None = None  # The relative error of its worst output against the baseline's.
    expected_error: float | None = None  # The same against the outputs that the samples expect.
    decisions_kept: float | None = None  # The share of the baseline's.
    accuracy: float | None = None
    latency_ms: float | None = None  # The median.
    latency_ratio: float | None = None  # Over the baseline's, timed in turns with it.


def with_runs(
    catalog: Catalog, model: str, page: Page[HistoryPoint], scenario: str | None
) -> Page[HistoryEntry]:
    """Adds each version's headline run, or its run in this scenario."""
    runs = current_runs(catalog, model, [point.version for point in page.items])
    entries = []
    for point in page.items:
        run = next((each for each in runs.get(point.version, ()) if each.scenario == scenario), None)
        entry = HistoryEntry(**msgspec.structs.asdict(point))
        entries.append(_measured(entry, run) if run else entry)
    return Page(entries, page.total, page.next, page.total_complete)


def whole_history(catalog: Catalog, model: str, query: VersionQuery, first: Window) -> Page[HistoryEntry]:
    """Returns this page and all that follow it as one."""
    entries: list[HistoryEntry] = []
    window: Window | None = first
    while window:
        page = with_runs(catalog, model, catalog.history(model, query, window), None)
        entries += page.items
        window = page.next
    return Page(entries, len(entries), None)


def _measured(entry: HistoryEntry, run: Run) -> HistoryEntry:
    against, is_timed = run.against, not run.is_emulated
    ratio = against.latency_ratio if against and is_timed else None
    return msgspec.structs.replace(
        entry,
        run_id=run.id,
        runner=run.runner,
        samples=run.samples,
        run_outcome=run.outcome,
        run_error=run.error.message if run.error else None,
        baseline=against.version if against else None,
        output_error=against.relative_error if against else None,
        expected_error=run.expected.relative_error if run.expected else None,
        decisions_kept=against.decisions.share if against and against.decisions else None,
        accuracy=run.accuracy.value if run.accuracy else None,
        latency_ms=run.latency_ms.median if run.latency_ms and is_timed else None,
        latency_ratio=ratio.value if ratio else None,
    )
