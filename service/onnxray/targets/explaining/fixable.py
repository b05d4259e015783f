"""Adds the `onnxray fix` command to the advice of each issue that it can mend."""

import re
import shlex

from msgspec.structs import replace

from onnxray.report.compatibility import Issue
from onnxray.report.findings import fix_command
from onnxray.targets.catalog import builtin_targets
from onnxray.targets.judging.census import Census
from onnxray.targets.spec import Target
from onnxray.text.remedies import either

_MOST_DIMS = 4


def with_fix_command(issue: Issue, target: Target, census: Census, can_verify: bool) -> Issue:
    """Returns the issue with the command in its advice, or with no fix if none can be offered.

    It never changes `issue`, since a delegate shares the issues of the whole model with its CPU.
    """
    if issue.fix in ("none", "cleanup"):  # A finding's advice names the clean-up already.
        return issue
    if not can_verify or not issue.is_refusal:
        return replace(issue, fix="none")
    option = f"--target {target.id}" if target.id in builtin_targets() else f"--target {target.id}.yaml"
    if issue.fix == "dims":
        advice = either(issue.advice, f"Run {fix_command(f'{option} {_dim_options(census)}')}.")
    elif issue.fix == "rewrite":
        advice = either(
            issue.advice, f"Run {fix_command(option)}, which changes the nodes and verifies the result."
        )
    elif issue.node_id is None:
        advice = either(issue.advice, f"Try {fix_command(option)}.")
    else:
        advice = either(f"Try {fix_command(option)}.", issue.advice)
    return replace(issue, advice=advice)


def _dim_options(census: Census) -> str:
    """A name comes from the model, so one that a shell or Markdown would act on is not written out."""
    dims = census.report.summary.dims
    is_plain = all(re.fullmatch(r"[\w.\[\]]{1,60}", name, re.ASCII) for name in dims)
    if not dims or len(dims) > _MOST_DIMS or not is_plain:
        return "--dim NAME=SIZE"
    return " ".join(f"--dim {shlex.quote(name)}=SIZE" for name in dims)
