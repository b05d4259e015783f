"""Lower a draft's precision as far as the goal allows."""

from pathlib import Path

from onnxray.fixing.cleanup.folding import fold_constants
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import is_standard
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.precision.float16_search import Float16Search
from onnxray.fixing.precision.int8_search import Int8Search
from onnxray.fixing.precision.qdq import FIRST_OPSET_WITH_CHANNEL_SCALES
from onnxray.fixing.precision.scheme import Scheme
from onnxray.fixing.precision.trying import stage
from onnxray.fixing.targeting.opsets import raise_opset
from onnxray.fixing.verify.goals import Goal
from onnxray.fixing.verify.reference import Original
from onnxray.report.fixes import Int8Mode
from onnxray.running import Model
from onnxray.targets import Target

_FIRST_OPSET_WITH_DYNAMIC_QUANTIZATION = 11
_FIRST_OPSET_WITH_NUMBERED_TYPES = 6  # Before it, a Cast names its type as text.


def raise_opset_for_precision(draft: Draft, int8: Scheme | None) -> None:
    """With no scheme, it is for float16."""
    for node in draft.nodes():  # ONNX Runtime forgives a missing import, and ONNX's converter does not.
        if node.domain:
            draft.model.opset_imports.setdefault(node.domain, 1)
    if int8 is None:
        if any(map(is_standard, draft.nodes())):
            raise_opset(draft, _FIRST_OPSET_WITH_NUMBERED_TYPES)
    elif int8.mode == "static" or int8.needs_static:
        raise_opset(draft, FIRST_OPSET_WITH_CHANNEL_SCALES)
    else:
        raise_opset(draft, _FIRST_OPSET_WITH_DYNAMIC_QUANTIZATION)


def lower_to_float16(draft: Draft, target: Target | None, goal: Goal, reference: Original) -> None:
    """Raises CannotFixError."""
    facts = draft.analyse()
    with draft.scratch() as folder:
        Float16Search(draft, facts, target, goal, reference, stage(draft, folder, facts.report)).run()


def lower_to_int8(
    draft: Draft, scheme: Scheme, goal: Goal, reference: Original, path: Path
) -> tuple[Model, Int8Mode]:
    """Also writes the result, since that is how it is judged, and returns it with its mode. Raises CannotFixError."""
    facts = draft.analyse()
    if _store_transposed_weights(draft, facts):
        facts = draft.analyse()
    with draft.scratch() as folder:
        search = Int8Search(draft, facts, scheme, goal, reference, stage(draft, folder, facts.report))
    result = search.run(path)
    return result, search.mode


def _store_transposed_weights(draft: Draft, facts: DraftAnalysis) -> bool:
    """A table that is also read through a Transpose would stay in float beside its int8 copy."""
    transposes = {
        node
        for node in draft.nodes()
        if is_standard(node, "Transpose") and node.inputs[0] and node.inputs[0].is_initializer()
    }
    return bool(transposes and fold_constants(draft, facts, transposes))
