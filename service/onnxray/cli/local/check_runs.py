"""The runs that `onnxray check` makes for a policy."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click
from msgspec.structs import replace

from onnxray import running
from onnxray.cli.local.analysing import analyze_or_exit, model_files
from onnxray.gate import Baseline, Policy, RunRule, ScenarioEvidence, needed_runs
from onnxray.gate.policy import forbids_a_severity
from onnxray.report import Report
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import LOCAL_RUNNER, Run
from onnxray.report.scenarios import Scenario
from onnxray.samples import SamplesError, check_fit, describe_samples
from onnxray.text.cleaning import clean_text, printable


@dataclass(frozen=True)
class RunInputs:
    """The files and sizes, as they were given on the command line."""

    file: Path
    baseline: Path | None
    samples: Sequence[str]
    against: Sequence[str]
    sizes: InputSizes

    def label(self, other: Path) -> str:
        """Returns another model's file name, or its path if the checked file has the same name."""
        return clean_text(str(other) if other.name == self.file.name else other.name)

    def analyze(self, path: Path) -> Report:
        return analyze_or_exit(path, self.sizes)


def given_samples(policy: Policy, inputs: RunInputs, report: Report) -> dict[str | None, Path]:
    """Returns the samples of the policy's runs and scenarios by name, once they are known to fit the model."""
    rules = _runs_to_make(policy)
    wanted = [_samples_of(rule, policy) for rule in rules if rule.runner == LOCAL_RUNNER]
    wanted += [scenario.samples for scenario in policy.scenarios.values() if scenario.samples]
    if not rules and not wanted:
        if inputs.samples or inputs.against:
            click.echo("The policy has no run, so --samples and --against are not used.", err=True)
        return {}
    samples = _paths_by_name("--samples", inputs.samples, wanted)
    for path in set(samples.values()):
        _check_samples(path, report)
    return samples


def perform_runs(
    policy: Policy,
    inputs: RunInputs,
    report: Report,
    baseline: Baseline | None,
    samples: dict[str | None, Path],
    scenarios: Mapping[str, ScenarioEvidence],
) -> list[Run | str]:
    """Returns a run for each that the policy needs, or a text that says why there is none."""
    rules = [replace(rule, samples=_samples_of(rule, policy)) for rule in _runs_to_make(policy)]
    if not rules:
        return []
    local = [rule for rule in rules if rule.runner == LOCAL_RUNNER]
    others = _paths_by_name("--against", inputs.against, (rule.against for rule in local if rule.against))

    with ExitStack() as cleanup:
        head = _model(inputs.file, report, clean_text(inputs.file.name), cleanup)
        # The baseline also tells a broken model from unsuitable inputs, so it is given to every run.
        bases: dict[str | None, running.Model] = {}
        if baseline is not None and inputs.baseline is not None:
            bases[None] = _model(inputs.baseline, baseline.report, baseline.label, cleanup)
        for name, path in others.items():
            bases[name] = _model(path, inputs.analyze(path), inputs.label(path), cleanup)

        own_sizes = Scenario(inputs.sizes.dims, inputs.sizes.shapes, report.summary.values)
        done: dict[tuple[str | None, ...], Run] = {}
        runs: list[Run | str] = []
        for rule in rules:
            sizes = own_sizes if rule.scenario is None else scenarios[rule.scenario].run_inputs()
            if isinstance(sizes, str):
                runs.append(sizes)
                continue
            if reason := _why_not_runnable(rule, samples, others):
                runs.append(reason)
                continue
            key = rule.samples, rule.against, rule.scenario
            if key not in done:
                done[key] = running.run_model(
                    head,
                    against=bases.get(rule.against),
                    # The default samples have sizes of their own, so they cannot stand in for a scenario's.
                    samples=None if rule.scenario and not rule.samples else samples.get(rule.samples),
                    dims=sizes.dims,
                    shapes=sizes.shapes,
                    values=sizes.values,
                ).run
                done[key].scenario = rule.scenario
            runs.append(done[key])
        return runs


def _samples_of(rule: RunRule, policy: Policy) -> str | None:
    scenario = policy.scenarios.get(rule.scenario or "")
    return rule.samples or (scenario.samples if scenario else None)


def _why_not_runnable(
    rule: RunRule, samples: dict[str | None, Path], others: dict[str | None, Path]
) -> str | None:
    if rule.runner != LOCAL_RUNNER:
        return f'the runner "{rule.runner}" needs the service, so use onnxray push'
    if rule.samples is not None and rule.samples not in samples:
        return f'the samples "{rule.samples}" were not given. Pass them with --samples'
    if rule.against is not None and rule.against not in others:
        return f'the model "{rule.against}" was not given. Pass its file with --against'
    return None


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


def _model(path: Path, report: Report, name: str, cleanup: ExitStack) -> "running.Model":
    model, data = cleanup.enter_context(model_files(path))
    return running.Model(model, data, report, name)


def _runs_to_make(policy: Policy) -> list[RunRule]:
    """Returns the runs to make. The service runs every upload, so a rule on severities sees a run here too."""
    return needed_runs(policy) or ([RunRule()] if forbids_a_severity(policy) else [])
