"""Bring a model's opsets and IR version within what a target loads."""

from onnx import TensorProto

from onnxray.fixing.cleaning.folding import fold_constants, inline_known_branches
from onnxray.fixing.cleaning.steps import FOLDED, inline_functions, tidy
from onnxray.fixing.editing.draft import Draft
from onnxray.fixing.editing.facts import Facts
from onnxray.fixing.editing.graphs import name_of, schema_of
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.targeting.opsets import lower_opset, raise_opset
from onnxray.fixing.targeting.rewriting import History, Rewriter
from onnxray.report.dtypes import DTYPES
from onnxray.report.fixes import Obstacle
from onnxray.targets import Target, builtin_targets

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


def fit_versions(draft: Draft, target: Target, history: History) -> None:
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


def move_to_opset(draft: Draft, opset: int, target: Target, history: History) -> None:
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
        rewritten = [node for node in stuck if rewriter.rewrite(node, may_approximate=False)]
        tidy(draft)
        if not stuck:
            return
        if not rewritten:
            break
    obstacles = []
    for op_type in dict.fromkeys(node.op_type for node in stuck):
        reason = f"{op_type}, as it is used here, does not exist at opset {opset}, and no rewrite applies."
        names = [name_of(node) for node in stuck if node.op_type == op_type]
        obstacles.append(draft.obstacle(reason, f"Export at opset {opset}.", names))
    raise CannotFixError(*obstacles)


def fold_leftovers(draft: Draft, facts: Facts, history: History) -> bool:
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
    schemas = [schema_of(node, imported) for node in draft.nodes() if node.domain == domain]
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
