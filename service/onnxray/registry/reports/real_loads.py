"""What really loading a version showed. Its stored verdicts stay predictions, and are corrected as they are read."""

from typing import get_args

import sqlalchemy as sa

from onnxray.db.tables import target_verdicts, versions
from onnxray.registry import search
from onnxray.registry.reports import team_targets
from onnxray.registry.reports.parts import Parts
from onnxray.report.compatibility import Compatibility, TargetVerdict
from onnxray.report.runs import Comparison, Run
from onnxray.targets import correct_by_run, target_of

_FINDINGS_ON_TARGETS = ("does_not_load", "runtime_mismatch")


def real_loads(connection: sa.Connection, version_id: int) -> list[Run]:
    """Returns one load for each runtime, provider and target that has tried the version."""
    return connection.scalar(sa.select(versions.c.real_loads).where(versions.c.id == version_id)) or []


def corrected(entries: list[Compatibility], loads: list[Run]) -> list[Compatibility]:
    # Refusals go first: one casts doubt on other targets too, and their own loads must outrank that.
    for load in sorted(loads, key=lambda load: load.outcome != "refused"):
        entries = correct_by_run(entries, load)
    return entries


def note_load(connection: sa.Connection, version_id: int, run: Run, *, replaces: bool) -> None:
    """Keeps what the run says about loading, if that is news. The caller has locked the version.

    Unless it `replaces` what is known, it counts only as the first load on its runtime.
    """
    if run.outcome == "not_tried":
        return
    load = Run(
        id=run.id,
        runner=run.runner,
        runtime=run.runtime,
        outcome=run.outcome,
        error=run.error,
        samples=run.samples,
        provider_nodes=run.provider_nodes,
        # Only that the outputs were compared is of interest.
        reference=run.reference and Comparison(cosine=None, relative_error=None, outputs=[]),
        findings=[each for each in run.findings if each.code in _FINDINGS_ON_TARGETS],
    )
    loads = {_slot(each): each for each in real_loads(connection, version_id)}
    earlier = loads.get(_slot(load))
    if (earlier and not replaces) or not _is_news(load, earlier):
        return
    loads[_slot(load)] = load
    update = sa.update(versions).where(versions.c.id == version_id)
    connection.execute(update.values(real_loads=list(loads.values())))
    correct_search(connection, version_id)


def _slot(load: Run) -> tuple[str | None, ...]:
    """Returns what a later load must share with this one to replace it."""
    runtime = load.runtime
    if runtime is None:
        return ()
    return runtime.name, runtime.provider, target_of(runtime)


def _is_news(load: Run, earlier: Run | None) -> bool:
    if earlier is None or earlier.runtime != load.runtime:
        return True
    if (earlier.outcome, load.outcome) == ("ran", "failed"):
        return False  # Other inputs that make it fail do not undo that it has run.
    if earlier.outcome != load.outcome or earlier.provider_nodes != load.provider_nodes:
        return True
    if load.reference and not earlier.reference:
        return True
    return [each.code for each in earlier.findings] != [each.code for each in load.findings]


def correct_search(connection: sa.Connection, version_id: int) -> None:
    """Makes searches by target find the corrected verdicts. Call it when a load or a prediction changes."""
    loads = real_loads(connection, version_id)
    if not loads:
        return
    built_in: list[Compatibility] = Parts(connection, version_id).section("compatibility")
    team = {row.id: row.verdict for row in team_targets.verdict_rows(connection, version_id) if row.verdict}
    verdicts = {entry.target: entry.verdict for entry in corrected([*built_in, *team.values()], loads)}

    ids = [entry.target for entry in built_in]
    stale = {
        search.hash_term("verdict", target, verdict) for target in ids for verdict in get_args(TargetVerdict)
    }
    search.swap_report_terms(
        connection, version_id, stale, {search.hash_term("verdict", each, verdicts[each]) for each in ids}
    )
    for row_id, entry in team.items():
        update = sa.update(target_verdicts).where(target_verdicts.c.id == row_id)
        connection.execute(update.values(verdict=verdicts[entry.target]))
