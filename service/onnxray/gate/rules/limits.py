"""`limits`: bounds on a figure of the summary, and on its change from the baseline."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from onnxray.compare.figures import FIGURES, Figure, size_mismatch
from onnxray.gate.causes.figures import causes_of_change, largest_contributors
from onnxray.gate.causes.naming import ReportPair
from onnxray.gate.policy import RELATIVE_BOUNDS, Limit
from onnxray.gate.rule_names import RuleName
from onnxray.gate.rules.base import (
    Candidate,
    Judged,
    Outcome,
    as_unchecked,
    broken,
    doubtful,
    finding_messages,
    holds,
    unchecked,
    without_baseline,
)
from onnxray.gate.verdict import Breach, Cause
from onnxray.report import Report
from onnxray.report.dimensions import is_batch
from onnxray.report.input_sizes import InputSizes
from onnxray.report.scenarios import ScenarioFigures
from onnxray.report.structure import Summary
from onnxray.text.units import first_few, format_percent

_LISTED_DIMS = 8
UP, DOWN = 1, -1
DIRECTIONS = {"max": UP, "min": DOWN, "max_increase": UP, "max_decrease": DOWN}
_LISTED_ASSUMED_DIMS = 4


@dataclass(frozen=True)
class Sides:
    """The figures that a limit judges: the version's own and its baseline's, or those of a scenario."""

    case: Candidate
    head: Report | ScenarioFigures
    base: Report | ScenarioFigures | None
    scenario: str | None = None

    def can_explain(self, figure: Figure) -> bool:
        """Causes come from the reports' nodes, which were traced at the versions' own sizes."""
        return self.scenario is None or figure.completeness is None


def judge(case: Candidate) -> Iterator[Judged]:
    sides = Sides(case, case.report, case.baseline.report if case.baseline else None)
    for name, limit in case.policy.limits.items():
        for bound in limit.bounds:
            outcome = judge_bound(FIGURES[name], limit, bound, sides)
            yield Judged(RuleName("limits", limit=f"{name}.{bound}"), limit.level, outcome)


def judge_bound(figure: Figure, limit: Limit, bound: str, sides: Sides) -> Outcome:
    rule = _relative if bound in RELATIVE_BOUNDS else _absolute
    outcome = rule(figure, getattr(limit, bound), DIRECTIONS[bound], limit.allow_partial, sides)
    if outcome.state == "holds" and _rests_on_assumptions(figure, bound, sides):
        outcome = doubtful(outcome.message).adding(_how_to_give_sizes(sides.head.summary, sides.scenario))
        # Nearly any maximum holds at a length of 1. A change is at least measured at the same sizes on both sides.
        if bound == "max" and not limit.allow_partial:
            outcome = as_unchecked(outcome)
    is_unchecked = outcome.breach is not None and outcome.breach.unchecked
    if is_unchecked and figure.completeness and not figure.is_complete(sides.head.summary):
        outcome = outcome.adding(_how_to_give_flags(sides.head.summary, sides.scenario))
    if sides.scenario is not None:
        outcome = replace(outcome, message=f'In the scenario "{sides.scenario}": {outcome.message}')
    return outcome


def _rests_on_assumptions(figure: Figure, bound: str, sides: Sides) -> bool:
    """Whether a bound that holds at the assumed sizes might not hold at real ones."""
    summary = sides.head.summary
    if not figure.completeness or bound == "min" or not _assumed_beyond_batch(summary):
        return False
    if bound in RELATIVE_BOUNDS and sides.base is not None:
        # Most builds only retrain. A figure that has not moved at all is no reason to warn on each of them.
        return figure.value(summary) != figure.value(sides.base.summary)
    return True


def _absolute(figure: Figure, bound: int, direction: int, allow_partial: bool, sides: Sides) -> Outcome:
    report = sides.head
    value = figure.value(report.summary)
    if value is None:
        return _at_sizes(
            unchecked(f"{figure.title}: unknown, so the limit cannot be checked."), figure, report
        )
    missing = _missing_data_files(figure, report)
    complete = figure.is_complete(report.summary) and not missing
    outcome = judge_amount(
        figure, value, bound, direction, complete=complete, base=_comparable_base(figure, sides)
    )
    within = outcome.state == "holds"
    if not within and sides.can_explain(figure):
        outcome = replace(outcome, causes=_causes_beyond(figure, bound, direction, sides.case))
    # A lower bound settles that a maximum is exceeded or a minimum met, and nothing else.
    exceeds_maximum = direction == UP and not within
    meets_minimum = direction == DOWN and within
    if not (complete or exceeds_maximum or meets_minimum):
        outcome = _on_partial(outcome.quoting(missing), allow_partial)
    return _at_sizes(outcome, figure, report)


def judge_amount(
    figure: Figure, value: int, bound: int, direction: int, *, complete: bool = True, base: int | None = None
) -> Outcome:
    """Compares a value with a maximum if `direction` is UP, and with a minimum if it is DOWN."""
    shown, shown_bound = _distinctly(figure, value, bound)
    extreme = "maximum" if direction == UP else "minimum"
    message = f"{figure.title}: {'' if complete else 'at least '}{shown}; the {extreme} is {shown_bound}."
    if (value - bound) * direction <= 0:
        return holds(message)
    return broken(message, _breach(value, bound, direction, base))


def _comparable_base(figure: Figure, sides: Sides) -> int | None:
    """Returns the baseline's figure, if it is whole and was computed at the same sizes."""
    if sides.base is None or not figure.is_complete(sides.base.summary):
        return None
    same_sizes = not figure.completeness or sides.base.summary.dims == sides.head.summary.dims
    return figure.value(sides.base.summary) if same_sizes else None


