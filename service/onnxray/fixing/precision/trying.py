"""What the searches for float16 and for int8 share: running a draft, and asking the target about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from onnxray.fixing.draft.graphs import name_of, subgraphs
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.verify.branches import unreached_values
from onnxray.fixing.verify.goals import Shortfall
from onnxray.fixing.verify.recording import explain
from onnxray.fixing.verify.reference import Original
from onnxray.report import Report
from onnxray.report.compatibility import Effect
from onnxray.report.graph import Node
from onnxray.running import Model
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.staging import StagedModel
from onnxray.targets import Target, check_targets

KEPT_FOR_THE_GOAL = "Kept {} in float32, as the outputs would otherwise miss the goal."


def stage(draft: Draft, folder: Path, report: Report | None = None) -> StagedModel:
    """Returns the draft ready to run, with its weights left where they lie. `report` saves analysing it again."""
    path = folder / "draft.onnx"
    path.write_bytes(draft.proto().SerializeToString())
    model = Model(path, dict(draft.weights.files), report or draft.analyse().report, "the draft")
    return StagedModel(model, folder / "staged", draft.process)


@contextmanager
def explaining_failures(draft: Draft, staged: StagedModel, precision: str) -> Iterator[None]:
    try:
        yield
    except RuntimeFailure as failure:
        found = explain(f"The model could not be run in {precision}", staged, failure)
        raise CannotFixError(draft.obstacle(found.reason, None, found.nodes)) from None


def only_reached(
    draft: Draft, nodes: list[ir.Node], in_float: StagedModel, reference: Original, precision: str
) -> list[ir.Node]:
    """Returns the nodes that some trial runs, and whose effect an output shows. Raises CannotFixError if none is."""
    nodes = _only_shown(draft, nodes, reference.empty_outputs, precision)
    if len(in_float.report.graphs) == 1:
        return nodes
    values = unreached_values(in_float, reference.trials_with("sizes"))
    unreached = [name_of(node) for node in nodes if name_of(node.outputs[0]) in values]
    draft.changes.add(
        "kept_in_float", "Kept {} in float32, as no input that was tried reaches them.", "node", unreached
    )
    if len(unreached) == len(nodes):
        reason = f"The nodes that could be converted to {precision} lie in a branch that no input took."
        raise CannotFixError(draft.obstacle(reason, "Give samples that take it.", unreached))
    return [node for node in nodes if name_of(node.outputs[0]) not in values]


def _only_shown(
    draft: Draft, nodes: list[ir.Node], empty_outputs: list[str], precision: str
) -> list[ir.Node]:
    if not empty_outputs:
        return nodes
    filled = [value for value in draft.model.graph.outputs if name_of(value) not in empty_outputs]
    pending, shown = [maker for value in filled if (maker := value.producer())], set[ir.Node]()
    while pending:
        if (node := pending.pop()) not in shown:
            shown.add(node)
            pending += [*node.predecessors(), *(inner for graph in subgraphs(node) for inner in graph)]
    hidden = [name_of(node) for node in nodes if node not in shown]
    if len(hidden) == len(nodes):
        reason = f"The nodes that could be converted to {precision} feed only outputs that were always empty."
        raise CannotFixError(
            draft.obstacle(reason, "Give samples for which the model has an answer.", hidden)
        )
    text = "Kept {} in float32, as they feed only outputs that were always empty."
    draft.changes.add("kept_in_float", text, "node", hidden)
    return [node for node in nodes if node in shown]


def refusals(report: Report, target: Target) -> list[tuple[Node, Effect]]:
    """Returns each node that the target refuses, and what follows from that."""
    (entry,) = check_targets(report, [target])
    issues = [issue for issue in entry.issues if issue.is_refusal]
    return [(report.node(node_id), issue.effect) for issue in issues for node_id in issue.node_ids]


def out_of_reach(
    draft: Draft, ranked: list[str], kept: int, precision: str, miss: Shortfall
) -> CannotFixError:
    reason = f"With {kept:,} of {len(ranked):,} nodes kept in float and the rest in {precision}, {miss.how}."
    return CannotFixError(draft.obstacle(reason, miss.advice, ranked))
