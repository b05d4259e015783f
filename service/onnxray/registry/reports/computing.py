"""Whatever needs whole reports is computed once and stored: at once if they are small, else by a worker."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import msgspec
import sqlalchemy as sa

from onnxray import __version__
from onnxray.db.engine import OUTAGES, describe_outage
from onnxray.db.tables import targets, versions
from onnxray.registry.core import Registry
from onnxray.registry.jobs import results
from onnxray.registry.jobs.records import Job
from onnxray.registry.jobs.results import Result
from onnxray.registry.reports import real_loads, team_targets
from onnxray.registry.reports.parts import COLUMNS, Parts, SectionTooLarge, section_json
from onnxray.registry.waiting import Waiter
from onnxray.report import Report
from onnxray.report.compatibility import Compatibility
from onnxray.report.document import SECTIONS, decode_section
from onnxray.report.runs import Run
from onnxray.targets import builtin_targets

# A version's report, copied out of SQL still compressed, and decoded only as far as it is read.
#
# A worker takes a snapshot and hands it to its child, which has no database. The web process takes one without the
# large sections, so a computation that reaches for those stops there and becomes a job.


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
            raise SectionTooLarge(name)
        return decode_section(name, section_json(name, self.bodies.get(name, [])))


def take_snapshot(connection: sa.Connection, version_id: int, *, only_small: bool = False) -> Snapshot:
    parts = Parts(connection, version_id)
    parts.check_readable()
    sizes = parts.section_sizes()
    left_out: set[str] = set()
    if only_small:
        left_out = {name for name, size in sizes.items() if size > SMALL_SECTION_BYTES}
        if max(parts.lengths().values()) > SMALL_LIST_RECORDS:
            left_out.update(COLUMNS)
    wanted = sizes.keys() - left_out
    return Snapshot(
        parts.compressed(wanted),
        left_out,
        team_targets.verdict_rows(connection, version_id),
        real_loads.real_loads(connection, version_id),
    )


class _LazyReport:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def __getattr__(self, name: str) -> Any:
        """Python calls this for a report's methods, and for a section that has not been decoded yet."""
        if name not in SECTIONS:
            return getattr(Report, name).__get__(self)
        section = self._snapshot.section(name)
        if name == "compatibility":
            section = real_loads.corrected(section + self._team_verdicts(), self._snapshot.real_loads)
        setattr(self, name, section)
        return section

    def _team_verdicts(self) -> list[Compatibility]:
        rows = self._snapshot.team_verdicts
        return [row.verdict or team_targets.judge(cast(Report, self), row) for row in rows]

    def add_verdicts(self, names: Iterable[str]) -> None:
        for name in names:
            if name in builtin_targets() and all(entry.target != name for entry in self.compatibility):
                entry = team_targets.judge(cast(Report, self), team_targets.TeamVerdict(0, name, {}, None))
                self.compatibility.extend(real_loads.corrected([entry], self._snapshot.real_loads))


def add_newer_targets(report: Report, names: Iterable[str]) -> None:
    """Gives a snapshot's report the verdicts of those built-in targets among these that are newer than it."""
    cast(_LazyReport, report).add_verdicts(names)


P = TypeVar("P")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Computation(Generic[P]):
    """A pure function of some parameters, a report, and maybe a base's report. It returns named values."""

    name: str
    parameters: type[P]
    function: Callable[[P, Report, Report | None], Mapping[str, object]]

    def obtain(
        self, registry: Registry, waiter: Waiter, parameters: P, version_id: int, base_id: int | None = None
    ) -> Result:
        """Returns the result, stored or new. Raises Busy if no worker has computed it in time."""
        job = self._job(registry, parameters, version_id, base_id)
        if stored := results.find(registry, job):
            return stored
        try:
            result = self.prepare(registry, job, only_small=True)()
        except SectionTooLarge:
            return results.ask(registry, job, waiter)
        try:
            with registry.database.write() as connection:
                results.store(connection, job, result)
        except OUTAGES as error:  # A full database must not stop a read.
            _log.warning("A result could not be kept: %s", describe_outage(error))
        return result

    def prepare(self, registry: Registry, job: Job, *, only_small: bool = False) -> Callable[[], Result]:
        """Reads what the job needs, and returns the rest of the work, which uses no database."""
        assert job.version_id is not None
        base_id = job.parameters["base_id"]
        with registry.database.read() as connection:
            head = take_snapshot(connection, job.version_id, only_small=only_small)
            base = None if base_id is None else take_snapshot(connection, base_id, only_small=only_small)

        def compute() -> Result:
            parameters = msgspec.convert(job.parameters["own"], self.parameters, str_keys=True)
            return Result.of(
                self.function(parameters, head.report(), base.report() if base else None), base_id
            )

        return compute

    def _job(self, registry: Registry, parameters: P, version_id: int, base_id: int | None) -> Job:
        given = {"own": msgspec.to_builtins(parameters, str_keys=True), "base_id": base_id}
        with registry.database.read() as connection:
            inputs = [__version__, version_id, given, _state_of_reports(connection, [version_id, base_id])]
        key = hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()
        return Job(self.name, "reports", key, version_id, given)


def _state_of_reports(connection: sa.Connection, version_ids: list[int | None]) -> list[Any]:
    """Returns what changes whenever one of these reports would read differently."""
    analysed = (
        sa.select(*versions.c["analysed_at", "real_loads"])
        .where(versions.c.id.in_(version_ids))
        .order_by(versions.c.id)
    )
    target_ids = sa.select(targets.c.id).order_by(targets.c.id)  # A changed target has a new id.
    return [*map(tuple, connection.execute(analysed)), *connection.scalars(target_ids)]
