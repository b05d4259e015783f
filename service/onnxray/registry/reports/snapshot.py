"""A version's report, copied out of SQL still compressed, and decoded only as far as it is read.

A worker takes a snapshot and hands it to its child, which has no database. The web process takes one without the
large sections, so a computation that reaches for those stops there and becomes a job.
"""

from dataclasses import dataclass
from typing import Any, cast

import sqlalchemy as sa

from onnxray.registry.reports import packing, real_loads, team_targets
from onnxray.registry.reports.parts import Parts
from onnxray.report import Report
from onnxray.report.compatibility import Compatibility
from onnxray.report.document import SECTIONS, decode_section
from onnxray.report.runs import Run

# A diff of two reports within these bounds takes a few tenths of a second.
SMALL_SECTION_BYTES = 400_000
SMALL_LIST_RECORDS = 2000


@dataclass(frozen=True)
class Snapshot:
    bodies: dict[str, list[bytes]]
    left_out: set[str]
    team_verdicts: list[team_targets.TeamVerdict]
    real_loads: list[Run]

    def report(self) -> Report:
        """Returns a stand-in that has a report's attributes, with the team's own targets among its verdicts."""
        return cast(Report, _LazyReport(self))

    def section(self, name: str) -> Any:
        if name in self.left_out:
            raise packing.SectionTooLarge(name)
        return decode_section(name, packing.section_json(name, self.bodies.get(name, [])))


def take_snapshot(connection: sa.Connection, version_id: int, *, only_small: bool = False) -> Snapshot:
    parts = Parts(connection, version_id)
    parts.check_readable()
    sizes = parts.section_sizes()
    left_out: set[str] = set()
    if only_small:
        left_out = {name for name, size in sizes.items() if size > SMALL_SECTION_BYTES}
        if max(parts.lengths().values()) > SMALL_LIST_RECORDS:
            left_out.update(packing.COLUMNS)
    wanted = sizes.keys() - left_out
    return Snapshot(
        parts.compressed(wanted),
        left_out,
        team_targets.verdict_rows(connection, version_id),
        real_loads.real_loads(connection, version_id),
    )


class _LazyReport:
    node = Report.node

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def __getattr__(self, name: str) -> Any:
        """Python calls this only for a section that has not been decoded yet."""
        if name not in SECTIONS:
            raise AttributeError(name)
        section = self._snapshot.section(name)
        if name == "compatibility":
            section = real_loads.corrected(section + self._team_verdicts(), self._snapshot.real_loads)
        setattr(self, name, section)
        return section

    def _team_verdicts(self) -> list[Compatibility]:
        rows = self._snapshot.team_verdicts
        return [row.verdict or team_targets.judge(cast(Report, self), row) for row in rows]
