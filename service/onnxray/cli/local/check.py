"""`onnxray check`: the gate on local files, with no server."""

import sys
from pathlib import Path

import click

from onnxray.cli.local.common import MODEL, BadInput, exit_codes, print_json, print_outline
from onnxray.cli.options import limit_options, size_options, task_option
from onnxray.gate import EvidenceLostError, PolicyError, Verdict
from onnxray.gate.verdict import RuleResult
from onnxray.library.check import check
from onnxray.library.remote import is_address, without_secrets
from onnxray.render.comment import verdict_comment
from onnxray.render.verdict import verdict_junit, verdict_markdown
from onnxray.report.input_sizes import InputSizes
from onnxray.running import RunLimits
from onnxray.text.cleaning import clean_text, printable

_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, path_type=Path)
_HOW_TO_ACCEPT = 'onnxray check ... --accept "reason"'


@click.command("check")
@click.argument("file", type=MODEL)
@click.option(
    "--baseline",
    type=MODEL,
    help="The model to compare with. Without it, the rules that need one are skipped.",
)
@click.option(
    "--policy", "policy_file", type=_INPUT, help="The rules, in YAML or JSON. Default: forbid any error."
)
@size_options
@click.option(
    "--samples", multiple=True, metavar="[NAME=]PATH", help="Inputs for the policy's runs and scenarios."
)
@task_option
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
    file: str,
    baseline: str | None,
    policy_file: Path | None,
    sizes: InputSizes,
    samples: tuple[str, ...],
    task: str | None,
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
    subject = clean_text(Path(without_secrets(file) if is_address(file) else file).name)
    # This finds a path that cannot be written before the work, and leaves no older build's verdict.
    _write(markdown, "")
    _write(junit, "")
    try:
        with exit_codes(bad_input=(PolicyError,), machine_failed=(EvidenceLostError,)):
            verdict = check(
                file,
                baseline,
                policy_file,
                samples=samples,
                task=task,
                against=against,
                target=target_files,
                accept=accept,
                dims=sizes.dims,
                shapes=sizes.shapes,
                values=sizes.values,
                timeout=timeout,
                memory=memory,
            )
    except click.ClickException as error:
        failure = RuleResult("check", False, "failed", error.message)
        unjudged = Verdict(False, None, "Failed before the policy could be checked.", [failure])
        _write(markdown, verdict_markdown(unjudged, subject))
        _write(junit, verdict_junit(unjudged, subject))
        raise
    _write(markdown, verdict_comment(verdict, subject, diff=verdict.diff, accept_command=_HOW_TO_ACCEPT))
    _write(junit, verdict_junit(verdict, subject))
    if as_json:
        print_json(verdict)
    else:
        print_outline(verdict.outline())
    sys.exit(0 if verdict.passed else 1)


def _write(path: Path | None, text: str) -> None:
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(printable(f"{path} cannot be written: {error.strerror}.")) from None
