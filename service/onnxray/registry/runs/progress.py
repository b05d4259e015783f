"""What a run has found while its later stages go on, so that a verdict need not wait for them.

It is kept in the place of the run's result, with no `outcome` in the row, until the result replaces it.
"""

from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import runs
from onnxray.registry.runs import results
from onnxray.registry.runs.headline import current_of_version
from onnxray.report.findings import Finding
from onnxray.report.runs import Gap, Run, RunError
from onnxray.report.stages import Stage


class RunSoFar(NamedTuple):
    run: Run
    pending: list[Stage]


class _Pending(msgspec.Struct):
    pending: list[Stage]


def encode(run: Run, pending: list[Stage]) -> bytes:
    """Returns JSON that also reads as a plain Run."""
    return msgspec.json.encode(msgspec.structs.asdict(run) | {"pending": pending})


def _decode(encoded: bytes | str) -> RunSoFar:
    return RunSoFar(
        msgspec.json.decode(encoded, type=Run), msgspec.json.decode(encoded, type=_Pending).pending
    )


def store(connection: sa.Connection, run_id: int, encoded: bytes) -> None:
    """The caller holds the run's job, and has locked the version."""
    run, pending = _decode(encoded)
    row = connection.execute(sa.select(runs).where(runs.c.id == run_id)).one()
    request = results.request_of(connection, run_id)
    if request.against and not (run.against or run.not_compared):
        return  # The base was gone, which only the result says.
    run = results.as_requested(connection, row, request, run)
    update = sa.update(runs).where(runs.c.id == run_id)
    connection.execute(update.values(result=encode(run, pending).decode()))
    # A rule on targets reads what the load showed.
    results.note_load(connection, row.version_id, run, current_of_version(connection, row.version_id))


def load(connection: sa.Connection, run_id: int) -> RunSoFar | None:
    """Returns None until the run's checks have ended, and once the run has."""
    stored = connection.scalar(sa.select(runs.c.result).where(runs.c.id == run_id, runs.c.outcome.is_(None)))
    return None if stored is None else _decode(stored)


def end_run(connection: sa.Connection, run_id: int, packed: results.PackedRun) -> None:
    """Stores the result. A run that was stopped after its checks keeps them, since a verdict may rest on them."""
    error = packed.run.error
    if error and error.cause == "setup" and (so_far := load(connection, run_id)):
        packed = results.PackedRun(_cut_short(*so_far, error))
    results.store_run(connection, run_id, packed)


def _cut_short(run: Run, pending: list[Stage], error: RunError) -> Run:
    message = f"Not every stage was done. {error.message}"
    run.findings.append(Finding("cut_short", "info", message, error.advice, 1, []))
    gap = Gap("self_checks" if "self_checks" in pending else "measurements", message, error.advice)
    run.gaps = [*(run.gaps or ()), gap]
    # A first figure is too rough to judge every limit by. A busy one is timed again before the profile.
    if "latency" in pending or ("profile" in pending and run.latency_ms and run.latency_ms.machine_busy):
        run.latency_ms = None
    if "ratio" in pending and run.against and not run.against.same_files:
        run.against.latency_ratio = None
    return run
