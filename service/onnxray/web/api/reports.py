"""The parts of a version's report, and its files."""

import posixpath
from functools import partial

import msgspec
from flask import Response

from onnxray.registry.records import UploadedFile, Window, page_of
from onnxray.registry.reports.stored import NodeQuery, TensorQuery
from onnxray.report.compatibility import Compatibility
from onnxray.report.findings import Finding
from onnxray.report.graph import Node, StoredTensor
from onnxray.report.size import Size
from onnxray.report.structure import Structure
from onnxray.targets import oldest_ort_version, ort_versions
from onnxray.web.api.answers import DOWNLOAD, download, download_stream, list_of, listing
from onnxray.web.api.parameters import FindingSearch, NodeSearch, Paged, TensorSearch
from onnxray.web.api.routes import VERSION, Routes, narrow, narrowed
from onnxray.web.context import current_catalog

routes = Routes(
    "reports", __name__, description="What the analysis found. Until it has ended, these give 409."
)

_Tensor = narrowed(StoredTensor, "Tensor", "sample")
_TargetVerdict = narrowed(Compatibility, "CompatibilitySummary", "issues", "cut_node_ids")
_TargetVerdicts = msgspec.defstruct(
    "CompatibilityList",
    [("ort_versions", list[str]), ("oldest_ort_version", str | None)],
    bases=(list_of(_TargetVerdict),),
)
_reading = partial(routes.operation, errors=(409,))


@_reading(f"GET {VERSION}/structure", Structure)
def get_structure(model: str, ref: str) -> Structure:
    """Get metadata, operators, modules, subgraphs, functions and quantization"""
    return current_catalog().report(model, ref).structure()


@_reading(f"GET {VERSION}/size", Size)
def get_size(model: str, ref: str) -> Size:
    """Get where every byte goes, and what could be saved"""
    return current_catalog().report(model, ref).size()


@_reading(f"GET {VERSION}/findings", list_of(Finding), query=FindingSearch)
def list_findings(search: tuple[Window, str | None], model: str, ref: str) -> object:
    """List what is wrong with the model"""
    window, severity = search
    findings = current_catalog().report(model, ref).findings()
    return listing(page_of([each for each in findings if severity in (None, each.severity)], window))


@_reading(f"GET {VERSION}/nodes", list_of(Node), query=NodeSearch)
def list_nodes(search: tuple[Window, NodeQuery], model: str, ref: str) -> object:
    """List nodes

    Of the main graph and its subgraphs, with ids in the order of execution. The ids after those are of the nodes
    in functions, which are listed once for each call.
    """
    window, query = search
    return listing(current_catalog().report(model, ref).nodes(query, window))


@_reading(f"GET {VERSION}/nodes/<int:node_id>", Node)
def get_node(model: str, ref: str, node_id: int) -> Node:
    """Get a node"""
    return current_catalog().report(model, ref).node(node_id)


@_reading(f"GET {VERSION}/tensors", list_of(_Tensor), query=TensorSearch)
def list_tensors(search: tuple[Window, TensorQuery], model: str, ref: str) -> object:
    """List stored tensors"""
    window, query = search
    return listing(current_catalog().report(model, ref).tensors(query, window), partial(narrow, into=_Tensor))


@_reading(f"GET {VERSION}/tensors/<int:tensor_id>", _Tensor)
def get_tensor(model: str, ref: str, tensor_id: int) -> object:
    """Get a stored tensor"""
    return narrow(current_catalog().report(model, ref).tensor(tensor_id), _Tensor)


@_reading(f"GET {VERSION}/compatibility", _TargetVerdicts, query=Paged)
def list_compatibility(paging: tuple[Window, object], model: str, ref: str) -> object:
    """List the verdict on every target

    `ort_versions` are the releases of ONNX Runtime, among the built-in targets, that load the model.
    """
    entries = current_catalog().report(model, ref).compatibility()
    loading = {"ort_versions": ort_versions(entries), "oldest_ort_version": oldest_ort_version(entries)}
    return listing(page_of(entries, paging[0]), partial(narrow, into=_TargetVerdict)) | loading


@_reading(f"GET {VERSION}/compatibility/<target>", Compatibility)
def get_compatibility(model: str, ref: str, target: str) -> Compatibility:
    """Get the verdict on one target, with its issues and advice"""
    return current_catalog().report(model, ref).compatibility_with(target)


@routes.operation(f"GET {VERSION}/graph.onnx", DOWNLOAD, errors=(409, 429))
def get_graph(model: str, ref: str) -> Response:
    """Download the model without its large weights

    It is part of the report, so retention keeps it.
    """
    return download(f"{model}.graph.onnx", current_catalog().report(model, ref).graph_onnx())


@routes.operation(f"GET {VERSION}/files", list_of(UploadedFile), query=Paged)
def list_files(paging: tuple[Window, object], model: str, ref: str) -> object:
    """List the uploaded files

    Unpacked, the model first. A model sent as a raw body is called `model.onnx`.
    """
    return listing(page_of(current_catalog().files(model, ref), paging[0]))


@routes.operation(f"GET {VERSION}/files/<path:path>", DOWNLOAD, errors=(410, 429))
def get_file(model: str, ref: str, path: str) -> Response:
    """Download a file as it was uploaded"""
    file, stream = current_catalog().open_file(model, ref, path)
    response = download_stream(posixpath.basename(path), stream)
    response.content_length = file.bytes
    response.set_etag(file.sha256)
    return response
