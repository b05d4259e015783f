"""Supplies the runs and scenarios of a policy's plan in the service: finds or queues each, and waits for it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import builds, versions
from onnxray.gate import Evidence, EvidenceLostError, Missing, Policy, Why, plan
from onnxray.gate.evidence import PlannedFigures, PlannedRun, why_missing
from onnxray.gate.needs import needed_stages
from onnxray.gate.rules.runs import misses_expected
from onnxray.registry import lookup, names
from onnxray.registry.catalog import Catalog
from onnxray.registry.errors import Busy, Conflict, NotFound, Refusal, deleted
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.jobs import queue
from onnxray.registry.lookup import Row
from onnxray.registry.records import Failure
from onnxray.registry.runners.roster import absence_of_runner
from onnxray.registry.runs import progress, requests, results, sample_sets, version_runs
from onnxray.registry.runs.requests import RunRequest
from onnxray.registry.scenarios import figures
from onnxray.registry.scenarios.version_scenarios import pending_text, stored_samples
from onnxray.report.runs import LOCAL_RUNNER, Run
from onnxray.report.scenarios import Scenario, ScenarioFigures
from onnxray.samples import SampleSummary

# The codes of a failed job for which neither the model nor the machine is to blame.
_GAPS = ("files_dropped", "limit_exceeded", "internal_error")


class RunsPending(Busy):
    def __init__(self, detail: str) -> None:
        super().__init__("run_pending", detail)


class EvidenceLost(Conflict):
    """A machine kept failing, so there is no verdict. The next request tries afresh."""

    def __init__(self, detail: str) -> None:
        super().__init__("evidence_lost", detail)


def gather(
    catalog: Catalog, version: Row, baseline: Row | None, policy: Policy, seconds: float | None
) -> Evidence:
    """Returns the evidence that the policy needs of an analysed version, and queues what nobody has asked for.

    Raises RunsPending unless it is all there within `seconds`. With None, it neither starts a run nor waits.
    Raises EvidenceLost if a run or a scenario that can decide the verdict was lost, though it was repeated.
    """
    with catalog.registry.database.read() as connection:
        summary = lookup.load_version(connection, version.id).summary
    if summary is None:
        raise RunsPending("The version is being analysed.")
    executor = _ServiceExecutor(catalog, version, baseline, seconds)
    try:
        evidence = plan(policy, summary).gather(executor)
    except EvidenceLostError as error:
        if seconds is None:
            raise RunsPending(str(error)) from None
        executor.forget_losses()
        raise EvidenceLost(str(error)) from None
    executor.forget_losses()
    return evidence


class _ServiceExecutor:
    def __init__(self, catalog: Catalog, version: Row, baseline: Row | None, seconds: float | None) -> None:
        self._catalog, self._registry = catalog, catalog.registry
        self._version, self._baseline = version, baseline
        self._may_start_runs = seconds is not None
        self._deadline = time.monotonic() + (seconds or 0)
        self._lost_run_ids: list[int] = []
        self._versions_with_lost_figures: set[int] = set()
        self.has_baseline = baseline is not None

    def forget_losses(self) -> None:
        """Lets the next gate try again what this one has given up on."""
        if self._may_start_runs and (self._lost_run_ids or self._versions_with_lost_figures):
            with self._registry.write() as connection:
                for run_id in self._lost_run_ids:
                    requests.forget_lost(connection, run_id)
                for version_id in self._versions_with_lost_figures:
                    figures.forget_failures(connection, version_id)

    def automatic_scenarios(self) -> Mapping[str, Scenario]:
        return self._version.automatic_scenarios or {}

    def describe_samples(self, name: str) -> SampleSummary | None:
        with self._registry.database.read() as connection:
            return stored_samples(connection, self._version, name)

    def figures(self, planned: Sequence[PlannedFigures]) -> list[ScenarioFigures | Missing]:
        head, base = self._version, self._baseline
        wanted = [
            figures.Wanted(base.id if base and each.of_baseline else head.id, each.sizes) for each in planned
        ]
        states = figures.obtain(self._catalog, wanted, self._seconds_left()) if wanted else []
        for each, state in zip(wanted, states, strict=True):
            if isinstance(state, Failure) and state.is_of_machine:
                self._versions_with_lost_figures.add(each.version_id)
        return [_ended_figures(each.scenario, state) for each, state in zip(planned, states, strict=True)]

    def runs(self, planned: Sequence[PlannedRun]) -> list[Run | Missing]:
        started = [self._await(run) for run in planned]  # All of them, before waiting for any.
        ended = [self._ended(run, run_id) for run, run_id in zip(planned, started, strict=True)]
        return [self._explained(each, run) for each, run in zip(planned, ended, strict=True)]

    def run_at_hand(self) -> Run | None:
        """Falls back on the version's first run. One that someone started on other inputs must not count."""
        version = self._version
        with self._registry.database.read() as connection:
            usual = requests.usual_request(connection, version, against=self._baseline)
            run_id = requests.find_run(connection, version.id, usual)
            run = results.load_run(connection, run_id or results.first_run_id(connection, version.id))
        return run if run and run.status == "ended" else None

    def _explained(self, planned: PlannedRun, run: Run | Missing) -> Run | Missing:
        """Repeats a run on a stored set with the search for a wrong attribute, if it fails the rule's `expected`."""
        limits = planned.rule.expected
        if isinstance(run, Missing) or limits is None or run.samples == self._version.samples:
            return run
        if run.expected is None or run.expected.suspects or not misses_expected(run, limits):
            return run
        seeking = replace(planned, seeks_attribute=True)
        try:
            run_id = self._await(seeking)
        except Busy:  # The verdict needs no cause.
            return run
        again = run_id if isinstance(run_id, Missing) else self._wait_for(seeking, run_id)
        if isinstance(again, Missing) or again.expected is None:
            return run
        expected = msgspec.structs.replace(run.expected, suspects=again.expected.suspects)
        return msgspec.structs.replace(run, expected=expected)

    def _ended(self, planned: PlannedRun, run_id: int | Missing) -> Run | Missing:
        """Waits for the run, and repeats it if its machine failed."""
        while not isinstance(run_id, Missing):
            run = self._wait_for(planned, run_id)
            if isinstance(run, Missing):
                return run
            if not requests.is_lost(run):
                base = self._baseline
                lacks_base = planned.against is None and base is not None and base.files_since is None
                return (
                    results.without_base(run, base.label) if base and lacks_base and not run.against else run
                )
            lost_id, run_id = run_id, self._await(planned)
            if run_id == lost_id:
                self._lost_run_ids.append(lost_id)
                return run
        return run_id

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def _await(self, run: PlannedRun) -> int | Missing:
        """Returns the run's id, and moves the run ahead in its queue unless a reader is asking."""
        if run.runner == LOCAL_RUNNER and self._registry.settings.run == "off":
            return self._stored(run) or Missing(Why.GAP, version_runs.RUNS_ARE_OFF, by_nature=True)
        run_id = self._find_or_start(run)
        if isinstance(run_id, int):
            self._mark(run_id, awaited=True)
        return run_id

    def _mark(self, run_id: int, *, awaited: bool) -> None:
        if self._may_start_runs and self._catalog.access.allows("write"):
            queue.mark_awaited(self._registry, requests.run_job(run_id, self._version.id), awaited=awaited)

    def _stored(self, run: PlannedRun) -> int | None:
        """Returns the id of such a run that was made before runs were switched off."""
        try:
            base = self._other_version(run.against) if run.against else self._baseline
            with self._registry.database.read() as connection:
                request = _request(connection, self._version, base, run)
                found = results.load_run(connection, requests.find_run(connection, self._version.id, request))
        except Refusal:
            return None
        return found.id if found and why_missing(found) is None else None

    def _find_or_start(self, run: PlannedRun) -> int | Missing:
        registry, version = self._registry, self._version
        try:
            with registry.database.read() as connection:
                version_runs.require_runner(registry.settings, connection, run.runner, version)
            base = self._other_version(run.against) if run.against else self._baseline
            with registry.database.read() as connection:
                version_runs.require_runner(registry.settings, connection, run.runner, base)
                request = _request(connection, version, base, run)
                run_id = requests.find_run(connection, version.id, request)
        except Busy:
            raise
        except Refusal as refusal:
            return Missing(Why.GAP, refusal.detail)
        if run_id is not None:
            return run_id
        if not self._may_start_runs:
            raise RunsPending("The policy needs a run that nobody has asked for.")
        queue.check_share(registry, "runs", version.id, for_reader=not self._catalog.access.allows("write"))
        with registry.write() as connection:
            MODELS.by_id(connection, version.id, lock=True)  # So that two checks start one run.
            run_id = requests.find_run(connection, version.id, request)
            return run_id or requests.start_run(connection, version.id, request)

    def _other_version(self, address: str) -> Row:
        """Returns the version at MODEL@REF, or for a model's name its version of the same commit."""
        catalog, commit = self._catalog, self._version.commit
        model, ref = names.split_address(address)
        if "@" not in address and commit:
            with self._registry.database.read() as connection:
                of_model = versions.c.model_id == MODELS.find_owner(connection, catalog.access, model).id
                # A fix has the commit of its source, but is not what that commit built.
                built = sa.exists().where(builds.c.version_id == versions.c.id, ~builds.c.is_fix)
                same_commit = sa.select(versions.c.label).where(of_model, versions.c.commit == commit)
                label = connection.scalar(same_commit.order_by(built.desc(), versions.c.id.desc()).limit(1))
            if label is None:
                message = f"{model} has no version of commit {commit}. Push that first."
                raise NotFound("version_not_found", message)
            ref = label
        other = catalog.wait(catalog.version(model, ref), self._seconds_left())
        if other.pending and other.summary is None:
            raise RunsPending(
                f"The analysis of {other.subject}, which the run compares with, is {other.status}."
            )
        stored = catalog.report(model, other.version)
        if stored.id == self._version.id:
            message = f"{address} is this very version, so there is nothing to compare with."
            raise NotFound("version_not_found", message)
        with self._registry.database.read() as connection:
            return MODELS.by_id(connection, stored.id)

    def _wait_for(self, planned: PlannedRun, run_id: int) -> Run | Missing:
        self._catalog.waiter(
            lambda: not isinstance(self._state_of(planned, run_id), RunsPending), self._seconds_left()
        )
        state = self._state_of(planned, run_id)
        if isinstance(state, RunsPending):
            raise state
        return state

    def _state_of(self, planned: PlannedRun, run_id: int) -> Run | Missing | RunsPending:
        """Returns the run once it has all that the rules need. It is Missing if its runner is offline too long."""
        with self._registry.database.read() as connection:
            run = results.load_run(connection, run_id)
            if run is None:
                raise deleted()
            absence = absence_of_runner(self._registry.settings, connection, run)
            so_far = progress.load(connection, run_id)
        if run.status == "ended":
            return run
        if so_far:
            has_enough = needed_stages(planned, so_far.run).isdisjoint(so_far.pending)
            self._mark(run_id, awaited=not has_enough)  # Another gate may have marked it otherwise.
            if has_enough:
                return so_far.run
        if absence and absence.is_too_long:
            return Missing(Why.MACHINE_FAULT, absence.message)
        if absence:
            return RunsPending(f'Run {run_id} is waiting for the runner "{run.runner}", which is offline.')
        if run.status == "running":
            return RunsPending(f"Run {run_id} is running.")
        taker = "a worker of the runs queue" if run.runner == LOCAL_RUNNER else f'the runner "{run.runner}"'
        return RunsPending(f"Run {run_id} is waiting for {taker}.")


def _ended_figures(scenario: str, state: figures.State) -> ScenarioFigures | Missing:
    if isinstance(state, str):
        raise RunsPending(pending_text(scenario, state))
    if isinstance(state, Failure):
        why = Why.GAP if state.code in _GAPS else Why.MODEL_FAULT
        return Missing(Why.MACHINE_FAULT if state.is_of_machine else why, state.message)
    return state


def _request(connection: sa.Connection, version: Row, base: Row | None, run: PlannedRun) -> RunRequest:
    request = requests.usual_request(connection, version, samples=run.samples, against=base)
    request.runner, request.task = run.runner, run.task
    request.seeks_attribute = run.seeks_attribute
    if run.inputs is not None:
        requests.use_scenario(connection, version, request, run.scenario, run.inputs, run.samples)
    if request.samples is not None:
        sample_sets.require_set(connection, version.model_id, request.samples)
    base_has_no_files = base is not None and base.files_since is None
    if base_has_no_files and not requests.find_run(connection, version.id, request):
        if run.compares:
            raise NotFound("files_dropped", f"Retention has dropped the files of {request.against}.")
        request.against = request.against_id = None
    return request
