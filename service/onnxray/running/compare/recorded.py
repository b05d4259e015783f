"""Name the step of a recorded PyTorch module that its export gets wrong, and the nodes that stand for it.

Names play no part, so any exporter will do. Each step is looked for among the model's values, by its sketch:

- It is *right* if a value is as close to it as rounding and the error of its sources explain.
- It is *wrong* if a value resembles it more than any other step, and is not that close.
- Otherwise it is *absent*: an exporter fused it, or its result is beyond recognition.

Whatever a right step was computed from is *cleared*, as a Conv is by the BatchNorm that it was fused with. The
culprit is the first wrong step, or the first absent step before that one that is not cleared.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from onnx import helper

from onnxray.modelfile.editing import import_default_domain, keep_only, set_nodes
from onnxray.report.graph import Node
from onnxray.report.runs import NOTICEABLE_ERROR, Run, Suspect
from onnxray.running.checks.expected import explained_error
from onnxray.running.compare.torch_functions import (
    PRODUCTS,
    SELECTING,
    TRANSPOSING,
    is_training,
    leading_nodes,
    likely_reason,
    main_node,
)
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import bounded
from onnxray.running.inputs.trials import Trial
from onnxray.running.node_names import node_label
from onnxray.running.runtimes.base import Array, Feed
from onnxray.running.session.staging import StagedModel
from onnxray.samples.recording import INPUT, OUTSIDE, Step, sketch

_LEAST_TOLERANCE, _MOST_TOLERANCE = 2e-5, 2e-4  # Of a float32 step.
_GROWTH = 5  # How many times a right step may enlarge the error of its sources.
_RESEMBLES = 0.8
_SURELY_THE_SAME = 0.05  # A step with a value this close is wrong even if a later one hides its error.
_MASKING = ("add", "sub", "rsub", "masked_fill", "where", "baddbmm")
_SWAMPS = 100  # How many times larger than the scores a mask is, at least.
_SKETCH_ROUNDING = 1e-6
_SLICE_BYTES = 256 * 2**20
_MOST_SUSPECTS = 5
_MOST_NODES = 20
_SHAPE = "/onnxray_shape"


def add_recorded_suspects(run: Run, model: StagedModel, flow: Dataflow, trials: list[Trial]) -> None:
    """Fills `run.expected.suspects` if the samples hold a recording that the outputs miss. Raises RuntimeFailure."""
    expected = run.expected
    recorded = [trial for trial in trials if trial.recording and trial.recording.steps]
    if expected is None or not recorded:
        return
    rounding = explained_error(run, flow, recorded[0].expected)
    # Noise is a design, but a Dropout that is still on is a mistake.
    judges_random = any(node.op_type == "Dropout" for node in flow.random_nodes)
    errors = {
        output.name: 1.0 if output.mismatch else output.relative_error or 0
        for output in expected.outputs
        if judges_random or not output.random
    }
    wrong = [name for name, error in errors.items() if error > (rounding or NOTICEABLE_ERROR)]
    if not wrong:
        return
    # A step that is off by far less than the outputs is not their cause.
    tolerance = min(max(max(errors.values()) / 300, _LEAST_TOLERANCE), _MOST_TOLERANCE)
    tolerance = rounding / 2 if rounding else tolerance
    worst = expected.worst_inputs.sample if expected.worst_inputs else None
    trial = next((trial for trial in recorded if trial.name == worst), recorded[0])
    assert trial.recording
    steps = trial.recording.steps
    values = _sketch_values(model, flow, trial.feed, {step.size for step in steps if step.sketch})
    search = _Search(flow, steps, values, tolerance)
    ends = {trial.recording.outputs[name]: name for name in wrong if name in trial.recording.outputs}
    expected.suspects = search.suspects(ends)[:_MOST_SUSPECTS]


@dataclass(frozen=True)
class _Value:
    name: str
    size: int
    sketch: Array


def _sketch_values(model: StagedModel, flow: Dataflow, feed: Feed, sizes: set[int]) -> list[_Value]:
    """Returns the inputs and the main graph's values that have one of these sizes, in execution order."""
    values = list(_sketched(feed, feed))
    most = min(_SLICE_BYTES, model.process.limits.memory_bytes // 16)
    slices: list[list[str]] = [[]]
    held = 0
    for name, size in _real_sizes(model, flow, feed).items():
        if size in sizes:
            if held and held + 4 * size > most:
                slices.append([])
                held = 0
            slices[-1].append(name)
            held += 4 * size
    for names in filter(None, slices):
        proto = model.editable()
        keep_only(proto.graph, names)
        with model.load_edited(proto) as session:
            values += _sketched(names, session.run(feed))
    return values


def _sketched(names: Iterable[str], items: Feed) -> Iterator[_Value]:
    for name in names:
        if isinstance(item := items[name], np.ndarray) and not item.dtype.hasobject:
            yield _Value(name, item.size, sketch(item).astype(np.float64))


def _real_sizes(model: StagedModel, flow: Dataflow, feed: Feed) -> dict[str, int]:
    names = [
        value.name
        for node in map(model.report.node, model.report.graphs[0].nodes)
        if not node.dead and not node.is_constant_node
        for value in node.outputs
        if value.name and value.dtype and "(" not in value.dtype  # Neither a sequence nor a map.
    ]
    if not names:
        return {}
    proto = model.editable()
    shapes = [helper.make_node("Shape", [name], [name + _SHAPE]) for name in names]
    set_nodes(proto.graph, [*proto.graph.node, *shapes])
    import_default_domain(proto)
    keep_only(proto.graph, [name + _SHAPE for name in names])
    with model.load_edited(proto) as session:
        found = session.run(feed)
    return {name: math.prod(found[name + _SHAPE].tolist()) for name in names}


@dataclass(frozen=True)
class _Match:
    value: _Value
    error: float


def _match_values(steps: list[Step], values: list[_Value]) -> tuple[dict[int, _Match], dict[int, _Match]]:
    """Returns, by step, the closest value of its size, and the closest to which no other step is closer."""
    steps_by_size, values_by_size = defaultdict(list), defaultdict(list)
    for index, step in enumerate(steps):
        if step.sketch:
            steps_by_size[step.size].append(index)
    for value in values:
        values_by_size[value.size].append(value)
    closest, counterparts = {}, {}
    for size, candidates in values_by_size.items():
        indices = steps_by_size[size]
        least = np.full(len(candidates), np.inf)
        for index, errors in zip(
            indices, _errors([steps[each] for each in indices], candidates), strict=True
        ):
            least = np.minimum(least, errors)
            closest[index] = _first_best(candidates, errors)
        for index, errors in zip(
            indices, _errors([steps[each] for each in indices], candidates), strict=True
        ):
            if (is_own := errors <= 1.05 * least).any():
                counterparts[index] = _first_best(candidates, np.where(is_own, errors, np.inf))
    return closest, counterparts


def _errors(steps: list[Step], values: list[_Value]) -> Iterator[Array]:
    """Yields for each step the relative error of every value. All at once could take gigabytes."""
    sketches = np.stack([value.sketch for value in values])
    squares = np.square(sketches).sum(axis=1)
    for step in steps:
        own = step.sketch_values
        distances = np.sqrt(np.maximum(squares - 2 * np.einsum("vk,k->v", sketches, own) + own @ own, 0))
        yield distances / max(math.sqrt(own @ own), 1e-20)


def _first_best(values: list[_Value], errors: Array) -> _Match:
    """Of values that are the same, as before and after a Reshape, it takes the earliest."""
    best = int(np.argmax(errors <= errors.min() * 1.001))
    return _Match(values[best], float(errors[best]))


class _Search:
    def __init__(self, flow: Dataflow, steps: list[Step], values: list[_Value], tolerance: float) -> None:
        self._flow, self._steps = flow, steps
        self._matches, self._counterparts = _match_values(steps, values)
        self._sketches = {value.name: value.sketch for value in values}
        self._right = self._right_steps(tolerance)
        self._unproven = self._right_only_by_mask(tolerance)
        self._right -= self._unproven
        # A mask or a tensor of zeros can be right though what it was made from is not.
        telling = [index for index in self._right if steps[index].kind == "activation"]
        telling = [index for index in telling if steps[index].sketch_values.any()]
        self._cleared = self._right | self._behind(telling, stop_at={OUTSIDE})
        # A right slice says nothing about the rest of the tensor.
        self._wholly_cleared = self._behind(telling, stop_at={OUTSIDE, *SELECTING})
        self._right_values = {self._matches[index].value.name for index in self._right & self._matches.keys()}

    def suspects(self, ends: dict[int, str]) -> list[Suspect]:
        """`ends` has the step of each output that is wrong, and that output's name."""
        found: dict[tuple[str, int], Suspect] = {}
        spoiled: set[int] = set()
        for index in sorted(self._behind(ends)):
            step = self._steps[index]
            if spoiled.intersection(step.sources):
                spoiled.add(index)
            elif (step.kind == "activation" and self._is_wrong(index)) or (
                index in ends and not self._is_given_by(index, ends[index])
            ):
                spoiled.add(index)
                for suspect in self._blame(index, ends.get(index)):
                    found.setdefault((suspect.module, suspect.node_id), suspect)
        return list(found.values())

    def _right_steps(self, tolerance: float) -> set[int]:
        right = set()
        levels: list[float] = []  # The error that each step has, or passes on.
        for index, step in enumerate(self._steps):
            inherited = max((levels[source] for source in step.sources), default=0.0)
            match = self._matches.get(index)
            allowed = max(tolerance, min(_GROWTH * inherited, 10 * tolerance, _RESEMBLES / 2))
            is_right = match is not None and match.error <= allowed
            levels.append(match.error if match and is_right else inherited)
            if is_right or step.function == INPUT:
                right.add(index)
        return right

    def _right_only_by_mask(self, tolerance: float) -> set[int]:
        """Returns the right steps in which a mask's -10,000 hides that the scores beside it differ."""
        if tolerance > _MOST_TOLERANCE:  # A narrower type rounds the scores away.
            return set()
        unproven = set()
        norms = [float(np.linalg.norm(step.sketch_values)) for step in self._steps]
        unmasked = norms.copy()  # The norm that each step would have without its mask.
        for index, step in enumerate(self._steps):
            is_masking = step.function.strip("_") in _MASKING
            scores = [
                unmasked[source]
                for source in step.sources
                if self._steps[source].kind == "activation" and self._steps[source].size == step.size
                if is_masking or unmasked[source] < norms[source]
            ]
            if scores and 0 < _SWAMPS * max(scores) < norms[index]:
                unmasked[index] = max(scores)
                allowed = max(10 * tolerance * unmasked[index] / norms[index], _SKETCH_ROUNDING)
                if index in self._right and self._matches[index].error > allowed:
                    unproven.add(index)
        return unproven

    def _is_given_by(self, index: int, output: str) -> bool:
        """Whether the step is right and the output holds it, so that the error grew with no one culprit."""
        match, given = self._matches.get(index), self._sketches.get(output)
        if index not in self._right or match is None or given is None:
            return False
        return bool(np.array_equal(match.value.sketch, given))

    def _is_wrong(self, index: int) -> bool:
        match = self._counterparts.get(index)
        if index in self._unproven:
            return False
        # A transpose is exact or absent, and any resemblance is luck.
        if index in self._right or match is None or self._steps[index].function in TRANSPOSING:
            return False
        return match.error < (_SURELY_THE_SAME if index in self._wholly_cleared else _RESEMBLES)

    def _behind(self, starts: Iterable[int], stop_at: Container[str] = ()) -> set[int]:
        """Returns these steps and all that they were computed from, but not what the functions `stop_at` read."""
        found = set(starts)
        for index in range(max(found, default=-1), -1, -1):
            if index in found and self._steps[index].function not in stop_at:
                found.update(self._steps[index].sources)
        return found

    def _blame(self, wrong: int, output: str | None) -> Iterator[Suspect]:
        """Yields the suspects for a step that is visibly wrong: the likeliest, and then the step itself."""
        unexplained = sorted(self._behind([wrong]) - self._cleared - {wrong})
        earlier = [
            index for index in unexplained if self._steps[index].kind == "activation" or self._is_wrong(index)
        ]
        # Exporters merge the transposes before a product, so there they are absent with no fault.
        multiplied = {source for step in self._steps if step.function in PRODUCTS for source in step.sources}
        for index in reversed(earlier.copy()):
            if index in multiplied and self._steps[index].function in TRANSPOSING:
                multiplied.update(self._steps[index].sources)
                earlier.remove(index)
        # Training mode or a detour through numpy also explains why the steps just before it are absent.
        evident = [index for index in [*earlier, wrong][:2] if self._steps[index].kwargs.get("training")]
        evident += [index for index in earlier if self._steps[index].function == OUTSIDE][:1]
        # The wrong step merely follows an absent one, unless the two were fused.
        follows = [index for index in earlier if self._steps[index].kind == "activation"]
        is_suspect = not follows or (len(follows) == 1 and self._steps[wrong].function == "batch_norm")
        for index in dict.fromkeys([*evident, *earlier[:1], *([wrong] if is_suspect else [])]):
            seen = index if self._is_wrong(index) else wrong
            match = self._counterparts[seen] if self._is_wrong(seen) else None
            nodes = self._nodes_behind(match.value.name if match else output or "")
            if not nodes and output in self._flow.main_producers:
                nodes = [self._flow.main_producers[output]]
            if nodes:
                yield self._suspect(index, nodes, match, is_own=seen == index)

    def _suspect(self, index: int, nodes: list[Node], match: _Match | None, is_own: bool) -> Suspect:
        step = self._steps[index]
        node = main_node(step, nodes if is_own else leading_nodes(step, self._reading(step, nodes)))
        if is_training(node):  # PyTorch's layer may have changed nothing, and then its step counted as right.
            function = "dropout" if node.op_type == "Dropout" else "batch_norm"
            layers = [each for each in self._behind([index]) if function in self._steps[each].function]
            step = self._steps[max(layers, default=index)]
        if not is_own:
            nodes = nodes[: nodes.index(node) + 1]
        result = match.value.sketch if match and is_own else None
        reason = likely_reason(step, node, nodes, result)
        if index in self._right and not is_training(node):
            reason = "the model computes it, but gives another value as this output"
        return Suspect(
            node.id,
            node_label(node),
            node.op_type,
            bounded(step.module),
            match.error if match else 1.0,
            change=reason and bounded(reason),
            node_ids=[each.id for each in nodes[:_MOST_NODES]],
            function=None if step.function in (INPUT, OUTSIDE) else bounded(step.function),
            line=step.line and bounded(step.line),
        )

    def _reading(self, step: Step, nodes: list[Node]) -> list[Node]:
        """Returns those of the nodes that depend on what the step read, or all if none is seen to."""
        sources = [self._matches[index].value.sketch for index in step.sources if index in self._matches]
        names = {
            name
            for name, each in self._sketches.items()
            if any(np.array_equal(each, source) for source in sources)
        }
        reading = []
        for node in nodes:
            if node.op_type != "Shape" and any(value.name in names for value in node.inputs):
                names.update(value.name for value in node.outputs)
                reading.append(node)
        return reading or nodes

    def _nodes_behind(self, name: str) -> list[Node]:
        """Returns, in order, the nodes that compute a value from right ones, without those that only give sizes."""
        found: dict[int, Node] = {}
        pending = [name]
        while pending:
            node = self._flow.main_producers.get(current := pending.pop())
            if node and node.id not in found and current not in self._right_values:
                found[node.id] = node
                pending += [value.name for value in node.inputs if value.name and value.constant == "never"]
                pending += [
                    value.name
                    for value in node.inputs
                    if "float" in (value.dtype or "") and value.tensor is None
                ]
        return [found[node_id] for node_id in sorted(found)]
