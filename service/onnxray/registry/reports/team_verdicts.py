"""The verdicts of a team's own targets on stored reports.

Every pair of a report and such a target has a row, which starts without a verdict. Whoever needs the verdict
first has it computed: a reader of that version, a search, or the sweeper. Changing either side replaces the row,
so a verdict that was being computed meanwhile has nowhere to land.
"""

import time
from contextlib import suppress

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import target_verdicts, targets
from onnxray.registry.core import Registry
from onnxray.registry.errors import Busy, Conflict, NotFound
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.reports import parts, real_loads
from onnxray.registry.reports.computing import Computation
from onnxray.registry.reports.team_targets import TeamVerdict, find_definition, judge, verdict_rows
from onnxray.registry.waiting import Waiter
from onnxray.report import Report
from onnxray.report.compatibility import Compatibility
from onnxray.targets import builtin_targets


def _judge_rows(rows: list[TeamVerdict], report: Report, _: Report | None) -> dict[str, object]:
    return {row.name: judge(report, row) for row in rows}


TEAM_VERDICTS = Computation("compatibility", list[TeamVerdict], _judge_rows)


def reset(connection: sa.Connection, version_id: int) -> None:
    """For a new report. The caller shares Lock.TARGETS, so that a target being added cannot miss it."""
    connection.execute(sa.delete(target_verdicts).where(target_verdicts.c.version_id == version_id))
    pairs = sa.select(sa.literal(version_id, sa.BigInteger), targets.c.id)
    connection.execute(sa.insert(target_verdicts).from_select(["version_id", "target_id"], pairs))


def verdicts(registry: Registry, waiter: Waiter, version_id: int) -> list[Compatibility]:
    """Returns the version's verdicts by the targets' names, after computing any that are missing."""
    with registry.database.read() as connection:
        rows = verdict_rows(connection, version_id)
    if missing := [row for row in rows if row.verdict is None]:
        result = TEAM_VERDICTS.obtain(registry, waiter, missing, version_id)
        with registry.database.write() as connection:
            MODELS.by_id(connection, version_id, lock=True)  # A run may be correcting them too.
            for row in missing:
                row.verdict = result.decode(row.name, Compatibility)
                body = parts.compress(msgspec.json.encode(row.verdict))
                update = sa.update(target_verdicts).where(target_verdicts.c.id == row.id)
                connection.execute(update.values(verdict=row.verdict.verdict, body=body))
            real_loads.correct_search(connection, version_id)
    return [row.verdict for row in rows if row.verdict]


def judge_again(registry: Registry, waiter: Waiter, version_id: int, target: str) -> Compatibility:
    """Returns the verdict of today's rules for a built-in or a team's target. The stored verdict stays."""
    row = TeamVerdict(
        0, target, {} if target in builtin_targets() else find_definition(registry, target), None
    )
    return TEAM_VERDICTS.obtain(registry, waiter, [row], version_id).decode(target, Compatibility)


def settle(registry: Registry, seconds: float, name: str | None = None) -> bool:
    """Computes missing verdicts, newest first, for about that long. Returns true if none is left.

    It does not wait for a large report: that is left to a worker, and picked up by a later call.
    """
    deadline = time.monotonic() + seconds
    with registry.database.read() as connection:
        chosen = sa.true() if name is None else targets.c.name == name
        target_ids = connection.scalars(sa.select(targets.c.id).where(chosen)).all()
    settled = True
    for target_id in target_ids:
        version_id = None
        while (version_id := _next_unsettled(registry, target_id, version_id)) is not None:
            if time.monotonic() > deadline:
                return False
            try:
                with suppress(NotFound):
                    verdicts(registry, lambda done, seconds: False, version_id)
            except (Busy, Conflict):
                settled = False
    return settled


def _next_unsettled(registry: Registry, target_id: int, before: int | None) -> int | None:
    query = sa.select(sa.func.max(target_verdicts.c.version_id))
    query = query.where(target_verdicts.c.target_id == target_id, target_verdicts.c.verdict.is_(None))
    if before is not None:
        query = query.where(target_verdicts.c.version_id < before)
    with registry.database.read() as connection:
        newest: int | None = connection.scalar(query)
    return newest
