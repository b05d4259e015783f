"""`onnxray.check`: judge a model by a policy."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from onnxray import compare, gate
from onnxray.gate import (
    Acceptance,
    Baseline,
    Policy,
    PolicyError,
    apply_acceptances,
    default_policy,
    parse_policy,
)
from onnxray.gate.policy import MAX_POLICY_BYTES, needed_runs
from onnxray.library.check_evidence import AnalysedFile, CheckOptions, LocalExecutor
from onnxray.library.errors import FailedError
from onnxray.library.results import Shown
from onnxray.library.sources import (
    Dims,
    FilePath,
    ModelSource,
    SamplesSource,
    Shapes,
    Values,
    Workspace,
    input_sizes,
    one_or_many,
    run_limits,
    task_choice,
)
from onnxray.render.verdict import verdict_outline
from onnxray.report.runs import LOCAL_RUNNER, Run
from onnxray.running import RunLimits, RuntimeProcess
from onnxray.targets import Target, TargetError, builtin_targets, check_targets, correct_by_run, load_target
from onnxray.text.blocks import Block, Paragraph
from onnxray.text.cleaning import clean_text
from onnxray.text.suggestions import nearest_hint


class Verdict(Shown, gate.Verdict, dict=True, gc=True):
    name = "model"
    if TYPE_CHECKING:
        diff: compare.Diff | None = None  # From the baseline.
    else:
        diff = None  # An annotation would make it a field.

    def raise_for_status(self) -> None:
        """Raises an AssertionError that lists the broken rules and their causes, unless the model has `passed`."""
        __tracebackhide__ = True  # For pytest.
        if not self.passed:
            raise FailedError(str(self))

    def outline(self) -> list[Block]:
        changes = [Paragraph(self.diff.headline, "Changes")] if self.diff else []
        return [*verdict_outline(self, self.name), *changes]

    def _gist(self) -> str:
        return self.headline


def check(
    model: ModelSource,
    baseline: ModelSource | None = None,
    policy: FilePath | Mapping[str, Any] | None = None,
    *,
    samples: SamplesSource = None,
    task: str | None = None,
    against: ModelSource | Sequence[str] | Mapping[str, ModelSource] | None = None,
    target: FilePath | Sequence[FilePath] = (),
    accept: str | None = None,
    dims: Dims = None,
    shapes: Shapes = None,
    values: Values = None,
    timeout: float = RunLimits.seconds,
    memory: int | str = RunLimits.memory_bytes,
) -> Verdict:
    """Judges the model by a policy: a path, YAML text or a dict. By default it forbids any error.

    The model is run only if the policy needs that. Where the policy names several sets of samples, or several
    models to run against, give a dict of them by those names. `target` holds the files of your own targets.
    """
    sizes, limits = input_sizes(dims, shapes, values), run_limits(timeout, memory)
    chosen_task = task_choice(task)
    policy_file = _policy_file(policy)
    rules = _read_policy(policy_file) if policy_file else _parse_policy(policy)
    targets = _own_targets(rules, policy_file, [Path(each) for each in one_or_many(target)])
    with Workspace() as workspace, ExitStack() as cleanup:
        file, process = workspace.model(model), None
        base_file = None if baseline is None else workspace.model(baseline, "base")
        if any(rule.runner == LOCAL_RUNNER for rule in needed_runs(rules)):
            process = cleanup.push(RuntimeProcess(limits=limits))
            process.start_early(file.path, base_file.path if base_file else None)
        options = CheckOptions(workspace, file, samples, against, sizes, limits, chosen_task, process)
        head = options.analyze()
        base = None if base_file is None else options.analyze_other(base_file)
        verdict = _judge(rules, targets, head, base, options)
    # A blank reason accepts nothing, so a pipeline can pass a variable that is usually empty.
    if reason := clean_text(accept or "").strip():
        failed = [result.rule for result in verdict.results if result.status == "failed"]
        verdict = apply_acceptances(verdict, [Acceptance(reason, failed)])
    return Verdict.of(verdict, name=head.label, diff=compare.diff(base.report, head.report) if base else None)


def _judge(
    policy: Policy,
    targets: dict[str, Target],
    head: AnalysedFile,
    base: AnalysedFile | None,
    options: CheckOptions,
) -> gate.Verdict:
    report = head.report
    if targets:
        for name, entry in zip(targets, check_targets(report, targets.values()), strict=True):
            report.compatibility.append(msgspec.structs.replace(entry, target=name))
    needed = gate.plan(policy, report.summary)
    evidence = needed.gather(LocalExecutor(needed, head, base, options))
    for run in evidence.runs:
        if isinstance(run, Run):
            report.compatibility = correct_by_run(report.compatibility, run)
    baseline = None if base is None else Baseline(base.label, base.report)
    return gate.check(
        policy, report, baseline, first_version=base is None, runs=evidence.runs, scenarios=evidence.scenarios
    )


def _policy_file(policy: object) -> Path | None:
    """A string is a policy's text if it has a colon, as every rule has, and names no file."""
    if isinstance(policy, str) and ":" in policy and not os.path.exists(policy):
        return None
    return Path(policy) if isinstance(policy, str | os.PathLike) else None


def _parse_policy(policy: Any) -> Policy:
    if policy is None:
        return default_policy()
    if not isinstance(policy, str | bytes | Mapping):
        raise TypeError(f"A policy is a path, text or a dict, not {type(policy).__name__}.")
    return parse_policy(policy)


def _read_policy(path: Path) -> Policy:
    try:
        with path.open("rb") as file:
            return parse_policy(file.read(MAX_POLICY_BYTES + 1))
    except (PolicyError, OSError) as error:
        raise PolicyError(f"{path}: {error}") from None


def _own_targets(policy: Policy, policy_file: Path | None, files: Sequence[Path]) -> dict[str, Target]:
    """Returns the policy's targets that are not built in, by the names that it gives them."""
    builtin = builtin_targets()
    given = {path.stem: path for path in files}
    targets = {}
    for required in policy.targets:
        name = required.target
        if name in builtin:
            continue
        path = given.get(name, (policy_file.parent if policy_file else Path()) / name)
        if not os.path.isfile(path):  # Unlike Path.is_file, it does not raise for a name that is too long.
            if name.lower() in builtin:
                required.target = name.lower()
                continue
            hint = f"{nearest_hint(name, [*builtin, *given])} Give a target of your own with --target FILE."
            raise PolicyError(f'{policy_file or "The policy"}: targets: unknown target "{name}".{hint}')
        try:
            targets[name] = load_target(str(path.absolute()))
        except TargetError as error:
            raise PolicyError(f"{path}: {error}") from None
    return targets
