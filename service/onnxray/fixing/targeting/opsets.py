"""Bring a model's opsets and IR version within what a target loads.

ONNX's converter goes up well, and has few steps down. Going down is done here from the schemas: a constant input
becomes the attribute that it used to be, and a new attribute goes if it has its default. `revisions` has the
changes that a schema does not show.
"""

from collections.abc import Callable

import onnx_ir as ir
from onnx import TensorProto, defs, helper, version_converter

from onnxray.analysis.operators.schemas import find_schema
from onnxray.fixing.cleanup.folding import fold_constants, inline_known_branches
from onnxray.fixing.cleanup.steps import FOLDED, inline_functions, tidy
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.files import from_proto
from onnxray.fixing.draft.graphs import is_used, name_of, standard_schema
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.targeting.revisions import NoOlderFormError, OlderForm, keep_meaning
from onnxray.fixing.targeting.rewriting import RewriteLog, Rewriter
from onnxray.modelfile.editing import all_graphs
from onnxray.report.dtypes import DTYPES
from onnxray.report.fixes import Obstacle
from onnxray.running.findings import as_sentence, bounded
from onnxray.targets import Target, builtin_targets

Edit = Callable[[], None]
# Attributes that matter only for types which the older opset lacks.
_IGNORABLE = {"saturate", "round_mode"}
_MOST_ROUNDS = 8
_FIRST_IR_WITH_OVERLOADS = 10
# The last element type that each IR version has. Later ones have them all.
_LAST_TYPE = dict.fromkeys(range(4, 9), TensorProto.BFLOAT16) | {
    9: TensorProto.FLOAT8E5M2FNUZ,
    10: TensorProto.INT4,
    11: TensorProto.FLOAT4E2M1,
    12: TensorProto.FLOAT8E8M0,
    13: TensorProto.INT2,
}


