"""`onnxray check`: the gate on local files, with no server."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from onnxray.cli.local.check_evidence import CheckOptions, LocalExecutor
from onnxray.cli.local.common import MODEL_FILE, MachineFailed, print_json, print_outline
from onnxray.cli.options import limit_options, size_options
from onnxray.compare import Diff, diff
from onnxray.gate import (
    Acceptance,
    Baseline,
    EvidenceLostError,
    Policy,
    PolicyError,
    Verdict,
    apply_acceptances,
    check,
    default_policy,
    parse_policy,
    plan,
)
from onnxray.gate.policy import MAX_POLICY_BYTES
from onnxray.gate.verdict import RuleResult
from onnxray.render.comment import verdict_comment
from onnxray.render.verdict import verdict_junit, verdict_markdown, verdict_outline
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Run
from onnxray.running import RunLimits
from onnxray.targets import Target, TargetError, builtin_targets, check_targets, correct_by_run, load_target
from onnxray.text.blocks import Paragraph
from onnxray.text.cleaning import clean_text, printable
from onnxray.text.suggestions import nearest_hint

_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, path_type=Path)
_HOW_TO_ACCEPT = 'onnxray check ... --accept "reason"'


class BadInput(click.ClickException):
    exit_code = 2


@click.command("check")
@click.argument("file", type=MODEL_FILE)
@click.option(
    "--baseline",
    type=MODEL_FILE,
    help="The model to compare with. Without it, the rules that need one are skipped.",
)
@click.option(
    "--policy", "policy_file", type=_INPUT, help="The rules, in YAML or JSON. Default: forbid any error."
)
@size_options
@click.option(
    "--samples", multiple=True, metavar="[NAME=]PATH", help="Inputs for the policy's runs and scenarios."
)
@click.option(
    "--against", multiple=True, metavar="[NAME=]FILE", help="The model that a run's `against` names."
)
@click.option(
    "--target",
    "target_files",
    multiple=True,
    type=_INPUT,
    help="A target of your own, which the policy lists by the file's name without its extension.",
)
@limit_options("run", RunLimits.seconds)
@click.option("--accept", metavar="REASON", help="Let the model through the rules that it fails.")
@click.option("--markdown", type=_OUTPUT, help="Write the verdict and what changed here, for a comment.")
@click.option("--junit", type=_OUTPUT, help="Write the verdict here as JUnit XML.")
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
def command(
    file: Path,
    baseline: Path | None,
    policy_file: Path | None,
    sizes: InputSizes,
    samples: tuple[str, ...],
    against: tuple[str, ...],
    target_files: tuple[Path, ...],
    timeout: int,
    memory: int,
    accept: str | None,
    markdown: Path | None,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Judge FILE by a policy, with no server. The model is run only if the policy needs that.

    Exits 0 if it passed, 1 if the policy failed, 2 on bad usage, a bad policy or bad samples, 3 if a
    file is not a model, and 4 if this machine failed, as when its disk is full.
    """
    subject = clean_text(file.name)
    # This finds a path that cannot be written before the work, and leaves no older build's verdict.
    _write(markdown, "")
    _write(junit, "")
    try:
        policy = _read_policy(policy_file) if policy_file else default_policy()
        targets = _own_targets(policy, policy_file, target_files) if policy_file else {}
        options = CheckOptions(file, samples, against, sizes, RunLimits(timeout, memory))
        verdict, changes = _judge(policy, targets, baseline, options)
    except click.ClickException as error:
        failure = RuleResult("check", False, "failed", error.message)
        unjudged = Verdict(False, None, "Failed before the policy could be checked.", [failure])
        _write(markdown, verdict_markdown(unjudged, subject))
        _write(junit, verdict_junit(unjudged, subject))
        raise
    # A blank reason accepts nothing, so a pipeline can pass a variable that is usually empty.
    if reason := clean_text(accept or "").strip():
        failed = [result.rule for result in verdict.results if result.status == "failed"]
        verdict = apply_acceptances(verdict, [Acceptance(reason, failed)])
    _write(markdown, verdict_comment(verdict, subject, diff=changes, accept_command=_HOW_TO_ACCEPT))
    _write(junit, verdict_junit(verdict, subject))
    if as_json:
        print_json(verdict)
    else:
        summary = [Paragraph(changes.headline, "Changes")] if changes else []
        print_outline([*verdict_outline(verdict, subject), *summary])
    sys.exit(0 if verdict.passed else 1)


def _judge(
    policy: Policy, targets: dict[str, Target], baseline_file: Path | None, options: CheckOptions
) -> tuple[Verdict, Diff | None]:
    head = options.analyze()
    base = None if baseline_file is None else options.analyze_other(baseline_file)
    report = head.report
    if targets:
        for name, entry in zip(targets, check_targets(report, targets.values()), strict=True):
            report.compatibility.append(msgspec.structs.replace(entry, target=name))
    needed = plan(policy, report.summary)
    try:
        evidence = needed.gather(LocalExecutor(needed, head, base, options))
    except EvidenceLostError as error:
        raise MachineFailed(printable(str(error))) from None
    for run in evidence.runs:
        if isinstance(run, Run):
            report.compatibility = correct_by_run(report.compatibility, run)
    baseline = None if base is None else Baseline(base.label, base.report)
    verdict = check(
        policy, report, baseline, first_version=base is None, runs=evidence.runs, scenarios=evidence.scenarios
    )
    return verdict, diff(base.report, report) if base else None


def _read_policy(path: Path) -> Policy:
    try:
        with path.open("rb") as file:
            return parse_policy(file.read(MAX_POLICY_BYTES + 1))
    except (PolicyError, OSError) as error:
        raise BadInput(printable(f"{path}: {error}")) from None


def _own_targets(policy: Policy, policy_file: Path, files: Sequence[Path]) -> dict[str, Target]:
    """Returns the policy's targets that are not built in, by the names that it gives them."""
    builtin = builtin_targets()
    given = {path.stem: path for path in files}
    targets = {}
    for required in policy.targets:
        name = required.target
        if name in builtin:
            continue
        path = given.get(name, policy_file.parent / name)
        if not os.path.isfile(path):  # Unlike Path.is_file, it does not raise for a name that is too long.
            if name.lower() in builtin:
                required.target = name.lower()
                continue
            hint = f"{nearest_hint(name, [*builtin, *given])} Give a target of your own with --target FILE."
            raise BadInput(printable(f'{policy_file}: targets: unknown target "{name}".{hint}'))
        try:
            targets[name] = load_target(str(path.absolute()))
        except TargetError as error:
            raise BadInput(printable(f"{path}: {error}")) from None
    return targets


def _write(path: Path | None, text: str) -> None:
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(printable(f"{path} cannot be written: {error.strerror}.")) from None
