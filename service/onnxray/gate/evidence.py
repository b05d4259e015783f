"""Which runs and scenarios a policy needs, and why one of them can be missing.

`plan` decides what is needed, for `onnxray check` and the service alike. Each has an `Executor` that only supplies it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple, Protocol

from onnxray.gate.policy import Forbidden, Policy, RunRule, ScenarioRule, needed_runs, needed_scenarios
from onnxray.report.base import Record
from onnxray.report.graph import Port
from onnxray.report.runs import LOCAL_RUNNER, Gap, Run, TaskChoice
from onnxray.report.scenarios import Scenario, ScenarioFigures
from onnxray.report.structure import Summary
from onnxray.samples import SampleSummary, first_input_shapes


class Why(Enum):
    """The three reasons for which evidence can be missing."""

    MODEL_FAULT = "model_fault"  # The model is at fault, so trying again gives the same answer.
    # A process, a disk or a runner failed. That says nothing about the model.
    MACHINE_FAULT = "machine_fault"
    GAP = "gap"  # It cannot be had with these files, samples, settings or limits.


class Missing(NamedTuple):  # Not a Record: msgspec cannot decode a union of two untagged ones.
    """Stands in for a run, or for a scenario's sizes or figures, that could not be had."""

    why: Why
    message: str
    by_nature: bool = False  # A gap that no build can close: the model cannot be run here, or runs are off.


class EvidenceLostError(Exception):
    """A machine failed, so there is no verdict: a rule that can fail the build lacks its run or its figures."""


class ScenarioEvidence(Record):
    """The figures of a version and of its baseline at the same sizes."""

    head: ScenarioFigures | Missing
    base: ScenarioFigures | Missing | None = None  # None if there is no baseline, or no limit needs it.


class Evidence(Record):
    """All that a verdict rests on, besides the reports."""

    runs: list[Run | Missing]  # One for each of the plan's runs. If it has none, perhaps the usual run.
    scenarios: dict[str, ScenarioEvidence]


@dataclass(frozen=True)
class PlannedRun:
    runner: str = LOCAL_RUNNER
    samples: str | None = None  # The name of a sample set.
    against: str | None = None  # None is the baseline.
    compares: bool = False  # Whether a limit needs the other version.
    scenario: str | None = None
    inputs: Scenario | None = None  # The scenario's sizes, once they are known. None is the version's own.
    decisive: bool = True  # Whether a rule that needs it can fail the build.
    task: TaskChoice | None = None
    rule: RunRule = field(default_factory=RunRule)  # These two say which of its stages a verdict needs.
    forbid: Sequence[Forbidden] = ()
    seeks_attribute: bool = False  # Also on a stored set, whose expected outputs belong to other weights.

    @property
    def takes_default_samples(self) -> bool:
        """The default samples have sizes of their own, so a scenario's run does not take them."""
        return self.samples is None and self.scenario is None


class PlannedFigures(NamedTuple):
    scenario: str
    sizes: Scenario
    of_baseline: bool


class Executor(Protocol):
    """Supplies the evidence for one version and its baseline. Lists are answered in their order."""

    @property
    def has_baseline(self) -> bool: ...

    def automatic_scenarios(self) -> Mapping[str, Scenario]: ...

    def describe_samples(self, name: str) -> SampleSummary | None:
        """Returns None if there is no such sample set."""

    def figures(self, planned: Sequence[PlannedFigures]) -> Sequence[ScenarioFigures | Missing]: ...

    def runs(self, planned: Sequence[PlannedRun]) -> Sequence[Run | Missing]: ...

    def run_at_hand(self) -> Run | None:
        """Returns an ended run on the version's own samples and sizes, for a policy that needs none."""


@dataclass(frozen=True)
class Plan:
    runs: list[PlannedRun]  # One for each entry of `run`, or one for the forbidden findings of a run.
    scenarios: dict[str, ScenarioRule]
    model_inputs: list[Port]

    def gather(self, executor: Executor) -> Evidence:
        """Gets the scenarios' figures from the executor, and then the runs, whose sizes depend on them.

        Raises EvidenceLostError if the verdict would depend on a machine's failure.
        """
        sizes = self._scenario_sizes(executor)
        scenarios = self._scenario_figures(sizes, executor)
        for name, figures in scenarios.items():
            _require_not_lost(figures.head, f'The scenario "{name}" could not be computed')
            _require_not_lost(figures.base, f'The scenario "{name}" could not be computed for the baseline')
        if not self.runs:
            usual = executor.run_at_hand()
            return Evidence([] if usual is None else [usual], scenarios)
        sized = [_with_inputs(run, sizes, scenarios) for run in self.runs]
        done = iter(executor.runs([run for run in sized if isinstance(run, PlannedRun)]))
        runs = [run if isinstance(run, Missing) else next(done) for run in sized]
        for planned, run in zip(self.runs, runs, strict=True):
            if planned.decisive:
                _require_not_lost(why_missing(run), "The model could not be run")
        return Evidence(runs, scenarios)

    def _scenario_sizes(self, executor: Executor) -> dict[str, Scenario | Missing]:
        automatic = executor.automatic_scenarios() if self.scenarios else {}
        sizes = {}
        for name, rule in self.scenarios.items():
            samples = executor.describe_samples(rule.samples) if rule.samples else None
            sizes[name] = scenario_sizes(name, rule, automatic, self.model_inputs, samples)
        return sizes

    def _scenario_figures(
        self, sizes: Mapping[str, Scenario | Missing], executor: Executor
    ) -> dict[str, ScenarioEvidence]:
        planned = []
        for name, each in sizes.items():
            if isinstance(each, Scenario):
                planned.append(PlannedFigures(name, each, of_baseline=False))
                if executor.has_baseline and self.scenarios[name].compares:
                    planned.append(PlannedFigures(name, each, of_baseline=True))
        keys = [(each.scenario, each.of_baseline) for each in planned]
        found = dict(zip(keys, executor.figures(planned), strict=True))
        return {
            name: ScenarioEvidence(each)
            if isinstance(each, Missing)
            else ScenarioEvidence(found[name, False], found.get((name, True)))
            for name, each in sizes.items()
        }


