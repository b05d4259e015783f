"""A run in words, for a terminal, a comment or a page."""

from collections.abc import Iterator

from onnxray.gate.rules.measurements import describe_answers
from onnxray.report.input_sizes import InputSizes, format_settings
from onnxray.report.runs import (
    Comparison,
    OutputComparison,
    Profile,
    Run,
    RunOutput,
    Suspect,
    VersionComparison,
)
from onnxray.text.blocks import Block, Bullets, Paragraph, Table, Title
from onnxray.text.units import (
    format_bytes,
    format_cosine,
    format_count,
    format_milliseconds,
    format_shape,
    format_share,
    plural,
)

_LISTED_OUTPUTS = 6
_LISTED_SUSPECTS = 5
_LISTED_OPERATORS = 5
_LISTED_DIMS = 8
_OUTCOMES = {
    "ran": "ran",
    "refused": "does not load",
    "failed": "loads, but does not run",
    "not_tried": "not tried",
}


def run_blocks(run: Run, subject: str, profile: Profile | None = None) -> list[Block]:
    """Returns what a run found. `subject` names the model, as in "minilm@1.2"."""
    if run.outcome is None:
        return [Title(f"{subject}: its run is {run.status}")]
    runtime = f" on {run.runtime.in_words}" if run.runtime else ""
    blocks: list[Block] = [Title(f"{subject}: {_OUTCOMES[run.outcome]}{runtime}")]
    if run.confined is False:
        warning = "The runtime was not confined, so a model could use its user's rights."
        blocks.append(Paragraph(f"{warning} {run.why_not_confined or ''}".strip()))
    if run.outcome == "not_tried":
        return [*blocks, Paragraph(run.error.message if run.error else "unknown", "Reason")]
    if run.outcome == "ran":
        blocks += [Paragraph(sentence) for sentence in describe_answers(run)]
        blocks.append(Bullets("", list(_facts(run, profile))))
    if run.expected:
        count = run.expected.case_count
        some = f", on {count:,} of the {run.case_count:,} cases" if count and count < run.case_count else ""
        blocks += [
            Paragraph(comparison_in_words(run.expected) + some, "Against the expected outputs"),
            *_outputs(run.expected),
            *_recorded_suspects(run.expected),
        ]
    if run.reference:
        blocks.append(Paragraph(comparison_in_words(run.reference), "Against ONNX Runtime on the CPU"))
    if run.against:
        blocks += _against(run.against)
    findings = [f"{each.severity} {each.code}: {each.message} {each.advice}".strip() for each in run.findings]
    return [*blocks, Bullets("Findings", findings) if findings else Paragraph("none", "Findings")]


def _facts(run: Run, profile: Profile | None) -> Iterator[str]:
    source = "generated" if run.samples is None else f"{run.samples} ({plural(run.case_count, 'case')})"
    chosen = [InputSizes(run.dims).describe(_LISTED_DIMS), *format_settings(run.values)]
    yield ", ".join(filter(None, [f"Inputs: {source}", *chosen]))
    more = len(run.outputs) - _LISTED_OUTPUTS
    listed = "; ".join(map(_output_in_words, run.outputs[:_LISTED_OUTPUTS]))
    yield f"Outputs: {listed}" + (f"; and {more:,} more" if more > 0 else "")
    if latency := run.latency_ms:
        threads = f" on {plural(latency.threads, 'thread')}" if latency.threads else ""
        median, p90, load = map(format_milliseconds, (latency.median, latency.p90, latency.load))
        yield f"Latency: {median}{threads} (90th percentile {p90}); loading takes {load}"
        if run.is_emulated:
            yield "The device was emulated, so the latency and the memory say nothing of a real one."
        elif latency.machine_busy:
            yield "Other work kept the machine busy, so the latency would be lower on an idle one."
    if nodes := run.provider_nodes:
        yield f"The provider took {nodes.taken:,} of {plural(nodes.total, 'node')}"
    if run.precision:
        yield f"Computed in: {run.precision}"
    yield f"Measured peak memory: {format_bytes(run.peak_memory_bytes)}"
    yield f"MACs: {format_count(run.macs)}"
    if profile and profile.total_ms:
        slowest = profile.operators[:_LISTED_OPERATORS]
        shares = [f"{each.name} {each.milliseconds / profile.total_ms:.0%}" for each in slowest]
        yield f"Time by operator: {', '.join(shares)}"


