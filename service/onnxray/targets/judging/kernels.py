"""What a target makes of each use of an operator, by a kernel of its own or by ONNX Runtime's detours."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from onnxray.report.compatibility import Effect, Issue, Operand, OperatorUse
from onnxray.targets.catalog import builtin_targets, ort_cpu_targets
from onnxray.targets.judging.census import Census
from onnxray.targets.judging.edges import edge_refusals
from onnxray.targets.judging.float64 import Side, handovers, is_folded
from onnxray.targets.judging.int64 import int64_crossings
from onnxray.targets.judging.model_issues import model_issues, unregistered_operator_issues
from onnxray.targets.judging.partitions import ADDED_GATHER
from onnxray.targets.judging.rules import Miss, Unsupported, best_entry, known_failure, static_miss
from onnxray.targets.spec import Entry, Target, operator_key, short_name, within

_EXPANDED = Entry()  # Stands for support by way of the operator's function body.
_IN_A_PATTERN = Entry()
_NO_KERNEL = ("operator", "opset", "dtype")
_GATHER_OF_SIZES = OperatorUse(
    operator_key("Gather"),
    inputs=[Operand("int64", 1), Operand("int64", 1, constant="always")],
    types={"T": "int64", "Tind": "int64"},
    defaults={"axis": 0},
    traits=["first_axis", "final_axis", "every_axis"],
)


def by_own_kernel(use: OperatorUse, target: Target) -> Entry | Unsupported:
    """Returns the target's entry that supports the use as it stands, or the refusal."""
    if (
        use.pattern in target.patterns and use.pattern != "rank6_transpose"
    ):  # That lifts only the limit on ranks.
        return general_refusal(use, target) or _IN_A_PATTERN
    failure = known_failure(use, target) if use.operator in target.failures else None
    if failure and failure.miss > Miss.UNDECIDED and not _needs_a_kernel(failure):
        return failure
    outcome = _by_listed_entry(use, target)
    return failure if failure and isinstance(outcome, Entry) else outcome


def _needs_a_kernel(refusal: Unsupported) -> bool:
    """Whether the failure strikes only a node that the target takes. One on free shapes precedes that choice."""
    unless = refusal.failure.unless if refusal.failure else ()
    is_early = refusal.use.top_level == "always" and any(rule.is_about_free_shapes for rule in unless)
    return refusal.is_taken and not is_early


def _by_listed_entry(use: OperatorUse, target: Target) -> Entry | Unsupported:
    entries = target.ops.get(use.operator)
    if entries is None:
        decided = target.complete or use.operator in target.remove
        return Unsupported("operator", Miss.CERTAIN if decided else Miss.UNDECIDED, use)
    outcome = best_entry(use, entries, target)
    if target.limits_every_node and _miss_of(outcome) < Miss.CERTAIN:
        general = general_refusal(use, target)
        if general and general.miss >= _miss_of(outcome):
            return general
    return outcome


def _miss_of(outcome: Entry | Unsupported) -> int:
    return outcome.miss if isinstance(outcome, Unsupported) else 0


def on_runtime(use: OperatorUse, target: Target, uses: Sequence[OperatorUse]) -> Entry | Unsupported:
    """Returns the entry under which a runtime supports the use, or the refusal."""
    outcome = by_own_kernel(use, target)
    if target.converter_runtime and _miss_of(outcome) < Miss.CERTAIN:
        outcome = converter_refusal(use, target.converter_runtime, uses) or outcome
    if isinstance(outcome, Entry):
        return outcome if use.invalid is None else _invalid(use, target)
    if use.invalid is not None:
        # Only valid nodes were probed, so what was learnt of them need not hold for this one.
        is_unproved = outcome.failure is not None and target.probes is not None
        return _invalid(use, target) if target.onnx_runtime or is_unproved else outcome
    if not target.onnx_runtime or use.operator in target.remove:
        return outcome
    if _expands(use, outcome):
        for part in _body(use, uses):
            if isinstance(inner := on_runtime(part, target, uses), Unsupported):
                return inner
        return _EXPANDED
    if outcome.code == "dtype" and "float16" in use.types.values():
        widened = by_own_kernel(_as_float32(use), target)
        # Even a refusal says more once float16 is out of the way, unless it is about float32.
        if isinstance(widened, Entry) or widened.dtype != "float32":
            return widened
    return outcome


