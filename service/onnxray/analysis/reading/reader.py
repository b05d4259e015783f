"""Turn a model's skeleton into a SourceModel."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from msgspec.structs import replace
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
)

from onnxray.analysis.reading.attributes import (
    NonFinite,
    attribute_type,
    plain_attribute,
    plain_elements,
)
from onnxray.analysis.reading.dtypes import describe_type, item_dims
from onnxray.analysis.reading.locator import Locator
from onnxray.analysis.reading.payloads import Payload, PayloadReader, Stored, UnreadableError
from onnxray.analysis.reading.source import (
    Attribute,
    Opsets,
    SourceFunction,
    SourceGraph,
    SourceModel,
    SourceNode,
)
from onnxray.analysis.weights import non_finite_floats, scan_chunks
from onnxray.modelfile import sniff
from onnxray.modelfile.skeleton import Skeleton, too_deep
from onnxray.report.base import DEFAULT_DOMAIN, Json
from onnxray.report.graph import MAX_LISTED_ELEMENTS, Port, StoredTensor
from onnxray.text.cleaning import clean_text, clean_texts

_TENSOR_TYPES = (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR)
_TENSOR_LIST_TYPES = (AttributeProto.TENSORS, AttributeProto.SPARSE_TENSORS)
NEWEST_IR: int = onnx.IR_VERSION
NEWEST_OPSET: int = onnx.defs.onnx_opset_version()


class Ordering(NamedTuple):
    nodes: list[SourceNode]
    unsorted: list[SourceNode]
    cyclic: list[SourceNode]  # In or behind a cycle; they come last in `nodes`.
    free_names: tuple[str, ...]


def order_nodes(nodes: list[SourceNode], given: set[str], outputs: list[str]) -> Ordering:
    """Keeps the file's order as far as it is valid. `given` are the graph's inputs and initializers."""
    defined = given | {""}
    early: list[tuple[SourceNode, str]] = []
    for node in nodes:
        if not defined.issuperset(node.inputs) or node.captured:
            early += [(node, name) for name in (*node.inputs, *node.captured) if name not in defined]
        defined.update(node.outputs)
    read = [*(name for _, name in early), *outputs]
    free_names = tuple(dict.fromkeys(name for name in read if name not in defined))
    unsorted = list({id(node): node for node, name in early if name in defined}.values())
    if not unsorted:
        return Ordering(nodes, [], [], free_names)

    produced = defined - given - {""}
    readers = defaultdict(list)
    waiting = []
    for index, node in enumerate(nodes):
        needs = produced.intersection((*node.inputs, *node.captured))
        waiting.append(len(needs))
        for name in needs:
            readers[name].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        node = nodes[heapq.heappop(ready)]
        ordered.append(node)
        for name in node.outputs:
            for reader in readers.pop(name, ()):
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, reader)
    cyclic = [node for node, count in zip(nodes, waiting, strict=True) if count]
    return Ordering(ordered + cyclic, [] if cyclic else unsorted, cyclic, free_names)


def parse_model(encoded: bytes) -> ModelProto:
    try:
        return ModelProto.FromString(encoded)
    except DecodeError as error:
        raise (too_deep() if "depth" in str(error).lower() else sniff.unrecognised()) from None


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> Opsets:
    return {clean_text(entry.domain) or DEFAULT_DOMAIN: entry.version for entry in imports}


class SourceReader:
    def __init__(self, locator: Locator, payloads: PayloadReader, max_depth: int) -> None:
        self._locator = locator
        self._payloads = payloads
        self._max_depth = max_depth
        self._texts: dict[str, str] = {}  # One copy of each name, however many nodes use it.
        self._plain: dict[bytes, Attribute] = {}
        self._constants: dict[bytes, tuple[str, AttributeProto, Stored]] = {}
        self._tensors: list[Stored] = []
        self._attribute_payloads: list[Payload] = []
        self._unsorted: list[SourceNode] = []
        self._cyclic: list[SourceNode] = []

    def model(self, proto: ModelProto) -> SourceModel:
        graph = self._graph(proto.graph, 0)
        functions = {
            (clean_text(each.domain) or DEFAULT_DOMAIN, clean_text(each.name), each.overload): self.function(
                each
            )
            for each in proto.functions
        }
        training = self.apart()
        for info in proto.training_info:
            training._graph(info.initialization, 0)
            training._graph(info.algorithm, 0)
        self._texts.clear()
        return SourceModel(
            proto=proto,
            opsets=read_opsets(proto.opset_import),
            graph=graph,
            functions=functions,
            inputs=[port for port in map(_port, graph.inputs) if port.name not in graph.initializers],
            outputs=[_port(output) for output in proto.graph.output],
            item_dims=[name for port in graph.inputs for name in item_dims(port.type)],
            tensors=self._tensors,
            attribute_payloads=self._attribute_payloads,
            training_payloads=[payload for stored in training._tensors for payload in stored.payloads]
            + training._attribute_payloads,
            external_payloads=self._locator.external,
            unsorted=self._unsorted,
            cyclic=self._cyclic,
        )

    def apart(self) -> "SourceReader":
        """A reader whose tensors do not count as the model's."""
        return SourceReader(self._locator, self._payloads, self._max_depth)

    def function(self, proto: FunctionProto) -> SourceFunction:
        name = ":".join(clean_text(part) for part in (proto.name, proto.overload) if part)
        body = SourceGraph(name, [], [], clean_texts(proto.input[:]), clean_texts(proto.output[:]))
        body.declared = {clean_text(info.name): info.type for info in proto.value_info}
        self._add_nodes(body, proto.node, 0)
        defaults = [self.attribute(attribute) for attribute in proto.attribute_proto]
        return SourceFunction(
            proto, body, read_opsets(proto.opset_import), {each.name: each for each in defaults}
        )

    def attribute(self, proto: AttributeProto, depth: int = 0, constant: str | None = None) -> Attribute:
        """`constant` is the output's name, if the attribute belongs to a Constant node."""
        kind = proto.type or attribute_type(proto)
        if kind == AttributeProto.TENSOR and constant is not None:
            # Exports repeat a few small constants by the thousand.
            key = proto.SerializeToString()
            if first := self._constants.get(key):
                return self._same_constant(*first, constant)
        if kind in _TENSOR_TYPES and not proto.ref_attr_name:
            name = clean_text(proto.name)
            tensor = proto.t if kind == AttributeProto.TENSOR else proto.sparse_tensor
            if constant is not None:
                stored = self._store(tensor, constant, "constant")
                if kind == AttributeProto.TENSOR and stored.values.location is None:
                    self._constants[key] = name, proto, stored
                return Attribute(name, proto, {"tensor": stored.record.id}, stored.record.id, stored=stored)
            value, non_finite = self._tensor_value(tensor)
            return Attribute(name, proto, value, (name, repr(value)), non_finite=non_finite)
        if kind in _TENSOR_LIST_TYPES and not proto.ref_attr_name:
            read = [*map(self._tensor_value, proto.tensors), *map(self._tensor_value, proto.sparse_tensors)]
            values = [value for value, _ in read]
            non_finite = next((found for _, found in read if found), None)
            return Attribute(
                clean_text(proto.name), proto, values, (proto.name, repr(values)), non_finite=non_finite
            )
        if kind in (AttributeProto.GRAPH, AttributeProto.GRAPHS) and not proto.ref_attr_name:
            protos = [proto.g] if kind == AttributeProto.GRAPH else proto.graphs
            graphs = tuple(self._graph(graph, depth + 1) for graph in protos)
            return Attribute(clean_text(proto.name), proto, None, object(), graphs)
        key = proto.SerializeToString()
        if key not in self._plain:
            name, reference = clean_text(proto.name), clean_text(proto.ref_attr_name)
            self._plain[key] = Attribute(
                name,
                proto,
                plain_attribute(proto),
                key,
                reference=reference,
                non_finite=non_finite_floats(proto),
            )
        return self._plain[key]

    def _same_constant(self, name: str, proto: AttributeProto, first: Stored, output: str) -> Attribute:
        index = len(self._tensors)
        stored = Stored(replace(first.record, id=index, name=output, users=[]), first.values)
        self._tensors.append(stored)
        return Attribute(name, proto, {"tensor": index}, index, stored=stored)

    def _graph(self, proto: GraphProto, depth: int) -> SourceGraph:
        if depth > self._max_depth:
            raise too_deep(self._max_depth)
        graph = SourceGraph(clean_text(proto.name), [], list(proto.input))
        graph.input_names = [clean_text(port.name) for port in graph.inputs]
        graph.output_names = [clean_text(port.name) for port in proto.output]
        graph.declared = {clean_text(info.name): info.type for info in proto.value_info}
        graph.without_value_info = frozenset(graph.output_names).difference(graph.declared)
        graph.declared.update(zip(graph.output_names, (port.type for port in proto.output), strict=True))
        for dense in proto.initializer:
            name = clean_text(dense.name)
            self._texts[name] = name
            graph.initializers[name] = self._store(dense, name, "initializer")
        for sparse in proto.sparse_initializer:
            name = clean_text(sparse.values.name)
            graph.initializers[name] = self._store(sparse, name, "initializer")
        self._add_nodes(graph, proto.node, depth)
        return graph

    def _add_nodes(self, graph: SourceGraph, protos: Sequence[NodeProto], depth: int) -> None:
        given = {*graph.input_names, *graph.initializers}
        nodes = [self._node(protos, position, depth) for position in range(len(protos))]
        ordering = order_nodes(nodes, given, graph.output_names)
        graph.nodes, graph.free_names = ordering.nodes, ordering.free_names
        self._unsorted += ordering.unsorted
        self._cyclic += ordering.cyclic

    def _node(self, siblings: Sequence[NodeProto], position: int, depth: int) -> SourceNode:
        proto = siblings[position]
        read = proto.input[:]
        texts = clean_texts([proto.op_type, proto.domain or DEFAULT_DOMAIN, *read, *proto.output[:]])
        shared = tuple(map(self._texts.setdefault, texts, texts))
        op_type, domain, first_output = shared[0], shared[1], 2 + len(read)
        inputs, outputs = shared[2:first_output], shared[first_output:]
        node = SourceNode(siblings, position, clean_text(proto.name), op_type, domain, inputs, outputs, ())
        if attributes := proto.attribute[:]:
            is_constant = op_type == "Constant" and domain == DEFAULT_DOMAIN
            constant = (node.outputs[0] if node.outputs else node.name) if is_constant else None
            node.attributes = tuple([self.attribute(attribute, depth, constant) for attribute in attributes])
            if graphs := [graph for attribute in node.attributes for graph in attribute.graphs]:
                node.captured = tuple(name for graph in graphs for name in graph.free_names)
        return node

    def _store(
        self, proto: TensorProto | SparseTensorProto, name: str, kind: Literal["initializer", "constant"]
    ) -> Stored:
        stored = self._located(proto, name, kind)
        self._tensors.append(stored)
        return stored

    def _located(
        self, proto: TensorProto | SparseTensorProto, name: str, kind: Literal["initializer", "constant"]
    ) -> Stored:
        if isinstance(proto, TensorProto):
            values, indices = self._locator.locate(proto), None
            shape, encoding = values.shape, values.encoding
        else:
            values, indices = self._locator.locate(proto.values), self._locator.locate(proto.indices)
            shape, encoding = list(proto.dims), "sparse"
        dtype = values.dtype.name if values.dtype else None
        index = len(self._tensors)
        record = StoredTensor(
            index, name, kind, dtype, shape, values.elements, 0, 0, encoding, values.location, []
        )
        return Stored(record, values, indices)

    def _tensor_value(self, proto: TensorProto | SparseTensorProto) -> tuple[Json, NonFinite | None]:
        """Read an attribute's tensor, and return it as a report shows it, with any NaN or infinity in it."""
        stored = self._located(proto, "", "constant")
        self._attribute_payloads += stored.payloads
        digest = listed = non_finite = None
        try:
            with np.errstate(all="ignore"):
                scanned = scan_chunks(self._payloads.chunks(stored.values), stored.values.elements)
            digest, non_finite = scanned.hash, scanned.non_finite
        except UnreadableError:
            pass
        if stored.elements <= MAX_LISTED_ELEMENTS and (array := stored.array(self._payloads)) is not None:
            listed = plain_elements(array)
        shown = {"dtype": stored.record.dtype, "shape": stored.record.shape, "hash": digest, "value": listed}
        return shown, non_finite


def _port(proto: ValueInfoProto) -> Port:
    return Port(clean_text(proto.name), *describe_type(proto.type))


def is_newer_than_onnx(model: SourceModel) -> bool:
    return model.proto.ir_version > NEWEST_IR or model.opsets.get(DEFAULT_DOMAIN, 0) > NEWEST_OPSET


class OpenModel(NamedTuple):
    model: SourceModel
    reader: SourceReader
    payloads: PayloadReader
    file_sizes: dict[str, int]  # Of the data files that the model names.
    unreferenced: dict[str, int]  # The bytes of each that no tensor refers to.


@contextmanager
def open_model(
    path: Path, skeleton: Skeleton, data: Mapping[str, Path], max_depth: int
) -> Iterator[OpenModel]:
    """Reads the graph. Within the block its weights can be read too, and numpy warns of no overflow in them."""
    locator = Locator(path, skeleton, data)
    with PayloadReader() as payloads, np.errstate(all="ignore"):
        reader = SourceReader(locator, payloads, max_depth)
        model = reader.model(parse_model(skeleton.take_encoded()))
        yield OpenModel(model, reader, payloads, locator.file_sizes, locator.settle_shared_spans())
