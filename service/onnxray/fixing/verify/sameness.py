"""Tell whether ONNX Runtime has optimised two models to the same program.

If it has, they answer alike on every input and take equally long, so no probe and no timing could tell them apart.
"""

from pathlib import Path
from typing import BinaryIO

import xxhash
from onnx import ModelProto, TensorProto, numpy_helper

from onnxray.modelfile.editing import all_graphs, external_entries
from onnxray.modelfile.writing import read_span

Program = list[bytes]

_FIRST_IR_WITH_DEFAULTS = 4  # Since then, a caller may override an initializer that is also an input.


def read_program(path: Path) -> Program | None:
    """Returns digests of an optimised model's ports and nodes, or None if it is more than one plain graph.

    A node's covers its operator, attributes and declared types, and all that it reads. Inner names do not count.
    """
    proto = ModelProto.FromString(path.read_bytes())
    graph, data = proto.graph, path.with_name(f"{path.name}.data")
    if proto.functions or graph.sparse_initializer or len(list(all_graphs(proto))) > 1:
        return None
    data.touch()
    with data.open("rb") as file:
        values = {each.name: _weight(each, file) for each in graph.initializer}
    program = []
    for port in graph.input:
        if port.name not in values or proto.ir_version >= _FIRST_IR_WITH_DEFAULTS:
            values[port.name] = _digest(
                "input", port.name, port.type.SerializeToString(), values.get(port.name)
            )
            program.append(values[port.name])
    opsets = {each.domain: each.version for each in proto.opset_import}
    types = {each.name: each.type.SerializeToString() for each in graph.value_info}
    for node in graph.node:
        inputs = [values.get(name, name) for name in node.input]
        attributes = sorted(each.SerializeToString() for each in node.attribute)
        outputs = [name and types.get(name) for name in node.output]
        program.append(
            _digest(node.domain, node.op_type, opsets.get(node.domain), inputs, attributes, outputs)
        )
        values |= {name: _digest(program[-1], slot) for slot, name in enumerate(node.output) if name}
    program += [
        _digest(port.name, port.type.SerializeToString(), values.get(port.name)) for port in graph.output
    ]
    # Values share memory by their order and their sizes, so the order matters where a declared size may be wrong.
    return program if types else sorted(program)


def _digest(*parts: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(parts).encode())


def _weight(tensor: TensorProto, data: BinaryIO) -> bytes:
    digest = xxhash.xxh3_128()
    if tensor.data_location == TensorProto.EXTERNAL:
        entries = external_entries(tensor)
        start = int(entries.get("offset", 0))
        for chunk in read_span(data, start, start + int(entries["length"])):
            digest.update(chunk)
    elif not tensor.HasField("raw_data") and tensor.data_type != TensorProto.STRING:
        tensor = numpy_helper.from_array(numpy_helper.to_array(tensor))
    rest = TensorProto()
    rest.CopyFrom(tensor)
    for field in ("name", "doc_string", "metadata_props", "external_data", "data_location"):
        rest.ClearField(field)
    digest.update(rest.SerializeToString())
    return digest.digest()
