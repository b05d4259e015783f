"""One version's runs, as a caller sees and starts them."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import models, runs
from onnxray.registry import hiding, lookup, names
from onnxray.registry.catalog import Catalog, files_dropped
from onnxray.registry.errors import Conflict, Invalid, NotFound, deleted
from onnxray.registry.history import baselines
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.jobs import queue
from onnxray.registry.records import Page, Window
from onnxray.registry.reports import parts
from onnxray.registry.reports.stored import StoredReport
from onnxray.registry.runners import roster
from onnxray.registry.runs import headline, requests, results, sample_sets
from onnxray.registry.scenarios.version_scenarios import run_inputs
from onnxray.report.base import Json
from onnxray.report.dimensions import dims_of_input, given_dims
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import LOCAL_RUNNER, Profile, Run, TaskChoice
from onnxray.report.structure import Summary
from onnxray.settings import Settings
from onnxray.text.suggestions import suggestion

RUNS_ARE_OFF = "The built-in runner runs no models, since ONNXRAY_RUN is off."


@dataclass(frozen=True)
class RunOptions:
    """What is left out is as in the version's first run."""

    runner: str = LOCAL_RUNNER
    samples: str | None = None
    # Generate the inputs although there are default samples. Giving sizes does so too.
    generated: bool = False
    against: str | None = None  # MODEL@REF, or a REF of the same model.
    sizes: InputSizes = field(default_factory=InputSizes)
    values: dict[str, Json] = field(default_factory=dict)
    scenario: str | None = None
    task: TaskChoice | None = None


def check_runner(settings: Settings, runner: str) -> None:
    """Raises Conflict if this is the built-in runner and it is switched off."""
    if runner == LOCAL_RUNNER and settings.run == "off":
        raise Conflict("runs_off", RUNS_ARE_OFF)


def require_runner(
    settings: Settings, connection: sa.Connection, runner: str, *subjects: lookup.Row | None
) -> None:
    """Raises a Refusal unless the runner exists and may run these versions. It need not be online."""
    if runner == LOCAL_RUNNER:
        check_runner(settings, runner)
        return
    model_ids = [version.model_id for version in subjects if version is not None]
    model_names = connection.scalars(sa.select(models.c.name).where(models.c.id.in_(model_ids))).all()
    roster.require_models(roster.require(connection, runner), *model_names)


def check_size_names(sizes: InputSizes, interface: Summary, subject: str) -> None:
    """Raises Invalid for a dimension or an input that the version does not have."""
    inputs = [port.name for port in interface.inputs]
    for kind, given, known in (
        ("dynamic dimension", sizes.dims, interface.dims),
        ("input", sizes.shapes, inputs),
    ):
        for name in given:
            if name not in known:
                message = f"{subject} has no {kind} {name[:200]!r}.{suggestion(name, known)}"
                raise Invalid("invalid_parameter", message)


def run_on_arrival(settings: Settings, connection: sa.Connection, version: lookup.Row) -> None:
    """Queues a new version's first run, against its baseline if that still has its files."""
    if settings.run == "on" and version.run_on_arrival:
        request = requests.usual_request(connection, version, against=_usual_base(connection, version))
        requests.start_run(connection, version.id, request)


class VersionRuns:
    """Methods raise NotFound for a run that is not this version's."""

    def __init__(self, catalog: Catalog, model: str, ref: str) -> None:
        self._catalog = catalog
        self._registry = catalog.registry
        self.version = catalog.version(model, ref)
        self.version_id = catalog.version_id(model, self.version.version)

    def page(self, window: Window) -> Page[Run]:
        with self._registry.database.read() as connection:
            own = sa.select(runs.c.id).where(runs.c.version_id == self.version_id)
            ids = connection.scalars(own.order_by(runs.c.id.desc())).all()
            return Page(
                hiding.visible_runs(connection, self._catalog.access, ids[window.span]),
                len(ids),
                window.following(len(ids)),
            )

    def get(self, ref: str, seconds: float = 0) -> Run:
        """Returns the run with this id, or the latest, once it has ended or the wait is over."""
        if ref == names.LATEST and self.version.summary is None:
            # Its first run is queued with its report, so the wait covers the analysis too.
            started = time.monotonic()
            self.version = self._catalog.wait(self.version, seconds)
            self._catalog.report(self.version.model, self.version.version)
            seconds = max(seconds - (time.monotonic() - started), 0)
        run_id = self._find(ref)
        if seconds:
            job = requests.run_job(run_id, self.version_id)
            queue.wait_for(self._registry, job, self._catalog.waiter, seconds)
        with self._registry.database.read() as connection:
            for run in hiding.visible_runs(connection, self._catalog.access, [run_id]):
                return run
        raise deleted()

    def profile_json(self, ref: str) -> bytes:
        run = self.get(ref)
        if run.status != "ended":
            raise Conflict("run_pending", f"Run {run.id} is still {run.status}. GET it with wait=60 first.")
        with self._registry.database.read() as connection:
            body = connection.scalar(sa.select(runs.c.profile).where(runs.c.id == run.id))
        if body is None:
            raise NotFound(
                "profile_not_found", f"Run {run.id} measured no times. Its outcome is {run.outcome}."
            )
        return parts.expand(body)

    def profile(self, run: Run) -> Profile | None:
        """Returns None if the run took none. Raises Conflict if it has not ended."""
        try:
            return msgspec.json.decode(self.profile_json(str(run.id)), type=Profile)
        except NotFound:
            return None

    def usual_request(self) -> requests.RunRequest:
        """Returns the samples and sizes of a run that asks for none."""
        with self._registry.database.read() as connection:
            return requests.usual_request(connection, MODELS.by_id(connection, self.version_id))

    def start(self, options: RunOptions) -> int:
        """Queues another run, and returns its id."""
        settings = self._registry.settings
        with self._registry.database.read() as connection:
            require_runner(settings, connection, options.runner)
        interface = self._catalog.report(self.version.model, self.version.version).version.summary
        assert interface is not None
        check_size_names(options.sizes, interface, self.version.subject)
        other = None
        if options.against:
            named = self._catalog.version_at(options.against, beside=self.version.model)
            other = self._catalog.report(named.model, named.version)
        inputs = None
        if options.scenario is not None:
            inputs = run_inputs(self._catalog, self.version.model, self.version.version, options.scenario)
        queue.check_room(self._registry, "runs", None if options.runner == LOCAL_RUNNER else options.runner)
        with self._registry.write() as connection:
            version = MODELS.by_id(connection, self.version_id, lock=True)
            base = MODELS.by_id(connection, other.id) if other else _usual_base(connection, version)
            if version.files_since is None or (base and base.files_since is None):
                raise files_dropped()
            require_runner(settings, connection, options.runner, version, base)
            request = requests.usual_request(connection, version, samples=options.samples, against=base)
            request.runner, request.task = options.runner, options.task
            if inputs is not None:
                requests.use_scenario(connection, version, request, options.scenario, inputs, options.samples)
            if options.generated or options.sizes:
                request.samples = request.samples_id = None
            if request.samples is not None:
                samples = sample_sets.require_set(connection, version.model_id, request.samples)
                sample_sets.check_fits(samples, interface, self.version.subject)
            request.sizes = _changed_sizes(request.sizes, options.sizes, interface)
            request.values = request.values | options.values
            return requests.start_run(connection, version.id, request)

    def _find(self, ref: str) -> int:
        with self._registry.database.read() as connection:
            if ref == names.LATEST:
                found = results.newest_run_id(connection, self.version_id)
            elif ref.isascii() and ref.isdigit() and len(ref) < 19:
                own = runs.c.version_id == self.version_id, runs.c.id == int(ref)
                found = connection.scalar(sa.select(runs.c.id).where(*own))
            else:
                found = None
        if found is None:
            raise NotFound(
                "run_not_found",
                f"{self.version.subject} has no run {ref[:200]!r}. POST to its runs to start one.",
            )
        return found


