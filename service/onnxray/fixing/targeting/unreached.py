"""Verify rewrites in the branches and loops that no input takes, by forcing the model into them.

A node that cannot be reached even so stays as it is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from onnxray.fixing.cleanup.steps import inline_functions
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.progress import report_progress
from onnxray.fixing.targeting.search import fit_to_target
from onnxray.fixing.verify.branches import unreached_values
from onnxray.fixing.verify.goals import goal_for
from onnxray.fixing.verify.reference import Original
from onnxray.modelfile.editing import all_graphs, set_nodes
from onnxray.report.fixes import FixOptions
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.inputs.trials import Attempt, Trial, attempt
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import OutOfTimeError
from onnxray.running.session.staging import StagedModel
from onnxray.targets import Target

_REWRITING = ("rewritten", "function_body", "retyped")
_GIVE_SAMPLES = "Give samples that take that branch."

# The way into a subgraph: for each If or Loop around it, the node's first output and the attribute to enter.
Route = tuple[tuple[str, str], ...]


class _Branch(NamedTuple):
    route: Route
    nodes: list[str]  # The names of those that were rewritten.


def fit_every_branch(draft: Draft, target: Target, reference: Original, options: FixOptions) -> None:
    """Is `fit_to_target`, but leaves no rewrite that never ran. Raises CannotFixError."""
    if not draft.has_subgraphs:
        fit_to_target(draft, target)
        return
    inline_functions(draft)  # A branch is found by its names, which each call of a function repeats.
    start, trials = draft.snapshot(), reference.trials_with("sizes")
    fit_to_target(draft, target)
    rewritten, fitted = draft.changes.names(*_REWRITING), draft.snapshot()
    if not any(node.name in rewritten for graph in list(all_graphs(start.proto))[1:] for node in graph.node):
        return
    with draft.scratch() as folder:
        after = StagedModel(draft.write(folder / "after.onnx"), folder / "after", draft.process)
        draft.restore(start)
        before = StagedModel(draft.write(folder / "before.onnx"), folder / "before", draft.process)
        draft.restore(fitted)
        branches = list(_branches(start.proto.graph, (), rewritten, unreached_values(before, trials)))
        never_ran = [
            name
            for branch in branches
            if not _verify(draft, before, after, branch, trials, options)
            for name in branch.nodes
        ]
    if never_ran:
        draft.restore(start)
        draft.frozen.update(never_ran)
        try:
            fit_every_branch(draft, target, reference, options)
        except CannotFixError as error:
            reason = (
                f"{target.id} needs a rewrite in a branch that no input could run, so it cannot be verified."
            )
            raise CannotFixError(draft.obstacle(reason, _GIVE_SAMPLES, never_ran), *error.obstacles) from None


def _branches(graph: GraphProto, route: Route, rewritten: set[str], unreached: set[str]) -> Iterator[_Branch]:
    names = [
        node.name for node in graph.node if node.name in rewritten and unreached.intersection(node.output)
    ]
    if names:
        yield _Branch(route, names)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _branches(
                    attribute.g, (*route, (node.output[0], attribute.name)), rewritten, unreached
                )


def _verify(
    draft: Draft,
    before: StagedModel,
    after: StagedModel,
    branch: _Branch,
    trials: list[Trial],
    options: FixOptions,
) -> bool:
    """Returns whether the branch could be run. Raises CannotFixError if its rewrites change the answer."""
    report_progress(f'Forcing the branch with "{branch.nodes[0]}"')
    expected = [each for each in _forced(before, branch.route, trials) if each.outputs is not None]
    answers = _forced(after, branch.route, [each.trial for each in expected]) if expected else []
    if not answers:
        return False
    comparer, how = OutputComparer(before.model), None
    for old, new in zip(expected, answers, strict=False):
        if new.failure:
            how = f"it fails: {new.failure.message.rstrip('.')}"
        else:
            comparer.add(old.trial, new.outputs or {}, old.outputs or {})
    goal = goal_for(FixOptions(min_cosine=options.min_cosine), before.report, draft.changes.approximates)
    if not how and (miss := goal.miss(comparer.result())):
        how = miss.how
    if how:
        reason = f"In a branch that no input takes, the result differs from the original: {how}."
        raise CannotFixError(draft.obstacle(reason, None, branch.nodes))
    return True


def _forced(model: StagedModel, route: Route, trials: list[Trial]) -> list[Attempt]:
    """Runs a copy that takes this route whatever its inputs. Returns nothing if that does not load."""
    proto = model.editable()
    _force(proto, dict(route))
    try:
        with model.load_edited(proto) as session:
            return [attempt(session, trial) for trial in trials if session.is_open]
    except OutOfTimeError:
        raise
    except RuntimeFailure:
        return []


def _force(proto: ModelProto, entered: dict[str, str]) -> None:
    for graph in reversed(list(all_graphs(proto))):  # Inner graphs first, since `set_nodes` copies them.
        constants = []
        for node in graph.node:
            if node.op_type == "If" and node.output[0] in entered:
                constants.append(_constant_input(node, 0, np.array(entered[node.output[0]] == "then_branch")))
            elif node.op_type == "Loop" and node.output[0] in entered:
                constants.append(_constant_input(node, 0, np.array(1, np.int64)))
                constants.append(_constant_input(node, 1, np.array(True)))
        if constants:
            set_nodes(graph, [*constants, *graph.node])


def _constant_input(node: NodeProto, slot: int, value: np.typing.NDArray[np.generic]) -> NodeProto:
    node.input[slot] = f"{node.output[0]}/onnxray_forced_{slot}"
    return helper.make_node("Constant", [], [node.input[slot]], value=numpy_helper.from_array(value))