def _causes_beyond(figure: Figure, bound: int, direction: int, case: Candidate) -> list[Cause]:
    """Returns what changed, if the baseline was within the bound, or else the figure's largest parts."""
    if change := case.change:
        before = figure.value(change.base.summary)
        kept_bound = before is not None and (before - bound) * direction <= 0
        comparable = kept_bound and not _other_sizes(figure, change.base, change.head)
        if comparable and (causes := causes_of_change(figure, direction, change)):
            return causes
    return largest_contributors(figure, case.report) if direction == UP else []


def _relative(figure: Figure, bound: int | str, direction: int, allow_partial: bool, sides: Sides) -> Outcome:
    case, base, head = sides.case, sides.base, sides.head
    if case.change is None or base is None:
        return without_baseline(case)
    change = figure.change(base.summary, head.summary)
    if allow_partial and change.base is None and change.head is None:
        return doubtful(f"{figure.title}: unknown here and in the baseline, so there is no part to judge.")
    if allow_partial and sides.scenario is None and _baseline_has_unfit_sizes(figure, case.change):
        return doubtful(
            f"{figure.title}: the baseline does not work at the sizes that were assumed for it, so there is "
            "no part to judge. Reanalyse it to compare the two."
        )
    if change.base is None or change.head is None:
        where = "here" if change.head is None else "in the baseline"
        message = f"{figure.title}: unknown {where}, so the limit cannot be checked."
        return _at_sizes(unchecked(message), figure, head)
    if sides.scenario is None and (mismatch := _other_sizes(figure, case.change.base, case.report)):
        remedy = "Reanalyse one of them at the other's input sizes."
        return unchecked(f"{figure.title}: computed at different sizes ({mismatch}). {remedy}")
    outcome = judge_change(figure, change.base, change.head, bound, direction)
    if outcome.state == "broken" and sides.can_explain(figure):
        outcome = replace(outcome, causes=causes_of_change(figure, direction, case.change))
    missing = _missing_data_files(figure, head) or _missing_data_files(figure, base)
    if missing or not change.complete:
        outcome = _on_partial(outcome.quoting(missing), allow_partial)
    return _at_sizes(outcome, figure, head)


def judge_change(figure: Figure, base: int, head: int, bound: int | str, direction: int) -> Outcome:
    """Compares a change with the largest allowed increase if `direction` is UP, or decrease if it is DOWN."""
    allowed = base * Fraction(bound[:-1]) / 100 if isinstance(bound, str) else bound
    shown_bound = bound if isinstance(bound, str) else figure.show(bound)
    limit = f"the largest allowed {'increase' if direction == UP else 'decrease'} is {shown_bound}"
    message = f"{figure.title}: {movement(figure, base, head)}; {limit}."
    if (head - base) * direction <= allowed:
        return holds(message)
    return broken(message, _breach(head, base + direction * int(allowed), direction, base))


def _breach(value: int, limit: int, direction: int, base: int | None) -> Breach:
    return Breach(value=value, limit=limit, base=base, side="above" if direction == UP else "below")


