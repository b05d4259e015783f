"""Supplies the runs and scenarios of a policy's plan for `onnxray check`, from local files."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxray import running
from onnxray.analysis import analyze_scenarios, suggested_scenarios
from onnxray.gate import Missing, Plan, Why
from onnxray.gate.evidence import PlannedFigures, PlannedRun
from onnxray.gate.needs import needed_stages
from onnxray.library.errors import ArgumentError
from onnxray.library.remote import is_address
from onnxray.library.sources import ModelFile, SamplesSource, Workspace
from onnxray.report import Report
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import LOCAL_RUNNER, Run, TaskChoice
from onnxray.report.scenarios import Scenario, ScenarioFigures
from onnxray.report.stages import Stage
from onnxray.samples import SamplesError, SampleSummary, check_fit, describe_samples


@dataclass(frozen=True)
class AnalysedFile:
    file: ModelFile
    report: Report
    label: str


@dataclass(frozen=True)
class CheckOptions:
    """The files, sizes and limits that the caller gave."""

    workspace: Workspace
    file: ModelFile
    samples: Any  # Both in any form that `_entries` reads.
    against: Any
    sizes: InputSizes
    limits: running.RunLimits
    task: TaskChoice | None = None  # For the runs whose rules name none.
    started: running.RuntimeProcess | None = None  # For the first run.

    def analyze(self) -> AnalysedFile:
        return AnalysedFile(self.file, self.file.analyze(self.sizes), self.file.name)

    def analyze_other(self, file: ModelFile) -> AnalysedFile:
        return AnalysedFile(file, file.analyze(self.sizes), file.name_beside(self.file))


class LocalExecutor:
    """Creating it checks `--samples` and `--against`, so that bad usage is reported before any run."""

    def __init__(
        self, plan: Plan, head: AnalysedFile, base: AnalysedFile | None, options: CheckOptions
    ) -> None:
        self._head, self._base, self._options = head, base, options
        self.has_baseline = base is not None
        self._started = options.started
        self._samples: dict[str | None, Path] = {}
        self._others: dict[str | None, AnalysedFile] = {}
        local_runs = [run for run in plan.runs if run.runner == LOCAL_RUNNER]
        sample_names = [run.samples for run in local_runs]
        sample_names += [scenario.samples for scenario in plan.scenarios.values() if scenario.samples]
        if not plan.runs and not sample_names:
            if _entries(options.samples, ()) or _entries(options.against, ()):
                warnings.warn("The policy has no run, so --samples and --against are not used.", stacklevel=4)
            return
        files: dict[int, Path] = {}  # By the source's identity, since one source can serve two names.
        for name, source in _by_name("--samples", options.samples, sample_names).items():
            if id(source) not in files:
                files[id(source)] = _samples_file(source, options.workspace, head.report)
            self._samples[name] = files[id(source)]
        others = _by_name("--against", options.against, (run.against for run in local_runs if run.against))
        self._others = {
            name: options.analyze_other(options.workspace.model(source, "base"))
            for name, source in others.items()
        }

    def automatic_scenarios(self) -> Mapping[str, Scenario]:
        return suggested_scenarios(self._head.report)

    def describe_samples(self, name: str) -> SampleSummary | None:
        return describe_samples(self._samples[name]) if name in self._samples else None

    def figures(self, planned: Sequence[PlannedFigures]) -> list[ScenarioFigures]:
        head = _analyze_at(self._head, [each for each in planned if not each.of_baseline])
        base = _analyze_at(self._base, [each for each in planned if each.of_baseline])
        return [(base if each.of_baseline else head)[each.scenario] for each in planned]

    def runs(self, planned: Sequence[PlannedRun]) -> list[Run | Missing]:
        done: dict[tuple[str | None, ...], Run | Missing] = {}
        keys = [(run.runner, run.samples, run.against, run.scenario, run.task) for run in planned]
        for key, run in zip(keys, planned, strict=True):
            if key not in done:
                alike = [other for other_key, other in zip(keys, planned, strict=True) if other_key == key]
                done[key] = self._why_not_runnable(run) or self._run(alike)
        return [done[key] for key in keys]

    def run_at_hand(self) -> None:
        return None

    def _why_not_runnable(self, run: PlannedRun) -> Missing | None:
        if run.runner != LOCAL_RUNNER:
            return Missing(Why.GAP, f'the runner "{run.runner}" needs the service, so use onnxray push')
        if run.samples is not None and run.samples not in self._samples:
            return Missing(Why.GAP, f'the samples "{run.samples}" were not given. Pass them with --samples')
        if run.against is not None and run.against not in self._others:
            return Missing(Why.GAP, f'the model "{run.against}" was not given. Pass its file with --against')
        return None

    def _run(self, alike: Sequence[PlannedRun]) -> Run:
        """Makes one run for all of these, with only the stages that one of them needs."""

        def needed(run: Run, _: list[Stage]) -> set[Stage]:
            return {stage for each in alike for stage in needed_stages(each, run)}

        planned, options = alike[0], self._options
        process, self._started = self._started, None  # A process's peak memory is that of one run.
        own_sizes = Scenario(options.sizes.dims, options.sizes.shapes, self._head.report.summary.values)
        inputs = planned.inputs or own_sizes
        # The baseline also tells a broken model from unsuitable inputs, so every run is given it.
        other = self._others[planned.against] if planned.against else self._base
        has_samples = planned.samples is not None or planned.takes_default_samples
        with ExitStack() as cleanup:
            if process:
                cleanup.push(process)
            run = running.run_model(
                replace(_opened(self._head, cleanup), task=planned.task or self._options.task),
                against=_opened(other, cleanup) if other else None,
                samples=self._samples.get(planned.samples) if has_samples else None,
                sizes=inputs,
                limits=options.limits,
                process=process,
                watcher=needed,
            ).run
        run.scenario = planned.scenario
        return run


def _analyze_at(model: AnalysedFile | None, planned: Sequence[PlannedFigures]) -> dict[str, ScenarioFigures]:
    if model is None or not planned:
        return {}
    with model.file.opened() as (path, data), model.file.reading():
        return analyze_scenarios(path, data, model.report, {each.scenario: each.sizes for each in planned})


def _opened(model: AnalysedFile, cleanup: ExitStack) -> "running.Model":
    path, data = cleanup.enter_context(model.file.opened())
    return running.Model(path, data, model.report, model.label)


def _by_name(option: str, given: Any, wanted: Iterable[str | None]) -> dict[str | None, Any]:
    """Returns what was given for each name that the policy uses.

    What is given without a name serves the runs that name nothing, or else the only name.
    """
    names = set(wanted)
    named = sorted(name for name in names if name is not None)
    found: dict[str | None, Any] = {}
    for name, source in _entries(given, named):
        served: list[str | None]
        if name is not None:
            served = [name]
        elif None in names:
            served = [None, "default"]
        elif len(named) == 1:
            served = [named[0]]
        else:
            remedy = f"write NAME=PATH, with one of {', '.join(named)}."
            raise ArgumentError(remedy if named else "no run of the policy takes it.", option)
        if served[0] in found:
            raise ArgumentError("two paths are given for one run.", option)
        if isinstance(source, str) and not is_address(source) and not os.path.exists(source):
            raise ArgumentError(f"{source} does not exist.", option)
        found = dict.fromkeys(served, source) | found
    return found


def _entries(given: Any, names: Sequence[str]) -> list[tuple[str | None, Any]]:
    """Reads the command's list of [NAME=]PATH, a dict by name, or a lone model or set of samples."""
    if given is None:
        return []
    if isinstance(given, list | tuple) and all(isinstance(each, str) for each in given):
        split = [(each, *each.partition("=")) for each in given]
        return [
            (name, rest) if equals and name in names else (None, each) for each, name, equals, rest in split
        ]
    if isinstance(given, Mapping) and given.keys() <= set(names):
        return list(given.items())
    return [(None, given)]


def _samples_file(source: SamplesSource, workspace: Workspace, report: Report) -> Path:
    path = workspace.samples(source)
    assert path is not None
    try:
        check_fit(describe_samples(path), report.summary.inputs, report.summary.outputs)
    except (SamplesError, OSError) as error:
        where = f"{path}: " if isinstance(source, str | os.PathLike) else ""
        raise ArgumentError(f"{where}{error}", "--samples") from None
    return path
