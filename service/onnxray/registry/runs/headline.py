"""Which of a version's runs say how it stands, and which were only an exploration."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import models, runs, versions
from onnxray.gate.bundles.policy import BundlePolicy
from onnxray.gate.policy import Policy, RunRule
from onnxray.registry.bundles.lookup import release_of
from onnxray.registry.history import baselines, builds
from onnxray.registry.history.kinds import BUNDLES, MODELS, Condition, Row
from onnxray.registry.runs.requests import RunRequest, samples_meant, usual_request
from onnxray.report.runs import LOCAL_RUNNER, Outcome

# What makes a run exploratory: neither the version nor its policy has these sizes, this base, samples or task.
Departure = Literal["sizes", "base", "samples", "task"]


@dataclass(frozen=True)
class CurrentRun:
    id: int
    request: RunRequest
    outcome: Outcome | None
    departure: Departure | None


def current_by_label(connection: sa.Connection, of_versions: Condition) -> dict[str, list[CurrentRun]]:
    """Returns the runs that no later one has replaced, for the versions of one model. The headline is first.

    A run replaces an earlier one of the same runner, scenario, samples and base, once it has really been tried.
    An exploratory run replaces only another such run.
    """
    alike = runs.c.version_id, runs.c.request, runs.c.outcome
    query = sa.select(*alike, sa.func.min(runs.c.id).label("oldest"), sa.func.max(runs.c.id).label("newest"))
    rows: dict[int, list[Any]] = defaultdict(list)
    for row in connection.execute(query.join_from(runs, versions).where(of_versions).group_by(*alike)):
        rows[row.version_id].append(row)
    named = sa.select(versions, models.c.name.label("model")).join(models)
    owners = connection.execute(named.where(versions.c.id.in_(rows))).all()
    return {version.label: _current(connection, version, rows[version.id]) for version in owners}


def current_of_version(connection: sa.Connection, version_id: int) -> list[CurrentRun]:
    return next(iter(current_by_label(connection, versions.c.id == version_id).values()), [])


def _current(connection: sa.Connection, version: Row, rows: list[Row]) -> list[CurrentRun]:
    usual = _Usual(connection, version, [_request(row) for row in sorted(rows, key=lambda row: row.oldest)])
    found = []
    # For each question, what its newer runs came to.
    newer: dict[tuple[object, ...], set[Outcome | None]] = defaultdict(set)
    for row in sorted(rows, key=lambda row: -row.newest):
        request = _request(row)
        departure = usual.departure_of(request)
        question = request.runner, request.scenario, request.samples, request.against_id, departure
        is_replaced = newer[question] - {None, "not_tried"} or row.outcome in newer[question]
        if row.outcome is None or not is_replaced:
            found.append(CurrentRun(row.newest, request, row.outcome, departure))
        newer[question].add(row.outcome)
    return sorted(found, key=lambda run: _rank(run, version.model))


def _request(row: Row) -> RunRequest:
    return msgspec.json.decode(row.request, type=RunRequest)


def _rank(run: CurrentRun, model: str) -> tuple[bool, ...]:
    request = run.request
    return (
        run.departure is not None,
        request.scenario is not None,
        run.outcome is None,
        request.runner != LOCAL_RUNNER,
        run.outcome == "not_tried",
        request.against is not None and not request.against.startswith(f"{model}@"),
        request.against is None,
        request.samples is None,
    )


class _Usual:
    """What a version and its policy ask of a run. Most runs are plainly usual, and then nothing is looked up."""

    def __init__(self, connection: sa.Connection, version: Row, requests: list[RunRequest]) -> None:
        """`requests` are those of all its runs, oldest first."""
        self._connection, self._version = connection, version
        self._arrival = requests[0] if version.run_on_arrival and not requests[0].remote_runner else None
        self._has_one_base = len({request.against_id for request in requests}) == 1

    def departure_of(self, request: RunRequest) -> Departure | None:
        arrival = self._arrival
        if request.scenario is None and not self._has_own_sizes(request):
            return "sizes"
        if not self._has_usual_base(request):
            return "base"
        own_samples = None, samples_meant(self._version, None), arrival and arrival.samples
        is_own = request.scenario is not None or request.samples in own_samples
        if not is_own and all(request.samples != rule.samples for rule in self._rules):
            return "samples"
        if request.task is not None and all(request.task != rule.task for rule in self._rules):
            return "task"
        return None

    def _has_own_sizes(self, request: RunRequest) -> bool:
        """Those that the version arrived with still count after an analysis at others, which starts no run."""
        sizes, arrival = self._version.sizes, self._arrival
        if arrival and (request.sizes, request.values) == (arrival.sizes, arrival.values):
            return True
        if request.sizes != sizes:
            return False
        return (
            request.values == sizes.values
            or request.values == usual_request(self._connection, self._version).values
        )

    def _has_usual_base(self, request: RunRequest) -> bool:
        model = (request.against or "").partition("@")[0]
        if self._has_one_base and model in ("", self._version.model):
            return True  # It takes the place of no other comparison.
        if (
            self._arrival and request.against_id == self._arrival.against_id
        ) or request.against_id in self._baseline_ids:
            return True
        for rule in self._rules:
            named, _, ref = (rule.against or "").partition("@")
            # An alias may have moved since the run, so only in its own model is the version itself compared.
            if (
                model
                and named == model
                and (model != self._version.model or self._id_of(ref) == request.against_id)
            ):
                return True
        return False

    def _id_of(self, ref: str) -> int | None:
        found = MODELS.by_ref(self._connection, self._version.model_id, ref)
        return None if found is None else int(found.id)

    @cached_property
    def _baseline_ids(self) -> set[int | None]:
        """By the stored policy and by the build's. None stands for having no baseline that can be run."""
        build = builds.of_version(self._connection, MODELS, self._version.id)[0]
        names = {policy.baseline for policy in self._policies}
        found = [baselines.usual_baseline(self._connection, self._version)]
        found += [baselines.find_baseline(self._connection, MODELS, build, name).version for name in names]
        return {each.id for each in found if each} | {
            None for each in found if not (each and each.files_since)
        }

    @cached_property
    def _rules(self) -> list[RunRule]:
        return [rule for policy in self._policies for rule in policy.run]

    @cached_property
    def _policies(self) -> list[Policy]:
        """The stored policy and that of the recorded verdict. A bundle's part has its bundle's."""
        connection, version = self._connection, self._version
        release = release_of(connection, version.id)
        history, judged = (BUNDLES, release) if release else (MODELS, version)
        verdict = history.recorded_verdict(connection, judged.id)
        found = history.stored_policy(connection, history.owner_of(judged)), verdict and verdict.policy
        return [
            each.for_part(release.part) if release and isinstance(each, BundlePolicy) else each
            for each in found
            if each
        ]
