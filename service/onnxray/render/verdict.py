"""A verdict for people and for CI systems."""

from collections.abc import Sequence

from onnxray.gate.verdict import WORST_FIRST, RuleResult, Verdict
from onnxray.report.findings import Finding
from onnxray.text.blocks import Block, Bullets, Paragraph, Table, Title, capped, to_markdown
from onnxray.text.junit import JunitCase, to_junit
from onnxray.text.remedies import plain_advice

_LISTED_FINDINGS = 10
_UNFOLDED_PASSES = 3
_LONGEST_REASON = 300


def verdict_outline(verdict: Verdict, subject: str) -> list[Block]:
    blocks: list[Block] = [Title(f"Policy check of {subject}"), Paragraph(verdict.headline)]
    blocks += [Paragraph(sentence) for sentence in verdict.answers]
    results = worst_first(verdict.results)
    blocks += _result_tables(results)
    for result in results:
        if causes := further_causes(result):
            blocks += [Paragraph(result.rule, "Causes"), Bullets("", causes)]
    blocks += finding_blocks(verdict, results, _LISTED_FINDINGS)
    blocks += [Paragraph(sentence, "Run") for sentence in verdict.measurements]
    return blocks


def _result_tables(results: Sequence[RuleResult]) -> list[Table]:
    """Returns one table of the results. If many passed, those get a second table, which is folded."""
    passed = [result for result in results if result.status == "passed"]
    if len(passed) <= _UNFOLDED_PASSES:
        return [_result_table(results)] if results else []
    others = [result for result in results if result.status != "passed"]
    folded = _result_table(passed, folded_as=f"{len(passed)} rules passed")
    return [_result_table(others), folded] if others else [folded]


def _result_table(results: Sequence[RuleResult], folded_as: str = "") -> Table:
    rows = [[_status(result), result.rule, _detail(result)] for result in results]
    return Table(["Result", "Rule", "Detail"], rows, folded_as, tuple(result.status for result in results))


def verdict_markdown(verdict: Verdict, subject: str) -> str:
    return to_markdown(verdict_outline(verdict, subject))


def verdict_junit(verdict: Verdict, subject: str) -> str:
    """One test case for each rule. Only what stops the build is a failure."""
    # Jenkins fails a build whose report holds no test.
    results = verdict.results or [RuleResult("policy", True, "passed", verdict.headline)]
    cases = [JunitCase(each.rule, each.status, _detail(each), further_causes(each)) for each in results]
    errors = [f"Error {_finding_line(each)}" for each in verdict.findings if each.severity == "error"]
    return to_junit(subject, cases, [verdict.headline, *errors, *verdict.measurements])


def worst_first(results: Sequence[RuleResult]) -> list[RuleResult]:
    return sorted(results, key=lambda result: WORST_FIRST.index(result.status))


def further_causes(result: RuleResult) -> list[str]:
    """Returns the sentences of the causes that add to the rule's own message."""
    return [cause.message for cause in result.causes if not cause.in_message]


def finding_blocks(verdict: Verdict, shown: Sequence[RuleResult], most: int) -> list[Block]:
    """Lists the verdict's findings. Of one that a shown rule already reports, only the advice is left."""
    advice, errors, warnings = [], [], []
    for finding in verdict.findings:
        if any(result.says(finding.message) for result in shown):
            if finding.advice:
                advice.append(f"{finding.code}: {plain_advice(finding.advice)}")
        elif finding.severity == "error":
            errors.append(_finding_line(finding))
        else:
            warnings.append(_finding_line(finding))
    lists = {
        "What to do": advice,
        "Errors": errors,
        "Warnings" if verdict.baseline is None else "New warnings": warnings,
    }
    return [Bullets(label, capped(lines, most)) for label, lines in lists.items() if lines]


def unsaid(messages: Sequence[str], shown: Sequence[RuleResult]) -> list[str]:
    """Returns the messages that none of the shown rules includes."""
    return [message for message in messages if not any(result.says(message) for result in shown)]


def accepted_note(result: RuleResult) -> str:
    """Returns why and by whom a rule was accepted, to go before its message; "" if it was not."""
    if result.accepted_because is None:
        return ""
    by_whom = f" (by {result.accepted_by})" if result.accepted_by else ""
    return f'"{result.accepted_because[:_LONGEST_REASON]}"{by_whom}. '


def _finding_line(finding: Finding) -> str:
    return f"{finding.code}: {finding.message} {plain_advice(finding.advice)}".rstrip()


def _status(result: RuleResult) -> str:
    return "FAILED" if result.status == "failed" else result.status


def _detail(result: RuleResult) -> str:
    if result.accepted_because is None:
        return result.message
    return f"Accepted: {accepted_note(result)}{result.message}"