def plan(policy: Policy, summary: Summary) -> Plan:
    """Returns the runs and scenarios that the policy needs of a model. For a bundle, pass a part's policy."""
    runs = [_planned(rule, policy) for rule in needed_runs(policy)]
    return Plan(runs, needed_scenarios(policy), summary.inputs)


def why_missing(run: Run | Missing) -> Missing | None:
    """Returns why a run says nothing about the model. None if it ran, failed or was refused."""
    if isinstance(run, Missing):
        return run
    if run.outcome is None:
        return Missing(Why.GAP, "its run has not ended")
    if run.outcome != "not_tried":
        return None
    if run.error is None:
        return Missing(Why.GAP, "no reason was given")
    why = Why.MACHINE_FAULT if run.error.cause == "machine" else Why.GAP
    return Missing(why, f"{run.error.message} {run.error.advice}".strip(), run.error.cause == "unsupported")


def gaps_of(run: Run) -> list[Gap]:
    """Returns what the run left undone. Release 0.2.0 listed no gaps, so all that it cut short counts."""
    if run.gaps is not None:
        return run.gaps
    gaps = [Gap("checks", each.message, each.advice) for each in run.findings if each.code == "cut_short"]
    return [*gaps, Gap("comparison", run.not_compared)] if run.not_compared else gaps


def _require_not_lost(evidence: ScenarioFigures | Missing | None, what: str) -> None:
    if isinstance(evidence, Missing) and evidence.why is Why.MACHINE_FAULT:
        reason = evidence.message.rstrip(". ")
        raise EvidenceLostError(
            f"{what}: {reason}. That says nothing about the model, so there is no verdict."
        )


def scenario_sizes(
    name: str,
    given: Scenario,
    automatic: Mapping[str, Scenario],
    inputs: list[Port],
    samples: SampleSummary | None,
) -> Scenario | Missing:
    """Returns the scenario with its sizes filled in. `samples` describes the set that it names, if that exists.

    Without `dims` and `shapes`, it has the shapes of its samples' first case. With nothing at all, it is the
    automatic scenario of its name.
    """
    if given.samples is not None and not (given.dims or given.shapes):
        if samples is None:
            source = f'takes its sizes from the samples "{given.samples}"'
            return Missing(Why.GAP, f'The scenario "{name}" {source}, which are missing.')
        return Scenario({}, _dynamic_input_shapes(samples, inputs), given.values, given.samples)
    if given.dims or given.shapes or given.values:
        return Scenario(given.dims, given.shapes, given.values, given.samples)
    return automatic.get(name) or Missing(
        Why.GAP,
        f'This model has no automatic scenario "{name}", since no KV cache for that step was recognised. '
        "Give the scenario dims.",
    )


def usable(figures: ScenarioFigures | Missing) -> ScenarioFigures | Missing:
    """Returns the figures, unless the model did not take the sizes that were asked for, as with a misspelt dim."""
    if isinstance(figures, ScenarioFigures) and figures.findings:
        return Missing(Why.GAP, " ".join(finding.message for finding in figures.findings))
    return figures


def run_inputs(sizes: Scenario, figures: ScenarioFigures | Missing) -> Scenario | Missing:
    """Returns the inputs that put a run at the same sizes as a scenario's figures."""
    figures = usable(figures)
    if isinstance(figures, Missing):
        return figures
    if sizes.shapes:
        return sizes
    # Every dimension, since a run would take those that are left out from the version's own sizes.
    return Scenario(figures.summary.dims, {}, sizes.values, sizes.samples)


def _planned(rule: RunRule, policy: Policy) -> PlannedRun:
    scenario = policy.scenarios.get(rule.scenario or "")
    samples = rule.samples or (scenario.samples if scenario else None)
    forbids_findings = any(each.level == "fail" and each.covers_runs for each in policy.forbid)
    decisive = rule.can_fail or (forbids_findings and not rule.is_on_optional_device)
    return PlannedRun(
        rule.runner,
        samples,
        rule.against,
        rule.compares,
        rule.scenario,
        decisive=decisive,
        task=rule.task,
        rule=rule,
        forbid=policy.forbid,
    )


def _with_inputs(
    run: PlannedRun, sizes: Mapping[str, Scenario | Missing], scenarios: Mapping[str, ScenarioEvidence]
) -> PlannedRun | Missing:
    if run.scenario is None:
        return run
    inputs = sizes[run.scenario]
    if isinstance(inputs, Scenario):
        inputs = run_inputs(inputs, scenarios[run.scenario].head)
    return inputs if isinstance(inputs, Missing) else replace(run, inputs=inputs)


def _dynamic_input_shapes(samples: SampleSummary, inputs: list[Port]) -> dict[str, list[int]]:
    """Returns the first case's shape for each input that has a dynamic dimension."""
    shapes = first_input_shapes(samples, inputs)
    fixed = {
        port.name
        for port in inputs
        if port.shape is not None and all(isinstance(axis, int) for axis in port.shape)
    }
    return {name: shape for name, shape in shapes.items() if name not in fixed}
