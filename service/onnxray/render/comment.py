"""The one comment on a pull request: the verdict, its causes and what to do next, on one screen."""

import shlex
from collections.abc import Iterator, Sequence

from onnxray.compare.figures import FIGURES
from onnxray.compare.records import Diff
from onnxray.gate.verdict import RuleResult, Verdict, tally
from onnxray.render.verdict import accepted_note, finding_blocks, further_causes, unsaid, worst_first
from onnxray.text.blocks import (
    Block,
    Bullets,
    Command,
    Links,
    Paragraph,
    Table,
    Title,
    capped,
    one_line,
    to_markdown,
)

MAX_COMMENT_LENGTH = 60_000  # GitHub takes 65,536 characters.
_SHORT_TEXT = 60
_LONGEST_MESSAGE = 500  # This leaves room in its paragraph for the name of the rule.
_EXPLAINED_RULES = 5
_LISTED_CAUSES = 3
_LISTED_LINES = 4
_FOLDED_RULES = 20
_LONGEST_URL = 2000
_SHOWN_FIGURES = (
    *("file_bytes", "parameter_count", "tree_count", "tree_node_count"),
    *("macs", "peak_activation_bytes", "kv_cache_bytes_per_token", "opset"),
)
_NOTABLE_SHARE = 0.005
_LABELS = {"failed": "Failed", "warning": "Warning", "accepted": "Accepted"}


def is_worth_a_comment(verdict: Verdict, diff: Diff | None) -> bool:
    """False for an unchanged model that passes."""
    unchanged = verdict.unchanged or (diff is not None and diff.identical)
    return not (verdict.passed and unchanged)


def verdict_comment(
    verdict: Verdict,
    subject: str,
    *,
    diff: Diff | None = None,
    report_url: str | None = None,
    diff_url: str | None = None,
    accept_command: str | None = None,
    details: Sequence[Block] = (),
) -> str:
    """Returns the comment as Markdown. `subject` is MODEL@REF, and `diff` is the one from the baseline."""
    blocks: list[Block] = [Title(_title(verdict, subject))]
    blocks += [Paragraph(sentence) for sentence in verdict.answers[:_LISTED_LINES]]
    blocks += _broken_rules(verdict)
    blocks += finding_blocks(verdict, _explained(verdict), _LISTED_LINES)
    blocks += [*_comparison(verdict, diff), *details]
    blocks += [Paragraph(sentence, "Run") for sentence in verdict.measurements[:_LISTED_LINES]]
    blocks += _other_rules(verdict)
    if not verdict.passed:
        command = accept_command or f'onnxray accept {shlex.quote(subject)} "reason"'
        blocks += [Paragraph("If this is intended, accept it and run the build again:"), Command(command)]
    links = {"Report": report_url, "All changes": diff_url}
    if urls := {words: url for words, url in links.items() if url and len(url.encode()) <= _LONGEST_URL}:
        blocks.append(Links(urls))
    comment = to_markdown(blocks)
    # The number of lines is bounded, so only names full of signs that need escaping can make it too long.
    return comment if len(comment) < MAX_COMMENT_LENGTH else to_markdown(blocks, longest=_SHORT_TEXT)


def _title(verdict: Verdict, subject: str) -> str:
    if not verdict.passed:
        return f"Failed: {subject}"
    statuses = {result.status for result in verdict.results}
    severities = {finding.severity for finding in verdict.findings}
    if "error" in severities:
        return f"Passed, but the model has errors: {subject}"
    if "accepted" in statuses:
        return f"Passed with an accepted regression: {subject}"
    if "warning" in statuses:
        return f"Passed with warnings: {subject}"
    return f"Passed: {subject}"


def _explained(verdict: Verdict) -> list[RuleResult]:
    return [result for result in worst_first(verdict.results) if result.status in _LABELS][:_EXPLAINED_RULES]


def _broken_rules(verdict: Verdict) -> Iterator[Block]:
    groups = _by_reason(_explained(verdict))
    most_causes = _LISTED_CAUSES if len(groups) <= _LISTED_CAUSES else 1
    listed: list[str] = []
    for group in groups:
        result = group[0]
        rules = f"{'Rule' if len(group) == 1 else 'Rules'}: {', '.join(each.rule for each in group)}."
        said = one_line(accepted_note(result) + result.message, _LONGEST_MESSAGE)
        yield Paragraph(f"{said} {rules}", _LABELS[result.status])
        causes = [line for line in further_causes(result)[:most_causes] if line not in listed]
        if causes:
            listed += causes
            yield Bullets("", causes)


def _by_reason(results: list[RuleResult]) -> list[list[RuleResult]]:
    """Groups the rules that are broken for one reason, as `run` and `forbid` often are."""
    groups: list[list[RuleResult]] = []
    for result in results:
        for group in groups:
            if group[0].status == result.status and _says_all_of(group[0], result):
                group.append(result)
                break
        else:
            groups.append([result])
    return groups


def _says_all_of(first: RuleResult, other: RuleResult) -> bool:
    if len(first.message) > _LONGEST_MESSAGE:  # It will be cut short.
        return first.message == other.message
    only_quotes = not other.passed and other.name.section in ("forbid", "run")
    return first.says(other.message) or bool(
        only_quotes and other.quotes and all(map(first.says, other.quotes))
    )


def _comparison(verdict: Verdict, diff: Diff | None) -> Iterator[Block]:
    if verdict.baseline is None:
        yield Paragraph(
            "none, so nothing was compared. Its branch has no earlier build that passed.", "Baseline"
        )
        return
    baseline = verdict.baseline
    if verdict.baseline_commit:
        baseline += f", commit {verdict.baseline_commit[:12]}"
    if verdict.baseline_branch:
        baseline += f" on {verdict.baseline_branch}"
    yield Paragraph(f"{baseline}.", "Baseline")
    if diff is None:
        if verdict.unchanged:
            yield Paragraph("The files are the same.", "Changes")
        return
    yield Paragraph(diff.headline, "Changes")
    if breaking := unsaid([change.message for change in diff.breaking], _explained(verdict)):
        yield Bullets("Breaking changes", capped(breaking, _LISTED_LINES))
    if rows := _figure_rows(diff):
        yield Table(["Figure", "Baseline", "This version", "Change"], rows)


def _figure_rows(diff: Diff) -> list[list[str]]:
    rows = []
    for name in _SHOWN_FIGURES:
        figure, change = FIGURES[name], getattr(diff.summary, name)
        moved = figure.movement(change)
        if moved is None or abs(change.delta) < change.base * _NOTABLE_SHARE:
            continue
        title = figure.title if change.complete else f"{figure.title} (known part)"
        by = moved.sign + (moved.share or moved.amount)
        rows.append([title, figure.show(change.base), figure.show(change.head), by])
    return rows


def _other_rules(verdict: Verdict) -> Iterator[Block]:
    if not verdict.results:
        yield Paragraph("The policy has no rules, so any model passes.")
    others = worst_first(verdict.results)[len(_explained(verdict)) :]
    if others:
        rows = [[result.status, result.rule, result.message] for result in others[:_FOLDED_RULES]]
        yield Table(["Result", "Other rule", "Detail"], rows, folded_as=tally(verdict.results))
