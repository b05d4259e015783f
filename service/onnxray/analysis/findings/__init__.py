"""What is wrong with a model. Each check is one function, registered with `@check(code)`."""

from collections.abc import Collection

from onnxray.analysis.facts import Facts
from onnxray.analysis.findings import files, graph, saturation, shapes, weights  # noqa: F401 - for @check
from onnxray.analysis.findings.registry import CHECKS
from onnxray.report.findings import FINDING_SEVERITIES, Finding, gravest_first, with_fix_command

_LISTED_PLACES = 100


def find_problems(facts: Facts, codes: Collection[str] = CHECKS) -> list[Finding]:
    """Return the findings with these codes, the most severe first."""
    findings = [
        Finding(
            code,
            FINDING_SEVERITIES[code],
            message,
            with_fix_command(code, advice),
            max(1, len(places)),
            places[:_LISTED_PLACES],
            dtypes,
            [place.name for place in named[:_LISTED_PLACES]],
        )
        for code, check in CHECKS.items()
        if code in codes
        for message, advice, places, dtypes, named in check(facts)
    ]
    return gravest_first(findings)
