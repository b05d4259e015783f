"""Probes with everything drawn at once: the node, which inputs are stored, its types and its opset."""

from collections.abc import Iterator, Sequence
from itertools import count

from onnx import AttributeProto, ModelProto, TensorProto, defs, helper, numpy_helper, shape_inference

from onnxray.probing import edits
from onnxray.probing.forms import FORMS, Chance
from onnxray.probing.probes import (
    OTHER_FLOATS,
    TYPE_CODES,
    attribute_values,
    is_valid,
    operator_of,
    opsets_of_revisions,
    schema_of,
    with_blank_input,
)
from onnxray.probing.seeds import Seed

_MOST_INVALID = 50  # Draws in a row, before an operator is given up.
_OPSET_TRIES = 2
_SHARE_WITH_BLANK_INPUT = 0.15


def drawn_probes(seeds: Sequence[Seed], highest_opset: int) -> Iterator[tuple[Seed, ModelProto]]:
    """Yields valid probes of the one standard operator that the seeds have, always in the same order."""
    op_type, invalid = seeds[0].model.graph.node[0].op_type, 0
    has_form = op_type in FORMS and defs.has(op_type, highest_opset)
    # A direction must fit the weights, which the checker overlooks.
    settings = [] if has_form else [each for each in attribute_values(seeds) if each.name != "direction"]
    for number in count():
        chance = Chance(f"{op_type} {number}")
        is_new = has_form and chance.often(True, 0.85)
        seed = (
            _new_seed(f"drawn_{op_type}_{number}", op_type, chance, highest_opset)
            if is_new
            else chance.choice(seeds)
        )
        if model := seed and _varied(seed, settings, chance, highest_opset):
            invalid = 0
            yield seed, with_blank_input(model) if chance.often(True, _SHARE_WITH_BLANK_INPUT) else model
        elif (invalid := invalid + 1) > _MOST_INVALID:
            return


def _new_seed(name: str, op_type: str, chance: Chance, opset: int) -> Seed | None:
    """Returns None if the sizes that were drawn do not fit each other."""
    inputs, attributes, output_count, highest_opset = FORMS[op_type](chance, op_type)
    values = {
        f"x{at}": numpy_helper.from_array(each, f"x{at}")
        for at, each in enumerate(inputs)
        if each is not None
    }
    names = [f"x{at}" if each is not None else "" for at, each in enumerate(inputs)]
    while not names[-1]:
        names.pop()
    outputs = [f"y{at}" for at in range(output_count)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, **attributes)],
        name,
        [],
        list(map(helper.make_empty_tensor_value_info, outputs)),
        list(values.values()),
    )
    # With every input stored, inference gives the outputs their sizes, which exporters declare too.
    stored = edits.restamped(helper.make_model(graph), min(opset, highest_opset or opset))
    try:
        model = edits.without_constants(shape_inference.infer_shapes(stored, strict_mode=True))
    except shape_inference.InferenceError:
        return None
    del model.graph.value_info[:]
    return Seed(name, model, values)


def _varied(
    seed: Seed, settings: Sequence[AttributeProto], chance: Chance, highest_opset: int
) -> ModelProto | None:
    """`settings` are attributes that the node may be given."""
    names = [port.name for port in seed.model.graph.input]
    some = chance.sample(names, chance.randrange(len(names))) if names else []
    stored = chance.one(names[1:], names[1:], [], [], some)
    if len(names) > 3 and chance.often(True, 0.2):  # Among many inputs, only this shows which must be stored.
        stored = chance.sample(names[1:], len(names) - 2)
    model = edits.with_constants(seed.model, seed.values, stored)
    if chance.often(True, 0.08):
        model = edits.retyped(model, TensorProto.INT64, TensorProto.INT32)
    own = other = seed.model.graph.input[0].type.tensor_type.elem_type if names else 0
    allowed = (
        [TYPE_CODES[each] for each in sorted(schema_of(model).inputs[0].types) if each in TYPE_CODES]
        if own
        else []
    )
    if own:
        other = chance.one(
            own, own, own, own, TensorProto.FLOAT16, *OTHER_FLOATS, chance.choice(allowed or [own])
        )
    revisions = [each for each in opsets_of_revisions(operator_of(model)) if each < highest_opset]
    opsets = chance.several(_OPSET_TRIES, *revisions, 17, highest_opset)
    if TensorProto.INT64 in allowed and chance.often(True, 0.06):  # As arithmetic on shapes has it.
        other = TensorProto.INT64
    if other in allowed:
        model = edits.retyped(model, own, other)
    if settings and chance.random() < 0.5:
        model = edits.with_attribute(model, chance.choice(settings))
    own_opset = min(edits.opset_of(model) or highest_opset, highest_opset)
    for opset in (*opsets, own_opset):
        restamped = edits.restamped(model, opset)
        if is_valid(restamped):
            return restamped
    return None
