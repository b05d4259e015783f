"""What a diff says. Ids are those of each side's own report, so a graph can be coloured with them."""

from typing import Literal

from msgspec import field

from onnxray.report.base import Json, Record
from onnxray.report.compatibility import TargetVerdict
from onnxray.report.findings import Severity

BreakingCode = Literal[
    "input_added",
    "input_removed",
    "input_renamed",
    "input_retyped",
    "input_narrowed",
    "output_removed",
    "output_renamed",
    "output_reordered",
    "output_retyped",
    "output_reshaped",
    "labels_changed",
]
HarmlessCode = Literal[
    "input_widened",
    "input_redeclared",
    "input_reordered",
    "output_added",
    "output_redeclared",
    "output_rewired",
    "dim_renamed",
    "categories_changed",
]
WeightAspect = Literal["values", "dtype", "shape"]


class Change(Record):
    base: Json
    head: Json


class FigureChange(Record):
    base: int | None
    head: int | None
    delta: int | None
    complete: bool = True  # If false, a side is unknown or only a lower bound.

    @classmethod
    def of(cls, base: int | None, head: int | None, complete: bool = True) -> "FigureChange":
        if base is None or head is None:
            return cls(base, head, None, complete=False)
        return cls(base, head, head - base, complete)


def _unknown_change() -> FigureChange:
    return FigureChange.of(None, None)


class SummaryChanges(Record):
    file_bytes: FigureChange
    weight_bytes: FigureChange
    parameter_count: FigureChange
    node_count: FigureChange
    macs: FigureChange
    peak_activation_bytes: FigureChange
    opset: FigureChange
    ir_version: FigureChange
    working_memory_bytes: FigureChange = field(default_factory=_unknown_change)
    kv_cache_bytes_per_token: FigureChange = field(default_factory=_unknown_change)
    tree_count: FigureChange = field(default_factory=_unknown_change)
    tree_node_count: FigureChange = field(default_factory=_unknown_change)


class BreakingChange(Record):
    code: BreakingCode
    name: str
    message: str
    # What differs, as data. Acceptances recognise a change by this, its code and its name.
    details: dict[str, Json] = {}


class InterfaceChange(Record):
    """A change to the inputs or outputs that a caller survives."""

    code: HarmlessCode
    name: str
    message: str


class LoneNode(Record):
    """A node that only one side has: the head if added, the base if removed."""

    id: int
    name: str
    op_type: str
    domain: str
    module: str


class ChangedNode(Record):
    """`name`, `op_type`, `domain` and `module` are the head's."""

    base_id: int
    head_id: int
    name: str
    base_name: str
    op_type: str
    domain: str
    module: str
    # Constant inputs that act as attributes are here too, by their input's name or as "input N".
    attributes: dict[str, Change]
    # What it reads or hands on, where that changed: "input 1", "outputs", "body output 0".
    rewired: dict[str, Change]


class NodeChanges(Record):
    unchanged: int
    added: list[LoneNode]
    removed: list[LoneNode]
    changed: list[ChangedNode]


class Weight(Record):
    id: int
    name: str
    dtype: str | None
    shape: list[int]
    bytes: int
    module: str
    node_ids: list[int]  # The nodes that read it.


class ChangedWeight(Record):
    """`name` and `module` are the head's."""

    name: str
    module: str
    base: Weight
    head: Weight
    aspects: list[WeightAspect]
    # An estimate of |head - base| / |base| from a sample; None where the two cannot be compared so.
    distance: float | None


class WeightChanges(Record):
    unchanged: int
    added: list[Weight]
    removed: list[Weight]
    changed: list[ChangedWeight]
    unknown: list[ChangedWeight]  # Same type and shape, but one side's values could not be read.


class ModuleChange(Record):
    """A module in which something changed. Its figures include its children's; the root's path is ""."""

    path: str
    nodes_added: int
    nodes_removed: int
    nodes_changed: int
    weights_changed: int  # Added and removed ones too.
    weight_bytes: FigureChange
    macs: FigureChange
    dtype: Change  # The type of most of its parameters.

    @property
    def change_count(self) -> int:
        return self.nodes_added + self.nodes_removed + self.nodes_changed + self.weights_changed


class OperatorChange(Record):
    op_type: str
    domain: str
    count: FigureChange


class TargetChange(Record):
    target: str
    base: TargetVerdict
    head: TargetVerdict
    base_macs_share: float | None
    head_macs_share: float | None
    reason: str | None  # The head's first issue.


class FindingChange(Record):
    code: str
    severity: Severity
    message: str
    base_count: int
    head_count: int


class FindingChanges(Record):
    added: list[FindingChange]
    removed: list[FindingChange]
    changed: list[FindingChange]


class Diff(Record):
    """From the base to the head, in order of what matters."""

    identical: bool
    headline: str
    warnings: list[str]
    breaking: list[BreakingChange]
    interface: list[InterfaceChange]
    summary: SummaryChanges
    compatibility: list[TargetChange]
    findings: FindingChanges
    modules: list[ModuleChange]  # Parents come before their children.
    operators: list[OperatorChange]
    nodes: NodeChanges
    weights: WeightChanges
    metadata: dict[str, Change]
