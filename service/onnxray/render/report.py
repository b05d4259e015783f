"""A report as a few screens of text."""

import json
from collections import defaultdict
from collections.abc import Iterator

from onnxray.report import Report
from onnxray.report.compatibility import Compatibility, Issue
from onnxray.report.graph import Port
from onnxray.report.input_sizes import InputSizes
from onnxray.report.structure import Module, OperatorCount, Summary
from onnxray.report.vocabularies import Vocabulary, input_categories, output_labels
from onnxray.targets import oldest_ort_version, placement_text
from onnxray.text.blocks import Block, Bullets, Paragraph, Table, Title
from onnxray.text.units import format_bytes, format_count, format_shape, plural

_ROWS = 8


def report_outline(report: Report, name: str, *, with_issues: bool) -> list[Block]:
    blocks = [Title(name), *_summary(report), *_size(report), *_structure(report), *_findings(report)]
    return blocks + list(_issues(report) if with_issues else _verdicts(report))


def _summary(report: Report) -> Iterator[Block]:
    summary, memory = report.summary, report.structure.peak_memory
    peak = _at_least(format_bytes(memory.bytes), memory.complete or memory.bytes is None)
    working = summary.working_memory_bytes
    rows = [
        ["Size", f"{format_bytes(summary.file_bytes)} ({summary.file_bytes:,} bytes)"],
        ["Nodes", f"{summary.node_count:,}"],
        ["Parameters", f"{summary.parameter_count:,}"],
        [
            "MACs",
            "unknown" if summary.macs is None else _at_least(f"{summary.macs:,}", summary.macs_complete),
        ],
        ["Peak activations", f"{peak} at {memory.node}" if memory.node else peak],
        [
            "Working memory",
            _at_least(format_bytes(working), summary.working_memory_complete or working is None),
        ],
        *_particular_figures(report),
        ["Computed at", _sizes_and_values(summary) or "its fixed shapes"],
        ["Quantization", ", ".join(report.structure.quantization.schemes) or "none"],
        ["Format", f"IR {summary.ir_version or 'unknown'}, opset {summary.opset or 'none'}"],
        ["Producer", summary.producer or "unknown"],
    ]
    yield Table(["Summary", ""], rows)
    yield Table(
        ["Interface", "Name", "Type", "Shape"],
        _ports("input", summary.inputs) + _ports("output", summary.outputs),
    )
    rows = [["labels", name, _words(each.vocabulary)] for name, each in output_labels(report).items()]
    for (name, position), each in input_categories(report).items():
        others = "; fails on others" if each.strict else ""
        rows.append(["categories", f"{name}, column {position}", _words(each.vocabulary) + others])
    if rows:
        yield Table(["Vocabulary", "Of", "Values"], rows[: 2 * _ROWS])


def _words(vocabulary: Vocabulary) -> str:
    shown = [json.dumps(word, ensure_ascii=False)[:40] for word in (vocabulary.words or [])[:5]]
    if len(shown) == vocabulary.size:
        return ", ".join(shown)
    if not shown:
        return plural(vocabulary.size, "value")
    return f"{', '.join(shown)} and {vocabulary.size - len(shown):,} more"


def _particular_figures(report: Report) -> Iterator[list[str]]:
    """Yields the rows that only decoders and tree models have."""
    if report.summary.kv_cache_bytes_per_token is not None:
        yield ["KV cache per token", format_bytes(report.summary.kv_cache_bytes_per_token)]
    if forests := [each.trees for each in report.structure.estimators if each.trees]:
        leaves, depth = sum(each.leaves for each in forests), max(each.depth for each in forests)
        nodes = f"{report.summary.tree_node_count:,} nodes, of which {leaves:,} are leaves"
        yield ["Trees", f"{report.summary.tree_count:,} ({nodes}; depth up to {depth:,})"]


def _sizes_and_values(summary: Summary) -> str:
    notes = dict.fromkeys(summary.implied_dims, "implied") | dict.fromkeys(summary.assumed_dims, "assumed")
    return InputSizes(summary.dims, values=summary.values).describe(notes=notes)


def _ports(kind: str, ports: list[Port]) -> list[list[str]]:
    rows = [[kind, port.name, port.dtype or "unknown", format_shape(port.shape)] for port in ports[:_ROWS]]
    if len(ports) > _ROWS:
        rows.append([kind, f"and {len(ports) - _ROWS:,} more", "", ""])
    return rows