def converter_refusal(use: OperatorUse, runtime_id: str, uses: Sequence[OperatorUse]) -> Unsupported | None:
    """Returns why the ONNX Runtime inside a converter is certain not to load the node, if it is."""
    if use.vanishes != "never" or use.dead or use.invalid is not None:
        return None
    outcome = on_runtime(use, builtin_targets()[runtime_id], uses)
    is_certain = isinstance(outcome, Unsupported) and outcome.miss is Miss.CERTAIN
    return outcome._replace(in_converter=True) if isinstance(outcome, Unsupported) and is_certain else None


def on_delegate(
    use: OperatorUse, target: Target, cpu: Target, uses: Sequence[OperatorUse]
) -> Entry | Unsupported:
    """Returns the entry under which a delegate supports the use, or the refusal.

    ONNX Runtime expands a function only when no provider has a kernel for it, the CPU's included.
    """
    if use.sized:
        use = use.with_fixed_shapes()
    outcome = _by_delegate_kernel(use, target)
    if isinstance(outcome, Entry) or not _cpu_expands(use, cpu):
        return outcome
    parts = [on_delegate(part, target, cpu, uses) for part in _body(use, uses) if part.folds != "always"]
    refusals = [part for part in parts if isinstance(part, Unsupported)]
    worst = max(refusals, key=lambda refusal: (refusal.miss, refusal.is_taken), default=None)
    if worst is None:
        # The probes were expanded too, so a limit that they showed holds. A Shape in a body is left unfolded.
        is_refused = outcome.code != "operator" or any(
            uses[each].op_type == "Shape" for each in use.body or ()
        )
        return outcome if target.probes and is_refused else _EXPANDED
    return worst if worst.miss <= outcome.miss else outcome


def _by_delegate_kernel(use: OperatorUse, target: Target) -> Entry | Unsupported:
    is_narrowed = use.inner_float64 and target.narrows_float64
    return by_own_kernel(use.retyped("float64", "float32") if is_narrowed else use, target)


def added_on_cpu(target: Target, census: Census) -> frozenset[int]:
    """Returns the nodes that ONNX Runtime adds to the graph, and the delegate does not take."""
    opset = census.report.summary.opset
    is_taken = isinstance(by_own_kernel(replace(_GATHER_OF_SIZES, opset=opset), target), Entry)
    return frozenset(() if is_taken else (ADDED_GATHER,))


def _cpu_expands(use: OperatorUse, cpu: Target) -> bool:
    return use.body is not None and _expands(use, by_own_kernel(use, cpu))


def _float64_sides(use: OperatorUse, target: Target, cpu: Target, uses: Sequence[OperatorUse]) -> set[Side]:
    """Returns where the node, or the nodes that it is expanded into, work on float64."""
    is_idle_cast = use.op_type == "Cast" and len(set(use.types.values())) == 1
    if use.vanishes == "always" or is_idle_cast or is_folded(use):
        return set()
    outcome = _by_delegate_kernel(use, target)
    if isinstance(outcome, Unsupported) and _cpu_expands(use, cpu):
        return {side for part in _body(use, uses) for side in _float64_sides(part, target, cpu, uses)}
    if isinstance(outcome, Entry) or outcome.is_taken:
        return {"delegate"} if use.inner_float64 else set()
    return {"cpu"} if "float64" in use.types.values() and outcome.miss > Miss.UNDECIDED else set()


def lacks_a_cpu_kernel(use: OperatorUse) -> bool:
    """Whether some ONNX Runtime would turn to the operator's function body."""
    return any(_expandable(by_own_kernel(use, target)) for target in ort_cpu_targets())


