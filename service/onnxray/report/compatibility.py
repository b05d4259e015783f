"""Whether a model runs on a deployment target."""

from typing import Literal

from onnxray.report.base import Record

Verdict = Literal["runs", "partial", "blocked", "unknown"]


class Issue(Record):
    """One cause, named by the first node that it affects."""

    node_id: int | None
    node: str | None
    op_type: str | None
    reason: str
    advice: str | None
    node_ids: list[int]


class Compatibility(Record):
    target: str
    verdict: Verdict
    basis: Literal["measured", "documented"]
    node_share: float | None
    macs_share: float | None
    partitions: int | None
    issues: list[Issue]
