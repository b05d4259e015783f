"""One version's report and its fixes. None of these pages decodes more of the report than it shows."""

from dataclasses import dataclass, replace
from typing import TypeVar

from flask import request

from onnxray.registry.errors import Invalid, NotFound
from onnxray.registry.fixes import VersionFixes
from onnxray.registry.names import split_address
from onnxray.registry.records import UploadedFile, Version, Window
from onnxray.registry.reports import team_targets
from onnxray.registry.reports.stored import Remainder, StoredReport, TensorQuery
from onnxray.render.fix import figures_table, headline, qualifiers, verification_text
from onnxray.report.compatibility import Issue
from onnxray.report.findings import CLEANED_UP, PRECISIONS
from onnxray.report.fixes import INT8_MODES, Fix
from onnxray.report.input_sizes import format_settings, parse_dims, parse_shapes
from onnxray.report.runs import TASK_CHOICES
from onnxray.report.size import ModuleSize
from onnxray.report.structure import Module
from onnxray.web.api.parameters import LARGEST_ID, NodeSearch, Paged, Parameters, TensorSearch, whole
from onnxray.web.context import current_catalog, current_registry
from onnxray.web.dashboard.common import pages, read_parameters, recorded_gate, render_tab, tab, version_url
from onnxray.web.dashboard.formats import may
from onnxray.web.dashboard.runs import runs_digest
from onnxray.web.dashboard.treemap import WIDTHS, treemap

_MAPPED_TENSORS = 400
_MOST_MODULE_ROWS = 1000
_OPEN_MODULE_ROWS = 24

Tree = TypeVar("Tree", Module, ModuleSize)


class _LeftOut(Parameters):
    """What a treemap's tile of smaller tensors leaves out, since those parts have tiles of their own."""

    skip_modules = whole(0, LARGEST_ID, "How many of the module's largest children.", load_default=0)
    skip_tensors = whole(0, LARGEST_ID, "How many of its own largest tensors.", load_default=0)


@tab("")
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


@tab("/size")
def size(stored: StoredReport) -> str:
    sizes, path = stored.size(), _module_path()
    module = _descend(sizes.by_module, path)
    tensors = stored.tensors(TensorQuery(module=path, sort="-bytes"), Window(_MAPPED_TENSORS)).items
    others = {} if path else {name: count for name, count in sizes.by_category.items() if name != "weights"}
    maps = {kind: treemap(module, path, tensors, others, width) for kind, width in WIDTHS.items()}
    return render_tab("size", stored, size=sizes, path=path, module=module, maps=maps, tensors=tensors)


@tab("/modules")
def modules(stored: StoredReport) -> str:
    structure = stored.structure()
    root = _descend(structure.modules, _module_path())
    return render_tab(
        "modules",
        stored,
        structure=structure,
        root=root,
        most_rows=_MOST_MODULE_ROWS,
        listed_depth=_depth_within(root, _MOST_MODULE_ROWS),
        open_depth=_depth_within(root, _OPEN_MODULE_ROWS),
    )


@tab("/nodes")
def nodes(stored: StoredReport) -> str:
    window, query = read_parameters(NodeSearch())
    op_types = sorted({*stored.op_types(), *query.op_type})
    return render_tab(
        "nodes",
        stored,
        page=stored.nodes(query, window),
        window=window,
        query=query,
        op_types=op_types,
        issue=None if query.issue is None else stored.issues(query.target, query.issue)[0],
    )


@tab("/weights")
def weights(stored: StoredReport) -> str:
    window, query = read_parameters(TensorSearch(), sort=request.args.get("sort") or "-bytes")
    sizes, left_out = stored.size(), read_parameters(_LeftOut())
    if any(left_out.values()):
        skipped = _descend(sizes.by_module, _module_path()).children[: left_out["skip_modules"]]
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


@tab("/compatibility")
def compatibility(stored: StoredReport) -> str:
    return render_tab("compatibility", stored, entries=stored.compatibility())


@tab("/compatibility/<target>")
def target(stored: StoredReport, target: str) -> str:
    return render_tab("target", stored, entry=stored.compatibility_with_fixes(target))


