"""Lay a model out in a scratch folder, and load it or an edited copy of it."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from onnx import GraphProto, ModelProto

from onnxray.analysis.reading.payloads import RAW_DATA
from onnxray.modelfile.editing import all_nodes, all_tensors, external_entries, refer_to, set_nodes, subgraphs
from onnxray.modelfile.locations import match_locations, normalise_location
from onnxray.modelfile.skeleton import PAYLOAD_KEY, Skeleton, read_skeleton
from onnxray.modelfile.writing import write_model
from onnxray.report.graph import Graph
from onnxray.running.node_names import NodeNames
from onnxray.running.options import Model
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from onnxray.running.session.client import RemoteSession, RuntimeProcess
from onnxray.text.cleaning import clean_texts
from onnxray.text.units import format_bytes

_UNOPTIMISED = LoadOptions(optimise=False)
# A runtime's shape inference reads no external data, so what could be a shape stays in the file.
_SMALLEST_REFERRED_BYTES = 16 * 1024


class StagedModel:
    """A runtime refuses data files behind a symbolic link or under another name, and must see no others."""

    def __init__(self, model: Model, folder: Path, process: RuntimeProcess) -> None:
        self.model = model
        self.report = model.report
        self.names = NodeNames(model.report)
        self.folder = folder
        self.process = process
        self.sessions: list[RemoteSession] = []  # Of the model itself, and not of edited copies.

    @cached_property
    def skeleton(self) -> Skeleton:
        with self.process.noting_machine_faults():
            return read_skeleton(self.model.path)

    @cached_property
    def on_cpu(self) -> "StagedModel":
        """The same model on ONNX Runtime's CPU provider, which alone lets a run look at the values inside."""
        if self.process.is_reference:
            return self
        return StagedModel(
            self.model, self.folder.with_name(f"{self.folder.name}-cpu"), self.process.on_cpu()
        )

    @property
    def needed_bytes(self) -> int:
        """A low estimate of the memory that a run takes."""
        summary = self.report.summary
        return summary.weight_bytes + (summary.peak_activation_bytes or 0)

    def load(self, options: LoadOptions) -> RemoteSession:
        """Loads the model's own bytes or, if it has nodes with no name, a copy that differs only in that."""
        return self.begin_load(options, self.process)()

    def begin_load(self, options: LoadOptions, process: RuntimeProcess) -> Callable[[], RemoteSession]:
        """Is like `load`, in that process. Returns a function that waits for the session."""
        inputs = [port.name for port in self.report.summary.inputs]
        outputs = [(port.name, port.dtype) for port in self.report.summary.outputs]
        options = options._replace(inputs=inputs, outputs=outputs, input_shapes=self._input_shapes)
        await_session = process.begin_load(self._path, options, with_folder=True, copied=self._copied)

        def finish() -> RemoteSession:
            self.sessions.append(await_session())
            return self.sessions[-1]

        return finish

    def load_edited(self, proto: ModelProto, options: LoadOptions = _UNOPTIMISED) -> RemoteSession:
        """Loads what the caller made of `editable()`."""
        path = self._path.with_name("onnxray-edited.onnx")
        try:
            # Weights in place may be unaligned, so they serve only copies that nobody times.
            refers = self.process.is_reference and not (options.optimise or options.optimised_path)
            self.write(self._with_weights_in_place(proto) if refers else proto, path)
            options = options._replace(input_shapes=options.input_shapes or self._input_shapes)
            copied = self._files_of_subgraphs(proto) if self._copied else ()
            return self.process.begin_load(path, options, with_folder=True, copied=copied)()
        finally:
            path.unlink(missing_ok=True)

    @cached_property
    def _copied(self) -> set[Path]:
        """ONNX's checker, which sees only subgraphs' tensors, refuses a data file that has a second hard link."""
        if not self.model.data or len(self.report.graphs) == 1:
            return set()
        return self._files_of_subgraphs(ModelProto.FromString(self.skeleton.encoded))

    def _files_of_subgraphs(self, proto: ModelProto) -> set[Path]:
        graphs = [graph for node in all_nodes(proto) for graph in subgraphs(node)]
        tensors = (tensor for graph in graphs for tensor in all_tensors(ModelProto(graph=graph)))
        locations = {normalise_location(external_entries(each).get("location", "")) for each in tensors}
        return {self.folder / location for location in locations if location} & set(self.folder.rglob("*"))

    def _with_weights_in_place(self, edited: ModelProto) -> ModelProto:
        """Returns a copy whose large weights are external data in the model's own file, which spares writing them."""
        proto = ModelProto()
        proto.CopyFrom(edited)
        for tensor in proto.graph.initializer:
            index = external_entries(tensor).get(PAYLOAD_KEY, "")
            is_cut = index.isdigit() and int(index[:20]) < len(self.skeleton.payloads)
            pieces = self.skeleton.payloads[int(index[:20])] if is_cut else []
            if len(pieces) == 1 and pieces[0].field == RAW_DATA and not pieces[0].framed:
                start, end = pieces[0].start, pieces[0].end
                if end - start >= _SMALLEST_REFERRED_BYTES:
                    refer_to(tensor, location=self._own_bytes.name, offset=start, length=end - start)
        return proto

    @cached_property
    def _own_bytes(self) -> Path:
        if not self.names.given:
            return self._path
        path = self._path.with_name("onnxray-weights")
        with self.process.noting_machine_faults():
            self.process.link_or_copy(self.model.path, path)
        return path

    def editable(self) -> ModelProto:
        """Returns the model without its large weights, with its main graph in execution order."""
        return ModelProto.FromString(self._in_execution_order)

    @cached_property
    def _input_shapes(self) -> list[tuple[str, list[int]]]:
        """The shapes at which the model was analysed. A size that is unknown is 1."""
        summary, shapes = self.report.summary, []
        for port in summary.inputs:
            sizes = [summary.dims.get(size) if isinstance(size, str) else size for size in port.shape or ()]
            shapes.append((port.name, [size or 1 for size in sizes]))
        return shapes

    @cached_property
    def _in_execution_order(self) -> bytes:
        proto = self._named_proto()
        order = self._node_ids(proto.graph, self.report.graphs[0])
        if None not in order:
            in_order = sorted(zip(order, proto.graph.node, strict=True), key=lambda pair: pair[0] or 0)
            set_nodes(proto.graph, [node for _, node in in_order])
        return proto.SerializeToString()

    @cached_property
    def _path(self) -> Path:
        self._check_can_be_tried()
        with self.process.noting_machine_faults():
            return self._lay_out()

    def _lay_out(self) -> Path:
        self.folder.mkdir(exist_ok=True)
        if self.model.data:
            locations = set(filter(None, map(normalise_location, self.skeleton.locations)))
            for location, name in match_locations(locations, self.model.data).items():
                self.process.link_or_copy(self.model.data[name], self.folder / location)
            self._make_detours()
        path = self.folder / "onnxray-model.onnx"
        if path.exists():
            raise RuntimeFailure(f"A data file may not be called {path.name}.", "unsupported")
        if self.names.given:
            self.write(self._named_proto(), path)
        else:
            self.process.link_or_copy(self.model.path, path)
        return path

    def write(self, proto: ModelProto, path: Path) -> None:
        """Writes what the caller made of `editable()`, with its weights. External data stays where it is."""
        with self.process.noting_machine_faults():
            write_model(proto.SerializeToString(), self.skeleton.payloads, self.model.path, path)

    def _make_detours(self) -> None:
        """A location such as sub/../w.bin opens only if the folder that it passes through exists."""
        for location in filter(normalise_location, self.skeleton.locations):
            parts = location.split(b"/")
            for end, part in enumerate(parts):
                if part == b".." and (folder := normalise_location(b"/".join(parts[:end]))):
                    (self.folder / folder).mkdir(parents=True, exist_ok=True)

    def _check_can_be_tried(self) -> None:
        for finding in self.report.findings:
            if finding.code == "missing_external_data":
                raise RuntimeFailure(f"Its weights are not all at hand. {finding.message}", "unsupported")
        limit = self.process.limits.memory_bytes
        if self.needed_bytes > limit:
            message = f"It needs at least {format_bytes(self.needed_bytes)} of memory"
            raise RuntimeFailure(f"{message}, and the limit is {format_bytes(limit)}.", "memory")

    def _named_proto(self) -> ModelProto:
        proto = ModelProto.FromString(self.skeleton.encoded)
        if self.names.given:
            self._name_nodes(proto.graph, self.report.graphs[0])
        return proto

    def _name_nodes(self, proto: GraphProto, graph: Graph) -> None:
        for node, node_id in zip(proto.node, self._node_ids(proto, graph), strict=True):
            if node_id is None:
                continue
            if node_id in self.names.given:
                node.name = self.names.given[node_id]
            for attribute in node.attribute:
                held = self.report.node(node_id).attributes.get(attribute.name)
                if attribute.HasField("g") and isinstance(held, dict) and "graph" in held:
                    self._name_nodes(attribute.g, self.report.graphs[held["graph"]])

    def _node_ids(self, proto: GraphProto, graph: Graph) -> list[int | None]:
        """Returns the report's id of each node. Within a graph, its outputs identify a node."""
        by_outputs = {
            tuple(value.name for value in self.report.node(node_id).outputs): node_id
            for node_id in graph.nodes
        }
        return [by_outputs.get(tuple(clean_texts(list(node.output)))) for node in proto.node]


class SharedSession:
    """One session for several steps, which is loaded again if one has closed it or the runtime has crashed."""

    def __init__(self, model: StagedModel, session: RemoteSession, options: LoadOptions) -> None:
        self.latest = session
        self._model = model
        self._options = options

    def opened(self) -> RemoteSession:
        if not self.latest.is_open:
            self.latest = self._model.load(self._options)
        return self.latest

    def close(self) -> None:
        self.latest.close()
