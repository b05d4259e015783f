"""A model while it is being fixed.

Every node and value has a name that is unique in the whole model. Names are how a draft's nodes are found in
its analysis, and how they are traced back to the original.
"""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import xxhash
from onnx import ModelProto

from onnxray.analysis import analyze_files
from onnxray.analysis.reading.dtypes import Array
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.files import (
    LARGEST_HELD_BYTES,
    Weights,
    from_proto,
    make_sparse_again,
    read_model,
    to_proto,
    write_files,
)
from onnxray.fixing.draft.graphs import PortDescriptions, graph_of, name_of
from onnxray.modelfile.editing import all_graphs, all_nodes
from onnxray.report import Report
from onnxray.report.fixes import FixChange, Obstacle
from onnxray.report.graph import Node
from onnxray.report.input_sizes import InputSizes
from onnxray.running import Model, RuntimeProcess
from onnxray.running.node_names import node_label
from onnxray.running.session.client import OutOfTimeError
from onnxray.text.cleaning import clean_text
from onnxray.text.units import plural

MOST_LISTED_NAMES = 20


class ChangeLog:
    """Changes of one kind are counted together, in the order of their first appearance."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str, str, bool], list[str]] = {}

    def add(self, code: str, text: str, noun: str, names: Iterable[str], approximates: bool = False) -> None:
        """Records a change to the named things. In `text`, {} stands for their count and `noun`."""
        if listed := list(names):
            self._names.setdefault((code, text, noun, approximates), []).extend(listed)

    def add_one(self, code: str, message: str) -> None:
        """Records a change to the model as a whole."""
        self._names[code, message, "", False] = [""]

    def copy(self) -> "ChangeLog":
        copy = ChangeLog()
        copy._names = {kind: list(names) for kind, names in self._names.items()}
        return copy

    @property
    def approximates(self) -> bool:
        return any(approximates for *_, approximates in self._names)

    def names(self, *codes: str) -> set[str]:
        return {name for (code, *_), names in self._names.items() if code in codes for name in names}

    def records(self) -> list[FixChange]:
        records = []
        for (code, text, noun, approximates), names in self._names.items():
            message = text.replace("{}", plural(len(names), noun), 1) if noun else text
            listed = [clean_text(name) for name in names[:MOST_LISTED_NAMES] if name]
            records.append(FixChange(code, clean_text(message), len(names), approximates, listed))
        return records


@dataclass(frozen=True)
class Checkpoint:
    proto: ModelProto
    changes: ChangeLog


class Draft:
    def __init__(self, original: Model, folder: Path, process: RuntimeProcess) -> None:
        self.original = original
        self.process = process
        self.weights = Weights(folder)
        self.changes = ChangeLog()
        self.dims: Mapping[str, int] = {}  # The sizes at which it is analysed.
        self.origins: dict[str, Node] = {}  # By a node's name, the original's node that it comes from.
        self.frozen: set[str] = set()  # The nodes that no rewrite may touch, since none could be verified.
        self._folder = folder
        self._names: set[str] = set()
        self._suffixes: Counter[str] = Counter()
        self._nameless: set[str] = set()
        self._analysed: tuple[object, Report] | None = None  # The latest report, and the state that it is of.
        proto, packed = read_model(original, self.weights)
        self.changes.add("packed", "Stored {} as raw bytes, not in a typed field.", "tensor", packed)
        self._ports = PortDescriptions(proto.graph)
        self.model = from_proto(proto)
        self._find_origins()
        self.make_names_unique()

    @property
    def opset(self) -> int:
        imports = self.model.opset_imports
        return imports.get("", imports.get("ai.onnx", 1))

    @property
    def has_subgraphs(self) -> bool:
        graphs = [self.model.graph, *(function.graph for function in self.model.functions.values())]
        return any(True for graph in graphs for _ in graph.subgraphs())

    def nodes(self) -> list[ir.Node]:
        """Returns the nodes of the main graph and its subgraphs, each after those that it reads from."""
        return list(self.model.graph.all_nodes())

    def unique_name(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._names.add(name)
        return name

    def make_names_unique(self) -> None:
        """Renames what repeats a name. The model's inputs and outputs keep theirs."""
        main = self.model.graph
        values = [*main.inputs, *main.outputs]
        for graph in self.model.graphs():
            values += [*graph.inputs, *graph.initializers.values()]
            values += [value for node in graph for value in node.outputs if value.name]
        nodes = self.nodes()
        self._names.update(map(name_of, values), map(name_of, nodes))
        for items in (list(dict.fromkeys(values)), nodes):
            seen = {""}
            for item in items:
                if (name := name_of(item)) in seen:
                    item.name = self.unique_name(name or getattr(item, "op_type", "value"))
                    if isinstance(item, ir.Node) and name:
                        self.changes.add("renamed", "Renamed {} that repeated a name.", "node", [name])
                    elif not name:
                        self._nameless.add(name_of(item))
                seen.add(name_of(item))
        self._find_origins()

    def new_node(
        self,
        source: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
        output_count: int = 1,
    ) -> ir.Node:
        """Returns a standard node that does part of the work of `source`, and is in no graph yet."""
        node = ir.node(op_type, inputs, attributes, num_outputs=output_count)
        self.adopt(source, node)
        return node

    def add_before(
        self, node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        """Inserts a new node with one output in front of the node that it comes from, and returns that output."""
        new = self.new_node(node, op_type, inputs, attributes)
        graph_of(node).insert_before(node, new)
        return new.outputs[0]

    def constant_for(self, node: ir.Node, array: Array) -> ir.Value:
        """Returns a new initializer for the node, named after it.

        A large one goes in the main graph, since a subgraph's data is copied for each load.
        """
        graph = self.model.graph if array.nbytes > LARGEST_HELD_BYTES else graph_of(node)
        return self.new_constant(graph, array, f"{node.name}_constant")

    def adopt(self, source: ir.Node, node: ir.Node) -> None:
        """Names a new node and its outputs after the node that it comes from."""
        node.name = self.unique_name(f"{source.name}_{node.op_type}")
        for output in node.outputs:
            if output.name != "":  # That is an optional output which is left out.
                output.name = self.unique_name(f"{node.name}_output")
        self.model.opset_imports.setdefault("", 13)
        if origin := self.origins.get(name_of(source)):
            self.origins[node.name] = origin

    def new_constant(self, graph: ir.Graph, array: Array, name: str) -> ir.Value:
        value = ir.Value(name=self.unique_name(name), const_value=self.weights.tensor(array))
        graph.register_initializer(value)
        return value

    def obstacle(self, reason: str, advice: str | None, node_names: Iterable[str]) -> Obstacle:
        """Returns an obstacle that names the original's nodes which these come from."""
        by_id = {node.id: node for name in node_names if (node := self.origins.get(name))}
        listed = list(by_id.values())[:MOST_LISTED_NAMES]
        op_types = {node.op_type for node in by_id.values()}
        op_type = op_types.pop() if len(op_types) == 1 else None
        labels, ids = [node_label(node) for node in listed], [node.id for node in listed]
        return Obstacle(reason, advice, op_type, len(by_id), labels, ids)

    def analyse(self) -> DraftAnalysis:
        """Analyses the draft as it stands. Its weights are read where they lie, and none is copied."""
        if self.process.seconds_left() <= 0:
            message = f"It did not finish within the limit of {self.process.limits.seconds:g} s."
            raise OutOfTimeError(message, "unsupported")
        path = self._folder / "draft.onnx"
        proto = self.proto()
        encoded = proto.SerializeToString()
        state = xxhash.xxh3_128_digest(encoded), self._dims_in_use()
        if self._analysed is None or self._analysed[0] != state:
            self._analysed = None  # Frees the report before the next is made.
            path.write_bytes(encoded)
            self._analysed = state, self._report(path, self.weights.files)
        return DraftAnalysis(self._analysed[1], proto, self.nodes())

    def proto(self) -> ModelProto:
        """Returns the draft with references in place of its large weights."""
        proto = to_proto(self.model)
        for graph in all_graphs(proto):  # onnx-ir declares each initializer a second time.
            produced = {name for node in graph.node for name in node.output}
            for index in reversed(range(len(graph.value_info))):
                if graph.value_info[index].name not in produced:
                    del graph.value_info[index]
        return proto

    def write(self, path: Path) -> Model:
        """Writes the draft as a model that stands alone, and analyses that."""
        proto = self.proto()
        for node in all_nodes(proto):
            if node.name in self._nameless:
                node.ClearField("name")
        self._ports.restore(proto.graph)
        make_sparse_again(proto, self.weights)
        data = write_files(proto, self.weights, path, external=bool(self.original.data))
        return Model(path, data, self._report(path, data), "the fixed model")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            yield Path(folder)

    def snapshot(self) -> Checkpoint:
        return Checkpoint(self.proto(), self.changes.copy())

    def restore(self, snapshot: Checkpoint) -> None:
        # onnx-ir renames tensors inside the message that it was read from.
        self.model = from_proto(deepcopy(snapshot.proto))
        self.changes = snapshot.changes.copy()

    def _report(self, path: Path, data: Mapping[str, Path]) -> Report:
        return analyze_files(path, data, InputSizes(self._dims_in_use())).report

    def _dims_in_use(self) -> dict[str, int]:
        names = set()
        for value in self.model.graph.inputs:
            for axis, size in enumerate(value.shape or ()):
                if not isinstance(size, int):
                    names |= {size.value, f"{value.name}[{axis}]"}
        return {name: size for name, size in self.dims.items() if name in names}

    def _find_origins(self) -> None:
        """Links each node that has no origin yet to the original's node with the same type and output."""
        report = self.original.report
        by_output = {
            (node.op_type, node.outputs[0].name): node
            for node in (*report.function_nodes, *report.nodes)
            if node.outputs
        }
        for node in self.nodes():
            if node.name and node.outputs and node.name not in self.origins:
                origin = by_output.get((node.op_type, clean_text(name_of(node.outputs[0]))))
                if origin:
                    self.origins[node.name] = origin
