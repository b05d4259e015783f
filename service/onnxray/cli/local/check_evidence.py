"""Supplies the runs and scenarios of a policy's plan for `onnxray check`, from local files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import click

from onnxray import running
from onnxray.analysis import analyze_scenarios, suggested_scenarios
from onnxray.cli.local.common import analyze_or_exit, exit_if_not_a_model, opened_files
from onnxray.gate import Missing, Plan, Why
from onnxray.gate.evidence import PlannedFigures, PlannedRun
from onnxray.report import Report
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import LOCAL_RUNNER, Run
from onnxray.report.scenarios import Scenario, ScenarioFigures
from onnxray.samples import SamplesError, SampleSummary, check_fit, describe_samples
from onnxray.text.cleaning import clean_text, printable


@dataclass(frozen=True)
class AnalysedFile:
    path: Path
    report: Report
    label: str


@dataclass(frozen=True)
class CheckOptions:
    """The files, sizes and limits that were given on the command line."""

    file: Path
    samples: Sequence[str]
    against: Sequence[str]
    sizes: InputSizes
    limits: running.RunLimits

    def analyze(self) -> AnalysedFile:
        return AnalysedFile(self.file, analyze_or_exit(self.file, self.sizes), clean_text(self.file.name))

    def analyze_other(self, path: Path) -> AnalysedFile:
        """Labels the model by its file's name, or by its path if the checked file has the same name."""
        label = clean_text(str(path) if path.name == self.file.name else path.name)
        return AnalysedFile(path, analyze_or_exit(path, self.sizes), label)


class LocalExecutor:
    """Creating it checks `--samples` and `--against`, so that bad usage is reported before any run."""

    def __init__(
        self, plan: Plan, head: AnalysedFile, base: AnalysedFile | None, options: CheckOptions
    ) -> None:
        self._head, self._base, self._options = head, base, options
        self.has_baseline = base is not None
        self._samples: dict[str | None, Path] = {}
        self._others: dict[str | None, AnalysedFile] = {}
        local_runs = [run for run in plan.runs if run.runner == LOCAL_RUNNER]
        sample_names = [run.samples for run in local_runs]
        sample_names += [scenario.samples for scenario in plan.scenarios.values() if scenario.samples]
        if not plan.runs and not sample_names:
            if options.samples or options.against:
                click.echo("The policy has no run, so --samples and --against are not used.", err=True)
            return
        self._samples = _paths_by_name("--samples", options.samples, sample_names)
        for path in set(self._samples.values()):
            _check_samples(path, head.report)
        others = _paths_by_name(
            "--against", options.against, (run.against for run in local_runs if run.against)
        )
        self._others = {name: options.analyze_other(path) for name, path in others.items()}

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
                done[key] = self._why_not_runnable(run) or self._run(run)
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

    def _run(self, planned: PlannedRun) -> Run:
        options = self._options
        own_sizes = Scenario(options.sizes.dims, options.sizes.shapes, self._head.report.summary.values)
        inputs = planned.inputs or own_sizes
        # The baseline also tells a broken model from unsuitable inputs, so every run is given it.
        other = self._others[planned.against] if planned.against else self._base
        has_samples = planned.samples is not None or planned.takes_default_samples
        with ExitStack() as cleanup:
            run = running.run_model(
                replace(_opened(self._head, cleanup), task=planned.task),
                against=_opened(other, cleanup) if other else None,
                samples=self._samples.get(planned.samples) if has_samples else None,
                sizes=inputs,
                limits=options.limits,
            ).run
        run.scenario = planned.scenario
        return run


def _analyze_at(file: AnalysedFile | None, planned: Sequence[PlannedFigures]) -> dict[str, ScenarioFigures]:
    if file is None or not planned:
        return {}
    with exit_if_not_a_model(file.path), opened_files(file.path) as (model, data):
        return analyze_scenarios(model, data, file.report, {each.scenario: each.sizes for each in planned})


def _opened(file: AnalysedFile, cleanup: ExitStack) -> "running.Model":
    model, data = cleanup.enter_context(opened_files(file.path))
    return running.Model(model, data, file.report, file.label)


def _paths_by_name(
    option: str, values: Sequence[str], wanted: Iterable[str | None]
) -> dict[str | None, Path]:
    """Reads values of the form NAME=PATH. A bare path serves the runs that name nothing, and a lone name."""
    names = set(wanted)
    named = sorted(name for name in names if name is not None)
    paths: dict[str | None, Path] = {}
    for value in values:
        name, separator, rest = value.partition("=")
        served: list[str | None]
        if separator and name in named:
            served, value = [name], rest
        elif None in names:
            served = [None, "default"]
        elif len(named) == 1:
            served = [named[0]]
        else:
            remedy = f"write NAME=PATH, with one of {', '.join(named)}."
            raise click.BadParameter(remedy if named else "no run of the policy takes it.", param_hint=option)
        if served[0] in paths:
            raise click.BadParameter("two paths are given for one run.", param_hint=option)
        if not os.path.exists(value):
            raise click.BadParameter(printable(f"{value} does not exist."), param_hint=option)
        paths = dict.fromkeys(served, Path(value)) | paths
    return paths


def _check_samples(path: Path, report: Report) -> None:
    try:
        check_fit(describe_samples(path), report.summary.inputs, report.summary.outputs)
    except (SamplesError, OSError) as error:
        raise click.BadParameter(printable(f"{path}: {error}"), param_hint="--samples") from None
