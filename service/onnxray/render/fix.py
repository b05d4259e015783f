"""A fix's answer as a short document."""

from collections.abc import Callable

from onnxray.report.fixes import Fix, FixFigures, Obstacle
from onnxray.text.blocks import Block, Bullets, Paragraph, Table, Title
from onnxray.text.units import format_bytes, format_percent, format_shape, listed, plural

_MOST_NAMES, _MOST_SIZES = 5, 3


def _delegated_share(figures: FixFigures) -> str | None:
    is_known = figures.partitions is not None and figures.macs_share is not None
    return f"{figures.macs_share:.1%}" if is_known else None


_FIGURES: dict[str, Callable[[FixFigures], object]] = {
    "Size": lambda figures: format_bytes(figures.file_bytes),
    "Nodes": lambda figures: f"{figures.node_count:,}",
    "Opset": lambda figures: figures.opset,
    "Verdict": lambda figures: figures.verdict,
    "MACs on the delegate": _delegated_share,
    "Partitions": lambda figures: figures.partitions,
    "Latency, one thread": lambda figures: figures.latency_ms and f"{figures.latency_ms:,.3f} ms",
}


def fix_blocks(fix: Fix, name: str, result_name: str) -> list[Block]:
    if fix.outcome != "fixed" or fix.before is None or fix.after is None:
        blocks: list[Block] = [
            Title(f"{name} was not fixed, and nothing was written"),
            Bullets("In the way", [_obstacle_text(obstacle) for obstacle in fix.obstacles]),
        ]
    else:
        changes = [change.message for change in fix.changes] or ["None was needed."]
        figures = figures_table(fix.before, fix.after)
        blocks = [Title(f"Wrote {result_name}{qualifiers(fix)}"), Bullets("Changes", changes), figures]
        blocks.append(Paragraph(verification_text(fix), "Verified"))
    return [*blocks, Bullets("Notes", fix.notes)] if fix.notes else blocks


def headline(fix: Fix) -> str:
    """Says of a written result where it was verified, and what keeps that from being plain good news."""
    where = f" on {fix.target_runtime.in_words}" if fix.target_runtime else ""
    return f"Fixed and verified{where}{qualifiers(fix)}"


def qualifiers(fix: Fix) -> str:
    """Returns ", but …" or nothing."""
    clauses = [drawback.message for drawback in fix.drawbacks]
    if fix.target and not fix.verified_on_target:
        clauses.append(f"the verdict for {fix.target} is only a prediction")
    return f", but {listed(clauses, 'and')}" if clauses else ""


def figures_table(before: FixFigures, after: FixFigures) -> Table:
    rows = []
    for label, read in _FIGURES.items():
        cells = [read(before), read(after)]
        if cells != [None, None]:
            rows.append([label, *("-" if cell is None else str(cell) for cell in cells)])
    return Table(["", "Before", "After"], rows)


def verification_text(fix: Fix) -> str:
    engine = fix.target_runtime
    is_other = engine is not None and engine != fix.runtime
    return _comparison_text(fix) + (
        f" It gives the same answers on {engine.in_words}." if engine and is_other else ""
    )


def _comparison_text(fix: Fix) -> str:
    sizes = [", ".join(dict.fromkeys(map(format_shape, shapes.values()))) for shapes in fix.verified_on]
    shown = "; ".join(sizes[:_MOST_SIZES]) + (" and more" if len(sizes) > _MOST_SIZES else "")
    inputs = f"{plural(fix.case_count, 'set')} of inputs" + (f", at {shown}" if shown else "")
    text = f"Both models ran on {inputs}."
    if fix.expected and fix.expected.outputs:
        off = fix.expected.relative_error
        within = "" if off is None else f", with a relative error of {format_percent(off)}"
        return f"It gives the expected outputs on every sample{within}. It ran on {inputs}."
    if fix.comparison and fix.comparison.decisions:
        text = f"It {fix.comparison.decisions.in_words}. {text}"
    if fix.comparison and fix.comparison.accuracy_change:
        text += f" Its accuracy moves by {fix.comparison.accuracy_change.in_words}."
    if fix.comparison and fix.comparison.cosine is not None:
        cosine, error = fix.comparison.cosine, format_percent(fix.comparison.relative_error or 0)
        text += f" The worst output has a cosine of {cosine:.7g} and a relative error of {error}."
    elif fix.comparison and fix.comparison.outputs:
        agreement = min(output.agreement or 0 for output in fix.comparison.outputs)
        text += f" {agreement:.1%} of the worst output agrees."
    if fix.probes:
        text += f" It was also tried on {listed(fix.probes, 'and')}."
    return text


def _obstacle_text(obstacle: Obstacle) -> str:
    text = obstacle.reason
    if obstacle.nodes:
        more = ", ..." if obstacle.node_count > _MOST_NAMES else ""
        nodes = plural(obstacle.node_count, f"{obstacle.op_type} node" if obstacle.op_type else "node")
        text += f" ({nodes}: {', '.join(obstacle.nodes[:_MOST_NAMES])}{more})"
    return f"{text} {obstacle.advice}" if obstacle.advice else text