def _descend(root: Tree, path: str) -> Tree:
    module = root
    for name in filter(None, path.split("/")):
        found = [child for child in module.children if child.name == name]
        if not found:
            raise NotFound("module_not_found", f"This version has nothing under the module {path[:200]!r}.")
        module = found[0]
    return module


def _module_path() -> str:
    return "/".join(filter(None, request.args.get("module", "").split("/")))


def _depth_within(root: Module, rows: int) -> int:
    """How many levels below the root fit in that many rows; at least one."""
    depth, level = 0, root.children
    while level and len(level) <= rows:
        rows -= len(level)
        depth, level = depth + 1, [child for module in level for child in module.children]
    return max(depth, 1)


# A version's fixes: the form that starts one, each one's result, and the links that fill in the form.


@dataclass(frozen=True)
class FixedModel:
    version: Version
    files: list[UploadedFile]


@tab("/fixes")
def fix_list(stored: StoredReport) -> str:
    window, _ = read_parameters(Paged())
    try:
        dims, shapes = parse_dims(request.args.getlist("dim")), parse_shapes(request.args.getlist("shape"))
    except ValueError as error:
        raise Invalid("invalid_parameter", str(error)) from None
    return render_tab(
        "fixes",
        stored,
        page=_fixes_of(stored).page(window),
        window=window,
        targets=team_targets.target_ids(current_registry()),
        dims=dims,
        shapes=shapes,
        int8_modes=INT8_MODES,
        tasks=TASK_CHOICES,
        runs_are_off=current_registry().settings.run == "off",
    )


@tab("/fixes/<fix>")
def fix_page(stored: StoredReport, fix: str) -> str:
    found = _fixes_of(stored).get(fix)
    return render_tab(
        "fix",
        stored,
        fix=found,
        figures=figures_table(found.before, found.after) if found.before and found.after else None,
        headline=headline(found),
        is_qualified=bool(qualifiers(found)),
        verification=verification_text(found),
        result=_fixed_model(found, stored.version),
        again_url=_form_with_options_of(found, stored),
    )


@pages.app_template_global()
def fix_url_for_code(version: Version, code: str) -> str | None:
    """Returns the address of the form that mends a finding or makes a saving, or None if there is none to offer."""
    if code not in CLEANED_UP and code not in PRECISIONS:
        return None
    return _form_url(version, precision=PRECISIONS.get(code))


@pages.app_template_global()
def fix_url_for_issue(version: Version, target: str, issue: Issue) -> str | None:
    """Returns the address of the form that mends a target's issue, or None if there is none to offer."""
    if issue.fix in (None, "none") or version.summary is None:
        return None
    return _form_url(
        version, target=target, dim=format_settings(version.summary.dims) if issue.fix == "dims" else []
    )


def _form_url(version: Version, **chosen: object) -> str | None:
    can_fix = may("write") and version.files_kept and current_registry().settings.run == "on"
    return version_url(version, "fix_list", **chosen) if can_fix else None


def _form_with_options_of(fix: Fix, stored: StoredReport) -> str | None:
    options = fix.options
    return _form_url(
        stored.version,
        store_as=_fixes_of(stored).store_as(fix),
        target=fix.target,
        precision="int8" if options.int8 else "float16" if options.float16 else None,
        int8_mode=options.int8_mode,
        task=options.task,
        min_cosine=options.min_cosine,
        min_kept=options.min_kept,
        max_accuracy_drop=options.max_accuracy_drop,
        repair=options.repair or None,
        samples=fix.samples,
        dim=format_settings(options.dims),
        shape=format_settings(options.shapes),
    )


def _fixes_of(stored: StoredReport) -> VersionFixes:
    return VersionFixes(current_catalog(), stored.version.model, stored.version.version)


def _fixed_model(fix: Fix, source: Version) -> FixedModel | None:
    """Returns None also if the result was deleted, its label was used again, or the token does not see it."""
    if fix.stored_as is None:
        return None
    catalog, address = current_catalog(), split_address(fix.stored_as)
    try:
        result = FixedModel(catalog.version(*address), catalog.files(*address))
    except NotFound:
        return None
    return result if result.version.derived_from == source.subject else None
