"""Whether a model runs on a deployment target."""

from typing import Literal

from onnxray.report.base import Record

TargetVerdict = Literal["runs", "partial", "blocked", "unknown"]
TargetKind = Literal["runtime", "delegate"]
Basis = Literal["measured", "documented"]
Effect = Literal["blocks", "unknown", "falls_back", "warning"]
# What a target's facts cover: operator names alone; some limits too; element types as well.
Coverage = Literal["names", "limits", "types"]
# What `onnxray fix` does about an issue: nothing, its usual clean-up, fix the dynamic dimensions, rewrite or
# retype the nodes, or convert the model (to another opset or IR version, or by inlining its functions).
FixKind = Literal["none", "cleanup", "dims", "rewrite", "convert"]


class Issue(Record):
    """One cause, named by the first node that it affects. A cause in the model as a whole has no node."""

    node_id: int | None
    node: str | None
    op_type: str | None
    reason: str
    advice: str | None
    node_ids: list[int]
    code: str = "operator"  # docs/targets.md lists the codes.
    effect: Effect = "blocks"
    node_count: int = 0
    macs: int = 0
    cut_count: int = 0  # How many of its nodes run on the CPU between two accelerated partitions.
    fix: FixKind | None = None  # None in a verdict that 0.2.0 or earlier stored.


class Placement(Record):
    verdict: TargetVerdict
    node_share: float | None
    macs_share: float | None
    partitions: int | None
    node_total: int | None = None


class Compatibility(Record):
    """Shares run from 0 to 1, over the nodes that are left once the target has folded what it can."""

    target: str
    verdict: TargetVerdict
    basis: Basis
    node_share: float | None
    macs_share: float | None
    partitions: int | None  # Delegates only.
    issues: list[Issue]  # The gravest first.
    title: str = ""
    kind: TargetKind = "runtime"
    version: str | None = None  # Of the product that the facts describe.
    coverage: Coverage = "names"
    message: str = ""  # The verdict and how far it holds, in a sentence. Show it beside the verdict.
    caveats: list[str] = []  # Limits that were not checked.
    cut_node_ids: list[int] = []  # The nodes that run on the CPU between two accelerated partitions.
    # The same figures if the input shapes were fixed. None if they are fixed already.
    if_fixed: Placement | None = None
    # Whether ONNX Runtime loads the model for this target. None in a verdict that 0.1.0 stored.
    onnx_runtime: bool | None = None
    # The run whose real load confirmed or corrected this verdict. None for a prediction.
    confirmed_by_run: int | None = None
    # How many nodes `node_share` is a share of. None without a share, and in a verdict of an earlier release.
    node_total: int | None = None