def movement(figure: Figure, base: int, head: int) -> str:
    """Returns a change in words, as in "up 2 MB (20%), from 10 MB to 12 MB"."""
    before, after = _distinctly(figure, base, head)
    delta = head - base
    if not delta:
        return f"unchanged at {after}"
    share = f" ({format_percent(delta / base)})" if base else ""
    return f"{'up' if delta > 0 else 'down'} {figure.show(abs(delta))}{share}, from {before} to {after}"


def _on_partial(outcome: Outcome, allow_partial: bool) -> Outcome:
    if allow_partial:
        return outcome.adding("This counts only the part that is known.")
    remedy = "set allow_partial: true to judge the part that is known"
    return as_unchecked(outcome.adding(f"The figure is partial, so this cannot be checked; {remedy}."))


def _at_sizes(outcome: Outcome, figure: Figure, report: Report | ScenarioFigures) -> Outcome:
    """Adds the input sizes, for a figure that depends on them."""
    summary = report.summary
    if not figure.completeness or not summary.dims:
        return outcome
    sizes = InputSizes(summary.dims).describe(_LISTED_DIMS, dict.fromkeys(summary.assumed_dims, "assumed"))
    outcome = outcome.adding(f"Computed at {sizes}.")
    # A misspelt dim leaves the real one at 1, where nearly any limit holds.
    if summary.assumed_dims and (unused := finding_messages(report, "unknown_dim")):
        return as_unchecked(outcome.quoting(unused))
    return outcome


def _other_sizes(figure: Figure, base: Report, head: Report) -> str | None:
    """Names an input size that differs and that the figure depends on. The summaries often settle it."""
    if not figure.completeness:
        return None
    before, after = base.summary, head.summary
    ranks_known = all(port.shape is not None for port in after.inputs)
    if ranks_known and before.inputs == after.inputs and before.dims == after.dims:
        return None
    return size_mismatch(base, head)


def _baseline_has_unfit_sizes(figure: Figure, pair: ReportPair) -> bool:
    """Whether working sizes were assumed for the version, and for its baseline sizes at which that fails."""
    before, after = pair.base.summary, pair.head.summary
    moved = [name for name, size in after.dims.items() if before.dims.get(name, 1) != size]
    if not figure.completeness or not moved or not set(moved) <= set(after.assumed_dims):
        return False
    return bool(finding_messages(pair.base, "assumed_dims_unfit"))


def _missing_data_files(figure: Figure, report: Report | ScenarioFigures) -> list[str]:
    """Without its data files, a model's size is only a lower bound."""
    return finding_messages(report, "missing_external_data") if figure.name == "file_bytes" else []


def _distinctly(figure: Figure, first: int, second: int) -> tuple[str, str]:
    """Shows both values, in full if rounding would make two different ones read the same."""
    if first != second and figure.show(first) == figure.show(second):
        suffix = " B" if figure.unit == "bytes" else ""
        return f"{first:,}{suffix}", f"{second:,}{suffix}"
    return figure.show(first), figure.show(second)


def _assumed_beyond_batch(summary: Summary) -> list[str]:
    """Returns the assumed dimensions other than the batch. A batch of 1 is a real way to call a model."""
    return [name for name in summary.assumed_dims if not is_batch(name, summary.inputs)]


def _how_to_give_sizes(summary: Summary, scenario: str | None) -> str:
    """Says which sizes were assumed, and where to give real ones."""
    names = first_few(_assumed_beyond_batch(summary), _LISTED_ASSUMED_DIMS)
    said = f"No size was given for {names}, so the real figure may be far larger."
    if scenario is not None:
        return f"{said} Give it under scenarios.{scenario}.dims."
    which = "a scenario" if summary.kv_cache_bytes_per_token is None else "the scenario prefill or decode"
    return f"{said} Give sizes with --dim NAME=SIZE (dim= on an upload), or put the limit under {which}."


def _how_to_give_flags(summary: Summary, scenario: str | None) -> str:
    """Says how to set the boolean inputs that have no value. Returns "" if the model has none.

    A branch on such a flag, as in a merged decoder, leaves MACs and memory partly unknown.
    """
    flags = [port.name for port in summary.inputs if port.is_flag and port.name not in summary.values]
    if not flags:
        return ""
    said = f'If the model branches on "{flags[0]}", give that input a value'
    if scenario is not None:
        return f"{said} under scenarios.{scenario}.values."
    return f"{said} with --value {flags[0]}=false or =true (value= on an upload)."