def raise_opset(draft: Draft, opset: int) -> None:
    """Brings the model up to the opset if it is below. Raises CannotFixError."""
    old = draft.opset
    if old >= opset:
        return
    inline_functions(draft)
    proto = draft.proto()
    declared = {value.name for graph in all_graphs(proto) for value in graph.value_info}
    try:
        proto = version_converter.convert_version(proto, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        cause = as_sentence(bounded(str(error).rpartition("failed: ")[2]))
        reason = f"The model cannot be converted from opset {old} to {opset}: {cause}"
        raise CannotFixError(Obstacle(reason, f"Export at opset {opset} or higher.")) from None
    for graph in all_graphs(proto):
        kept = [value for value in graph.value_info if value.name in declared]
        del graph.value_info[:]
        graph.value_info.extend(kept)
    outputs = [(value.type, value.shape) for value in draft.model.graph.outputs]
    draft.model = from_proto(proto)
    for value, (dtype, shape) in zip(draft.model.graph.outputs, outputs, strict=True):
        value.type, value.shape = dtype, shape
    needed_ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    draft.model.ir_version = max(draft.model.ir_version, needed_ir_version)
    draft.make_names_unique()
    tidy(draft)
    draft.changes.add_one("opset", f"Raised the opset from {old} to {opset}.")


def lower_opset(draft: Draft, facts: DraftAnalysis, opset: int) -> dict[ir.Node, NoOlderFormError]:
    """Returns the nodes that have no form at the opset, and why. If there is none, the model is moved to it."""
    edits: list[Edit] = []
    stuck = {}
    for node in draft.nodes():
        try:
            edits += _Lowering(draft, facts, node, opset).edits()
        except NoOlderFormError as error:
            stuck[node] = error
    if not stuck:
        for edit in edits:
            edit()
        draft.changes.add_one("opset", f"Lowered the opset from {draft.opset} to {opset}.")
        draft.model.opset_imports.pop("ai.onnx", None)
        draft.model.opset_imports[""] = opset
    return stuck


class _Lowering(OlderForm):
    """Works out one node's older form without changing the node."""

    def edits(self) -> list[Edit]:
        new = standard_schema(self.node, self.draft.opset)
        if new is None or new.since_version <= self.opset:
            return []
        old = standard_schema(self.node, self.opset)
        if old is None or old.deprecated:
            raise NoOlderFormError("the operator is newer")
        keep_meaning(self)
        self._move_inputs(new, old)
        self._drop_new_attributes(new, old)
        if any(map(is_used, self.node.outputs[old.max_output :])):
            raise NoOlderFormError("it has fewer outputs there")
        return [self.apply]

    def _move_inputs(self, new: defs.OpSchema, old: defs.OpSchema) -> None:
        for slot in range(old.max_input, len(self.inputs)):
            name = new.inputs[min(slot, len(new.inputs) - 1)].name
            if self.inputs[slot] is None:
                continue
            attribute, array = "value" if name == "constant_value" else name, self.constant(slot)
            if array is None:
                raise NoOlderFormError(f"it takes no computed {name} there")
            numbers = array.ravel().tolist()
            if attribute in old.attributes:
                self._set_attribute(attribute, old.attributes[attribute].type, numbers)
            elif not (name == "steps" and set(numbers) == {1}) and not (
                name == "training_mode" and not any(numbers)
            ):
                raise NoOlderFormError(f"it has no {name} there")
        del self.inputs[old.max_input :]
        self.new_inputs = {slot: array for slot, array in self.new_inputs.items() if slot < old.max_input}
        present = [slot for slot, value in enumerate(self.inputs) if value or slot in self.new_inputs]
        if old.min_input and max(present, default=-1) + 1 < old.min_input:
            raise NoOlderFormError("it needs more inputs there")

    def _set_attribute(self, name: str, kind: defs.OpSchema.AttrType, numbers: list[float]) -> None:
        if kind == defs.OpSchema.AttrType.INTS:
            if numbers:
                self.attributes[name] = ir.AttrInt64s(name, [int(number) for number in numbers])
        elif kind == defs.OpSchema.AttrType.INT:
            self.attributes[name] = ir.AttrInt64(name, int(numbers[0]))
        else:
            self.attributes[name] = ir.AttrFloat32(name, float(numbers[0]))

    def _drop_new_attributes(self, new: defs.OpSchema, old: defs.OpSchema) -> None:
        for name in [name for name in self.attributes if name not in old.attributes]:
            value = self.attributes.pop(name).value
            default = new.attributes[name].default_value if name in new.attributes else None
            expected = helper.get_attribute_value(default) if default and default.type else None
            is_default = value == (expected.decode() if isinstance(expected, bytes) else expected)
            is_idle = (name == "noop_with_empty_axes" and "axes" in self.attributes) or (
                name == "dilations" and set(value) == {1}
            )
            if not (is_default or is_idle or name in _IGNORABLE):
                raise NoOlderFormError(f"it has no {name} there")


def fit_versions(draft: Draft, target: Target, history: RewriteLog) -> None:
    """Raises CannotFixError if the model cannot be loaded by the target, or by the CPU that it falls back to."""
    loader = builtin_targets()[target.fallback] if target.fallback else target
    lowest, highest = loader.opset_range or (None, None)
    if highest is not None:
        move_to_opset(draft, min(draft.opset, highest), target, history)
    if lowest is not None:
        raise_opset(draft, lowest)
    for domain, version in loader.max_domain_opsets.items():
        _lower_domain(draft, domain, version)
    if loader.max_ir_version is not None and draft.model.ir_version > loader.max_ir_version:
        _lower_ir_version(draft, loader.max_ir_version)


def move_to_opset(draft: Draft, opset: int, target: Target, history: RewriteLog) -> None:
    """Operators that a lower opset lacks are rewritten first. Raises CannotFixError."""
    if opset >= draft.opset:
        raise_opset(draft, opset)
        return
    inline_functions(draft)
    for _ in range(_MOST_ROUNDS):
        facts = draft.analyse()
        if fold_leftovers(draft, facts, history):
            facts = draft.analyse()
        stuck = lower_opset(draft, facts, opset)
        rewriter = Rewriter(draft, facts, target, history)
        rewritten = [
            node
            for node, error in stuck.items()
            if (error.rewrite and rewriter.apply(node, error.rewrite))
            or rewriter.rewrite(node, may_approximate=False)
        ]
        tidy(draft)
        if not stuck:
            return
        if not rewritten:
            break
    obstacles = []
    causes = {name_of(node): (node.op_type, str(error)) for node, error in stuck.items()}
    for op_type, cause in dict.fromkeys(causes.values()):
        reason = (
            f"{op_type}, as it is used here, does not exist at opset {opset}: {cause}. No rewrite applies."
        )
        names = [name for name in causes if causes[name] == (op_type, cause)]
        obstacles.append(draft.obstacle(reason, f"Export at opset {opset}.", names))
    raise CannotFixError(*obstacles)


def fold_leftovers(draft: Draft, facts: DraftAnalysis, history: RewriteLog) -> bool:
    """Folds what rewrites left constant, and returns whether there was any."""
    folded = fold_constants(draft, facts, {node for node in draft.nodes() if node.name in history.to_fold})
    draft.changes.add("folded", FOLDED, "node", [name for name in folded if name not in history.sources])
    branches = inline_known_branches(draft)
    tidy(draft)
    return bool(folded or branches)


def _lower_domain(draft: Draft, domain: str, version: int) -> None:
    """Lowers the import of another domain, if none of its operators here has changed since."""
    imported = draft.model.opset_imports.get(domain, 0)
    if not domain or imported <= version:
        return
    inline_functions(draft)
    schemas = [find_schema(domain, node.op_type, imported) for node in draft.nodes() if node.domain == domain]
    if all(schema and schema.since_version <= version for schema in schemas):
        draft.model.opset_imports[domain] = version
        draft.changes.add_one("opset", f"Lowered the opset of {domain} from {imported} to {version}.")


def _lower_ir_version(draft: Draft, version: int) -> None:
    if version < _FIRST_IR_WITH_OVERLOADS and any(each.overload for each in draft.model.functions.values()):
        inline_functions(draft)
    report = draft.analyse().report
    for name, dtype in DTYPES.items():
        if dtype.code > _LAST_TYPE.get(version, dtype.code):
            users = [
                node.name
                for node in report.nodes
                if any(each.dtype == name for each in (*node.inputs, *node.outputs))
            ]
            if users:
                reason = f"The model uses {name}, which IR version {version} does not have."
                raise CannotFixError(draft.obstacle(reason, "Export it with an older element type.", users))
    if version < min(_LAST_TYPE):
        raise CannotFixError(Obstacle(f"A fix cannot write IR version {version}."))
    draft.changes.add_one("ir_version", f"Lowered the IR version from {draft.model.ir_version} to {version}.")
    draft.model.ir_version = version