def _expands(use: OperatorUse, outcome: Entry | Unsupported) -> bool:
    return use.body is not None and use.is_standard and _expandable(outcome)


def _expandable(outcome: Entry | Unsupported) -> bool:
    # A kernel that is found and then refuses an attribute ends the load.
    return isinstance(outcome, Unsupported) and outcome.code in _NO_KERNEL and outcome.miss is Miss.CERTAIN


def _body(use: OperatorUse, uses: Sequence[OperatorUse]) -> list[OperatorUse]:
    return [uses[index] for index in use.body or () if uses[index].vanishes != "always"]


def _invalid(use: OperatorUse, target: Target) -> Unsupported:
    """Refuses a node that breaks its schema. ONNX Runtime checks that, and others may or may not."""
    return Unsupported("invalid", Miss.CERTAIN if target.onnx_runtime else Miss.UNDECIDED, use)


def _as_float32(use: OperatorUse) -> OperatorUse:
    """Returns the use in float32, as the CPU provider runs a node that has no float16 kernel."""
    types = {name: "float32" if dtype == "float16" else dtype for name, dtype in use.types.items()}
    return replace(use, types=types)


def general_refusal(use: OperatorUse, target: Target) -> Unsupported | None:
    """Returns the gravest miss of the limits that a target sets on every node."""
    if use.qdq == "operator" and target.qdq_ops is not None and use.operator not in target.qdq_ops:
        return Unsupported("quantized", Miss.CERTAIN, use)
    if use.at_edge and not target.edge_quantizers:
        return Unsupported("edge_quantizer", Miss.CERTAIN, use)
    if use.unsized and target.fallback and target.dynamic_shapes is False:
        return Unsupported("dynamic_shape", Miss.CERTAIN, use)
    is_reduced = use.pattern in target.patterns and use.pattern in ("rank6_transpose", "rank6_unfold")
    max_rank = None if is_reduced else target.max_rank
    if target.probes and max_rank is not None and (use.raised_rank or 0) > max_rank:
        return Unsupported("rank", Miss.CERTAIN, use)
    worst, code = None, ""
    if not target.subgraphs and use.top_level != "always":
        worst = Miss.CERTAIN if use.top_level == "never" else Miss.UNLESS_FIXED
        code = "subgraph"
    for operand in use.inputs:
        if operand is None:
            continue
        if operand.dtype in target.refused_types:
            return Unsupported("dtype", Miss.CERTAIN, use, dtype=operand.dtype)
        if max_rank is not None:
            if operand.rank is None:
                if worst is None:
                    worst, code = Miss.UNDECIDED, "rank"
            elif operand.rank > max_rank:
                return Unsupported("rank", Miss.CERTAIN, use)
        if target.max_axis is not None and (operand.long_axis or 0) > target.max_axis:
            return Unsupported("long_axis", Miss.CERTAIN, use)
        if target.dynamic_shapes is False and (miss := static_miss(operand)) and miss > (worst or 0):
            worst, code = miss, "dynamic_shape"
    if target.fallback and target.dynamic_shapes is False and use.static_outputs != "always":
        miss = Miss.CERTAIN if use.static_outputs == "never" else Miss.UNLESS_FIXED
        if miss > (worst or 0):
            worst, code = miss, "dynamic_shape"
    return Unsupported(code, worst, use) if worst else None


