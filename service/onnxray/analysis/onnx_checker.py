"""Run `onnx.checker` on a model without its weights."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import Message
from onnx import ModelProto, TensorProto

from onnxray.analysis.operators.schemas import find_schema
from onnxray.analysis.operators.shapes.microsoft import MICROSOFT, RUNTIME_ONLY_OPERATORS
from onnxray.analysis.reading.reader import is_newer_than_onnx
from onnxray.analysis.reading.source import SourceGraph, SourceModel
from onnxray.modelfile.editing import with_nested
from onnxray.modelfile.skeleton import OMITTED_LOCATION
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.text.cleaning import clean_text

_WITHOUT_TENSORS = ("ValueInfoProto", "StringStringEntryProto")


def first_objection(model: SourceModel, encoded: bytes) -> str | None:
    """Return the checker's message, or None if it accepts the model or is too old to judge it."""
    if is_newer_than_onnx(model):
        return None
    try:
        onnx.checker.check_model(_without_outside_references(model, encoded))
    except MemoryError:
        raise
    except Exception as error:
        # Its message quotes names, and fails to decode if they are not UTF-8.
        return clean_text(error.object if isinstance(error, UnicodeDecodeError) else str(error))
    return None


def _without_outside_references(model: SourceModel, encoded: bytes) -> bytes:
    """Return the model as the checker should see it, edited in a copy if need be.

    The checker would look for data files in the working directory, and knows no runtime's own operators.
    """
    opset = model.opsets.get(DEFAULT_DOMAIN)
    foreign = {
        op_type
        for op_type in _runtime_operators(model.graph)
        if find_schema(DEFAULT_DOMAIN, op_type, opset) is None
    }
    if not foreign and not model.external_payloads:
        return encoded
    copy = ModelProto.FromString(encoded)
    for tensor in _tensors(copy):
        if tensor.data_location == TensorProto.EXTERNAL:
            del tensor.external_data[:]
            tensor.external_data.add(key="location", value=OMITTED_LOCATION)
    if foreign:
        for node in with_nested(copy.graph.node):
            if node.op_type in foreign and node.domain in ("", DEFAULT_DOMAIN):
                node.domain = MICROSOFT
        if MICROSOFT not in model.opsets:
            copy.opset_import.add(domain=MICROSOFT, version=1)
    return copy.SerializeToString()


def _runtime_operators(graph: SourceGraph) -> Iterator[str]:
    """Yield each use, at any depth, of an operator that ONNX Runtime adds to the default domain."""
    for node in graph.nodes:
        if node.op_type in RUNTIME_ONLY_OPERATORS and node.domain == DEFAULT_DOMAIN:
            yield node.op_type
        for attribute in node.attributes:
            for subgraph in attribute.graphs:
                yield from _runtime_operators(subgraph)


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Yield every tensor within a model, wherever it stands."""
    for field, content in message.ListFields():
        if field.message_type is None or field.message_type.name in _WITHOUT_TENSORS:
            continue
        for inner in [content] if isinstance(content, Message) else content:
            if isinstance(inner, TensorProto):
                yield inner
            else:
                yield from _tensors(inner)
