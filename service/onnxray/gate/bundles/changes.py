"""What changed from one release to another, part by part."""

from collections.abc import Mapping
from typing import Literal

from onnxray.compare.figures import FIGURES
from onnxray.compare.records import Diff, FigureChange
from onnxray.gate.bundles.checking import removal_message, troubled_parts
from onnxray.gate.bundles.contents import Contents
from onnxray.gate.rules.limits import movement
from onnxray.gate.verdict import Verdict
from onnxray.report.base import Record
from onnxray.text.blocks import Block, Bullets, Paragraph, Table, Title, capped, one_line
from onnxray.text.units import format_bytes, plural

_COLUMNS = ["Part", "Size", "Change"]
_SHOWN_PARTS, _FOLDED_PARTS = 5, 30
_LISTED_BREAKS = 4
_LONGEST_HEADLINE = 240


class PartChange(Record):
    part: str
    change: Literal["removed", "added", "changed", "unchanged"]
    headline: str
    file_bytes: FigureChange  # A side that lacks the part is null.


class BundleDiff(Record):
    base: str
    head: str
    identical: bool
    headline: str
    file_bytes: FigureChange
    added: list[str]
    removed: list[str]
    breaking: list[str]  # A sentence for each removed part, and for each breaking change of a part.
    parts: list[PartChange]


def diff_bundles(base: Contents, head: Contents, diffs: Mapping[str, Diff]) -> BundleDiff:
    """`diffs` has the diff of each part that both sides have, unless its files are the same."""
    removed = [part for part in base.parts if part not in head.parts]
    added = [part for part in head.parts if part not in base.parts]
    kept = [part for part in head.parts if part in base.parts]
    parts = [_part_change(part, base, head, diffs.get(part)) for part in (*removed, *added, *kept)]
    breaking = [removal_message(part) for part in removed]
    breaking += [f"{part}: {each.message}" for part, diff in diffs.items() for each in diff.breaking]
    return BundleDiff(
        base=base.label,
        head=head.label,
        identical=all(part.change == "unchanged" for part in parts),
        headline=_headline(parts, base, head),
        file_bytes=FigureChange.of(base.file_bytes, head.file_bytes),
        added=added,
        removed=removed,
        breaking=breaking,
        parts=parts,
    )


def diff_outline(diff: BundleDiff, bundle: str) -> list[Block]:
    blocks: list[Block] = [Title(f"Changes from {bundle}@{diff.base} to {bundle}@{diff.head}")]
    blocks.append(Paragraph(diff.headline))
    if diff.breaking:
        blocks.append(Bullets("Breaking changes", capped(diff.breaking, _FOLDED_PARTS)))
    return [*blocks, Table(_COLUMNS, list(map(_row, diff.parts)))]


def brief_outline(diff: BundleDiff, verdict: Verdict) -> list[Block]:
    """Returns a few lines for a comment, with the parts that break a rule on top, and without what the rules say."""
    first, broken = troubled_parts(verdict), [result for result in verdict.results if not result.passed]
    blocks: list[Block] = [Paragraph(diff.headline, "Changes")]
    if breaking := [each for each in diff.breaking if not any(result.says(each) for result in broken)]:
        blocks.append(Bullets("Breaking changes", capped(breaking, _LISTED_BREAKS)))
    changed = [part for part in diff.parts if part.change != "unchanged"]
    rows = [_row(part) for part in sorted(changed, key=lambda part: part.part not in first)]
    if rows:
        blocks.append(Table(_COLUMNS, rows[:_SHOWN_PARTS]))
    if rest := rows[_SHOWN_PARTS:]:
        blocks.append(Table(_COLUMNS, rest[:_FOLDED_PARTS], f"{plural(len(rest), 'more part')} changed"))
    return blocks


def _part_change(part: str, base: Contents, head: Contents, diff: Diff | None) -> PartChange:
    before, after = (side.by_part("file_bytes").get(part) for side in (base, head))
    size = FigureChange.of(before, after)
    if after is None:
        return PartChange(part, "removed", "Removed.", size)
    if before is None:
        return PartChange(part, "added", "Added.", size)
    if diff is None:
        return PartChange(part, "unchanged", "The files are the same.", size)
    return PartChange(part, "unchanged" if diff.identical else "changed", diff.headline, size)


def _headline(parts: list[PartChange], base: Contents, head: Contents) -> str:
    changes = [part.change for part in parts]
    kinds = ("removed", "added", "changed", "unchanged")
    counts = ", ".join(f"{changes.count(kind)} {kind}" for kind in kinds if kind in changes)
    return (
        f"Parts: {counts}. Total size: {movement(FIGURES['file_bytes'], base.file_bytes, head.file_bytes)}."
    )


def _row(part: PartChange) -> list[str]:
    sides = [format_bytes(size) for size in (part.file_bytes.base, part.file_bytes.head) if size is not None]
    return [part.part, " → ".join(dict.fromkeys(sides)), one_line(part.headline, _LONGEST_HEADLINE)]