def _output_in_words(output: RunOutput) -> str:
    shape = "" if output.shape is None else f" {format_shape(output.shape)}"
    return f"{output.name} {output.dtype or 'of unknown type'}{shape}"


def _against(against: VersionComparison) -> Iterator[Block]:
    label = f"Against {against.version}"
    if against.same_files:
        yield Paragraph("the files are the same", label)
        return
    ratio = against.latency_ratio
    yield Paragraph(comparison_in_words(against) + (f"; latency {ratio.in_words}" if ratio else ""), label)
    if against.worst_inputs and against.worst_inputs.variation:
        yield Paragraph(against.worst_inputs.variation, "Furthest off on")
    yield from _outputs(against)
    if against.suspects:
        yield _suspect_table(against.suspects[:_LISTED_SUSPECTS])
    if against.latency_causes:
        yield Bullets(
            "Why it is slower", [cause.message for cause in against.latency_causes[:_LISTED_SUSPECTS]]
        )


def _suspect_table(suspects: list[Suspect]) -> Table:
    headings = ["Suspect", "Operator", "Error that it adds", "Harm to the outputs", "Change"]
    rows = [
        [each.node, each.op_type, format_share(each.error), format_share(each.harm), each.change or ""]
        for each in suspects
    ]
    width = None if any(each.change for each in suspects) else -1
    return Table(headings[:width], [row[:width] for row in rows])


def _recorded_suspects(expected: Comparison) -> Iterator[Block]:
    if suspects := expected.suspects[:_LISTED_SUSPECTS]:
        yield Bullets("Suspects", [each.in_words for each in suspects])


def comparison_in_words(comparison: Comparison) -> str:
    """Returns how far the outputs are from their reference, as a clause."""
    held = [output for output in comparison.outputs if not output.random]
    if not held:
        return "the outputs are random by design"
    if mismatched := [output for output in held if output.mismatch]:
        return f"{plural(len(mismatched), 'output')} cannot be compared"
    if all(output.agreement == 1 and not output.max_error for output in held):
        return "the outputs are equal"
    if comparison.cosine is None:
        return f"{format_share(min(output.agreement or 0 for output in held))} of the values agree"
    return (
        f"cosine {format_cosine(comparison.cosine)}, relative error {format_share(comparison.relative_error)}"
    )


def worst_first(outputs: list[OutputComparison]) -> list[OutputComparison]:
    return sorted(
        outputs,
        key=lambda each: (each.random, not each.mismatch, -(each.relative_error or 0), each.agreement or 0),
    )


def _outputs(comparison: Comparison) -> Iterator[Block]:
    """Lists the outputs that moved, the worst first."""
    moved = worst_first([each for each in comparison.outputs if each.has_moved])
    listed = moved[:_LISTED_OUTPUTS]
    if mismatches := [f"{each.name}: {each.detail or each.mismatch}" for each in listed if each.mismatch]:
        yield Bullets("", mismatches)
    if rows := [row for each in listed if not each.mismatch for row in _rows(each)]:
        yield Table(["Output", "Cosine", "Relative error", "Largest error", "Agreement"], rows)
    if len(moved) > len(listed):
        yield Paragraph(f"And {plural(len(moved) - len(listed), 'more output')}.")


def _rows(output: OutputComparison) -> list[list[str]]:
    if output.max_error is None:
        return [[output.name, "", "", "", format_share(output.agreement)]]
    figures = format_cosine(output.cosine), format_share(output.relative_error), f"{output.max_error:.3g}"
    rows = [[output.name, *figures, format_share(output.agreement)]]
    for part in output.parts:
        cells = (
            ["nearly zero", ""]
            if part.cosine is None
            else [format_cosine(part.cosine), format_share(part.relative_error)]
        )
        rows.append([output.name + part.slice, *cells, "", ""])
    return rows