def _size(report: Report) -> Iterator[Block]:
    size = report.size
    parts = {f"weights, {dtype}": count for dtype, count in size.by_dtype.items()}
    parts |= {category: count for category, count in size.by_category.items() if category != "weights"}
    rows = [[name, f"{count:,}", f"{count / size.file_bytes:.1%}"] for name, count in parts.items() if count]
    yield Table(["Size", "Bytes", "Share"], rows)
    if size.largest:
        rows = [
            [
                each.name,
                each.dtype or "unknown",
                format_shape(each.shape),
                format_bytes(each.bytes or each.memory_bytes or 0),
                each.module,
            ]
            for each in size.largest[:5]
        ]
        yield Table(["Largest weights", "Type", "Shape", "Size", "Module"], rows)
    savings = [each for each in size.savings if each.bytes * 1000 >= size.file_bytes]
    if savings:
        yield Bullets(
            "Savings",
            [
                f"{'about ' if each.estimate else ''}{format_bytes(each.bytes)}: {each.message}"
                for each in savings
            ],
        )


def _structure(report: Report) -> Iterator[Block]:
    structure = report.structure
    operators = sorted(structure.operators, key=lambda each: (-each.macs, -each.weight_bytes, -each.count))
    rows = [[each.op_type, *_costs(each.count, each)] for each in operators[:_ROWS]]
    if others := operators[_ROWS:]:
        rows.append([plural(len(others), "other"), f"{sum(each.count for each in others):,}", "", ""])
    yield Table(["Operator", "Nodes", "Weights", "MACs"], rows)
    if modules := _top_modules(structure.modules):
        rows = [[each.path, *_costs(each.node_count, each)] for each in modules]
        yield Table(["Module", "Nodes", "Weights", "MACs"], rows)
    if structure.repeated_blocks:
        yield Paragraph(
            ", ".join(f"{each.pattern} × {each.count}" for each in structure.repeated_blocks[:3]), "Repeated"
        )


def _top_modules(root: Module) -> list[Module]:
    while len(root.children) == 1 and root.children[0].children:
        root = root.children[0]
    return sorted(root.children, key=lambda each: (-each.weight_bytes, -each.macs))[:_ROWS]


def _findings(report: Report) -> Iterator[Block]:
    if report.findings:
        yield Bullets(
            "Findings",
            [f"{each.severity} {each.code}: {each.message} {each.advice}" for each in report.findings],
        )
    else:
        yield Paragraph("none", "Findings")


def _verdicts(report: Report) -> Iterator[Block]:
    by_verdict = defaultdict(list)
    for each in report.compatibility:
        by_verdict[each.verdict].append(_target_label(each))
    yield Bullets("Targets", [f"{verdict}: {', '.join(labels)}" for verdict, labels in by_verdict.items()])
    yield Paragraph(
        oldest_ort_version(report.compatibility) or "none of those known", "Oldest ONNX Runtime that loads it"
    )
    yield Paragraph("* By operator names alone. Use --target ID for a target's basis, causes and advice.")


def _target_label(result: Compatibility) -> str:
    label = f"{result.target}*" if result.coverage == "names" else result.target
    placement = placement_text(result)
    return f"{label} ({placement})" if placement else label


def _issues(report: Report) -> Iterator[Block]:
    for result in report.compatibility:
        yield Paragraph(result.message, f"{result.target} {result.verdict}")
        if result.issues:
            yield Bullets("Causes", [_cause(issue) for issue in result.issues])
        if result.caveats:
            yield Bullets("Not checked", result.caveats)


def _cause(issue: Issue) -> str:
    first = issue.node or f"#{issue.node_id}"
    where = f"({plural(issue.node_count, 'node')}, first {first})" if issue.node_count else None
    return " ".join(filter(None, (issue.reason, where, issue.advice)))


def _at_least(figure: str, is_complete: bool) -> str:
    return figure if is_complete else f"at least {figure}"


def _costs(node_count: int, group: OperatorCount | Module) -> list[str]:
    is_known = group.macs or group.macs_complete
    macs = _at_least(format_count(group.macs), group.macs_complete) if is_known else "unknown"
    return [f"{node_count:,}", format_bytes(group.weight_bytes), macs]
