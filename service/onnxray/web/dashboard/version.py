"""One version's report. None of these pages decodes more of it than it shows."""

from dataclasses import replace

from flask import Blueprint, request

from onnxray.registry.records import Window
from onnxray.registry.reports.stored import Remainder, StoredReport, TensorQuery
from onnxray.report.structure import Module
from onnxray.web.api.parameters import LARGEST_ID, NodeSearch, Parameters, TensorSearch, whole
from onnxray.web.context import current_catalog
from onnxray.web.dashboard.addresses import read_parameters
from onnxray.web.dashboard.gate import recorded_gate
from onnxray.web.dashboard.runs import runs_digest
from onnxray.web.dashboard.tabs import descend, render_tab, tab
from onnxray.web.dashboard.treemap import WIDTHS, treemap

pages = Blueprint("version", __name__)

_MAPPED_TENSORS = 400
_MOST_MODULE_ROWS = 1000
_OPEN_MODULE_ROWS = 24


class _LeftOut(Parameters):
    """What a treemap's tile of smaller tensors leaves out, since those parts have tiles of their own."""

    skip_modules = whole(0, LARGEST_ID, "How many of the module's largest children.", load_default=0)
    skip_tensors = whole(0, LARGEST_ID, "How many of its own largest tensors.", load_default=0)


@tab(pages, "")
def overview(stored: StoredReport) -> str:
    return render_tab(
        "overview",
        stored,
        gate=recorded_gate(stored.version),
        digest=runs_digest(stored.version),
        structure=stored.structure(),
        findings=stored.findings(),
        compatibility=stored.compatibility(),
        files=current_catalog().files(stored.version.model, stored.version.version),
    )


@tab(pages, "/size")
def size(stored: StoredReport) -> str:
    sizes, path = stored.size(), _module_path()
    module = descend(sizes.by_module, path)
    tensors = stored.tensors(TensorQuery(module=path, sort="-bytes"), Window(_MAPPED_TENSORS)).items
    others = {} if path else {name: count for name, count in sizes.by_category.items() if name != "weights"}
    maps = {kind: treemap(module, path, tensors, others, width) for kind, width in WIDTHS.items()}
    return render_tab("size", stored, size=sizes, path=path, module=module, maps=maps, tensors=tensors)


@tab(pages, "/modules")
def modules(stored: StoredReport) -> str:
    structure = stored.structure()
    root = descend(structure.modules, _module_path())
    return render_tab(
        "modules",
        stored,
        structure=structure,
        root=root,
        most_rows=_MOST_MODULE_ROWS,
        listed_depth=_depth_within(root, _MOST_MODULE_ROWS),
        open_depth=_depth_within(root, _OPEN_MODULE_ROWS),
    )


@tab(pages, "/nodes")
def nodes(stored: StoredReport) -> str:
    window, query = read_parameters(NodeSearch())
    op_types = sorted({operator.op_type for operator in stored.structure().operators}.union(query.op_type))
    return render_tab(
        "nodes",
        stored,
        page=stored.nodes(query, window),
        window=window,
        query=query,
        op_types=op_types,
        issue=None if query.issue is None else stored.issues(query.target, query.issue)[0],
    )


@tab(pages, "/weights")
def weights(stored: StoredReport) -> str:
    window, query = read_parameters(TensorSearch(), sort=request.args.get("sort") or "-bytes")
    sizes, left_out = stored.size(), read_parameters(_LeftOut())
    if any(left_out.values()):
        skipped = descend(sizes.by_module, _module_path()).children[: left_out["skip_modules"]]
        query = replace(
            query, remainder=Remainder([child.name for child in skipped], left_out["skip_tensors"])
        )
    return render_tab(
        "weights",
        stored,
        page=stored.tensors(query, window),
        window=window,
        query=query,
        dtypes=list(dict.fromkeys([*sizes.by_dtype, *query.dtype])),
        saving=stored.saving(query.saving) if query.saving else None,
    )


@tab(pages, "/compatibility")
def compatibility(stored: StoredReport) -> str:
    return render_tab("compatibility", stored, entries=stored.compatibility())


@tab(pages, "/compatibility/<target>")
def target(stored: StoredReport, target: str) -> str:
    return render_tab("target", stored, entry=stored.compatibility_with_fixes(target))


def _module_path() -> str:
    return "/".join(filter(None, request.args.get("module", "").split("/")))


def _depth_within(root: Module, rows: int) -> int:
    """How many levels below the root fit in that many rows; at least one."""
    depth, level = 0, root.children
    while level and len(level) <= rows:
        rows -= len(level)
        depth, level = depth + 1, [child for module in level for child in module.children]
    return max(depth, 1)