@dataclass
class Judgement:
    target: Target
    whole: list[Issue]  # Of the model as a whole.
    cpu: "Judgement | None" = None  # What a delegate falls back to.
    refused: dict[int, Unsupported] = field(default_factory=dict)  # By the index of a use.
    caveats: dict[str, None] = field(default_factory=dict)
    # The failures on nodes that a delegate would take only if their shapes were fixed.
    once_fixed: dict[int, Unsupported] = field(default_factory=dict)

    def note(self, index: int, use: OperatorUse, outcome: Entry | Unsupported) -> None:
        if isinstance(outcome, Unsupported):
            self.refused[index] = outcome
        elif outcome.caveat:
            self.caveats[f"{short_name(use.operator)}: {outcome.caveat}."] = None

    def with_fixed_shapes(self) -> "Judgement":
        return dataclasses.replace(self, refused=self.refused | self.once_fixed)

    def stranded(self, index: int) -> Unsupported | None:
        """Returns why the CPU cannot step in for a delegate, or None if it can."""
        return self.cpu.refused.get(index) if self.cpu else None

    def effect(self, index: int) -> Effect:
        stranded = self.stranded(index)
        if self.refused[index].miss is Miss.UNDECIDED or (stranded and stranded.miss is Miss.UNDECIDED):
            return "unknown"
        falls_back = self.cpu and stranded is None and not self.refused[index].is_taken
        return "falls_back" if falls_back else "blocks"


def judge_runtime(target: Target, census: Census) -> Judgement:
    view = census.view(target, fixed=False)
    judgement = Judgement(target, model_issues(census, target))
    for index, use in (view.judged_by(target)).items():
        outcome = on_runtime(use, target, census.uses)
        # What is computed from a shape that we lost track of may still be a constant to the runtime.
        if (
            isinstance(outcome, Unsupported)
            and outcome.code == "constant_input"
            and target.probes
            and census.has_lost_shapes
            and not census.reads_only_data(index)
        ):
            outcome = outcome._replace(miss=Miss.UNDECIDED)
        judgement.note(index, use, outcome)
    return judgement


def _failures_once_fixed(judgement: Judgement, census: Census) -> Iterator[tuple[int, Unsupported]]:
    for index, refusal in judgement.refused.items():
        use = census.uses[index]
        # A refusal may be of a part of the node's function body. Shape arithmetic would be folded.
        if refusal.miss is not Miss.UNLESS_FIXED or refusal.use is not use or use.is_shape_arithmetic:
            continue
        failure = known_failure(use, judgement.target)
        if failure and failure.is_taken and failure.miss is not Miss.UNLESS_FIXED:
            yield index, failure


def judge_delegate(target: Target, cpu: Judgement, census: Census) -> Judgement:
    judgement = Judgement(target, cpu.whole, cpu)
    # What the CPU cannot fold stays in the graph, unless it is part of a unit.
    unfolded = {}
    for index in cpu.refused:
        use = census.uses[index]
        if not (target.qdq_units and use.qdq == "member"):
            unfolded[index] = use
    opset = census.report.summary.opset
    out_of_range = opset is not None and not within(opset, target.opset_range)
    loads = not any(issue.code == "opset" for issue in cpu.whole)
    for index, use in (census.view(target, fixed=False).seen | unfolded).items():
        if use.invalid is not None:
            judgement.note(index, use, cpu.refused[index])
        elif out_of_range and loads:
            judgement.note(index, use, Unsupported("opset_range", Miss.CERTAIN, use))
        else:
            judgement.note(index, use, on_delegate(use, target, cpu.target, census.uses))
    judgement.once_fixed = dict(_failures_once_fixed(judgement, census))
    if target.narrows_float64:
        sides = partial(_float64_sides, target=target, cpu=cpu.target, uses=census.uses)
        judgement.refused |= handovers(census, sides)
    if target.max_int64_edge_rank is not None:
        taken = census.view(target, fixed=False).seen.keys() - judgement.refused.keys()
        judgement.refused |= int64_crossings(census, target.max_int64_edge_rank, taken)
    if target.needs_partition_input or not target.lone_quantizers or "empty_slice" in target.patterns:
        judgement.refused = (
            edge_refusals(census, target, judgement.refused, added_on_cpu(target, census)) | judgement.refused
        )
    takes_what_the_cpu_refuses = any(index not in judgement.refused for index in cpu.refused)
    if takes_what_the_cpu_refuses:
        judgement.whole = cpu.whole + unregistered_operator_issues(census.report)
    return judgement