def _changed_sizes(own: InputSizes, asked: InputSizes, interface: Summary) -> InputSizes:
    """Returns the version's own sizes with those that a run asks for in their place."""
    if asked.dims.items() <= own.dims.items() and asked.shapes.items() <= own.shapes.items():
        return own
    ports = {port.name: port for port in interface.inputs}
    # The version's shapes go on as dimensions, which other inputs can share. Only a shape can give a rank.
    shapes = {
        name: shape for name, shape in own.shapes.items() if name in ports and ports[name].shape is None
    }
    shapes |= asked.shapes
    settled = {dim for name in shapes for dim in dims_of_input(ports[name], interface.dims)}
    dims = {name: size for name, size in given_dims(interface).items() if name not in settled}
    return InputSizes(dims | asked.dims, shapes)


def _usual_base(connection: sa.Connection, version: lookup.Row) -> lookup.Row | None:
    base = baselines.usual_baseline(connection, version)
    return base if base is not None and base.files_since is not None else None


# What a version's runs measured of its single nodes: their time, and the error that they add.


Figure = Literal["time", "error"]

_MOST_RUNS = 100


@dataclass(frozen=True)
class NodeTimes:
    total_ms: float
    milliseconds: dict[int, float]  # By node. One that was folded, or fused into another, is absent.
    ran_as: dict[int, list[str]]  # The runtime's own operators.


def node_errors(run: Run) -> dict[int, float]:
    """Returns the isolated error by node. A run of an earlier release kept only those of its suspects."""
    if run.against is None:
        return {}
    return {each.node_id: each.error for each in run.against.node_errors or run.against.suspects}


class NodeFigures:
    def __init__(self, catalog: Catalog, stored: StoredReport) -> None:
        self._database, self._access = catalog.registry.database, catalog.access
        self._version_id = stored.id
        self._runs = VersionRuns(catalog, stored.version.model, stored.version.version)

    def runs_by_figure(self) -> dict[Figure, list[Run]]:
        """Returns the recent runs that have each figure: the version's own, and then the newest."""
        query = sa.select(runs.c.id, runs.c.profile.is_not(None))
        query = query.where(runs.c.version_id == self._version_id, runs.c.outcome == "ran")
        with self._database.read() as connection:
            rows = connection.execute(query.order_by(runs.c.id.desc()).limit(_MOST_RUNS)).all()
            recent = hiding.visible_runs(connection, self._access, [run_id for run_id, _ in rows])
            current = headline.current_of_version(connection, self._version_id)
        ranks = {run.id: rank for rank, run in enumerate(current) if run.departure is None}
        recent.sort(key=lambda run: ranks.get(run.id or 0, len(current)))
        profiled = {run_id for run_id, has_profile in rows if has_profile}
        return {
            "time": [run for run in recent if run.id in profiled],
            "error": [run for run in recent if node_errors(run)],
        }

    def run(self, ref: str) -> Run:
        return self._runs.get(ref)

    def times(self, run: Run) -> NodeTimes | None:
        """Returns None if the run took no profile. Raises Conflict if it has not ended."""
        profile = self._runs.profile(run)
        if profile is None:
            return None
        milliseconds: dict[int, float] = defaultdict(float)
        ran_as = defaultdict(list)
        for row in profile.nodes:
            if row.node_id is not None:
                milliseconds[row.node_id] += row.milliseconds
                ran_as[row.node_id].append(row.op_type)
        return NodeTimes(profile.total_ms, dict(milliseconds), dict(ran_as))
