"""Every key of a policy. A new key is a field here and a field of its record in `gate.policy`."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import marshmallow as ma

from onnxray.compare.figures import FIGURES, Figure
from onnxray.gate import policy
from onnxray.gate.language import values
from onnxray.report.input_sizes import parse_shape, parse_size, parse_value
from onnxray.text.quantities import (
    Unit,
    parse_amount,
    parse_change,
    parse_milliseconds,
    parse_percentage,
    parse_share,
)
from onnxray.text.schema import (
    Parsed,
    ParsedField,
    Section,
    Subsection,
    exactly_one_of,
    is_null,
    parse_boolean,
    parse_each,
    plain_text,
    reported_at,
    text_of,
)
from onnxray.text.typed_files import BOOLEANS, COMMA_HINT

NOTHING = (None, "", "~", "null")


class ValueOrList(Parsed):
    """A value that may also be typed as a flat list. `parse` then reads it as "[1,2]"."""

    def __init__(self, parse: Callable[[str], object]) -> None:
        def parse_either(value: object) -> object:
            return parse(
                f"[{','.join(map(text_of, value))}]" if isinstance(value, list | tuple) else text_of(value)
            )

        super().__init__(parse_either)


class ByName(Parsed):
    """A mapping from names of the author's choice. `parse_name` raises ValueError with the remedy."""

    def __init__(self, parse_name: Callable[[str], str], item: ma.fields.Field[Any], most: int) -> None:
        def parse(given: object) -> dict[str, object]:
            if not isinstance(given, Mapping):
                raise ValueError('expected lines of "name: value".')
            _check_count(given, most)
            parsed = {}
            for key, value in given.items():
                name = parse_name(plain_text(str(key)))
                if value in NOTHING and (":" in name or "=" in name):
                    raise ValueError(f'write "{name[:100]}" with a colon and a space after the name.')
                if value in NOTHING and name.isdigit():
                    raise ValueError(f'"{name[:100]}" is not a name. {COMMA_HINT}')
                with reported_at(name):
                    parsed[name] = item.deserialize("" if is_null(value) else value)
            return parsed

        super().__init__(parse)


class Entries(Parsed):
    """A list of sections. One section alone, or names between commas, will also do."""

    def __init__(self, section: Section, most: int = 2000) -> None:
        def parse(given: object) -> list[object]:
            entries = given.split(",") if isinstance(given, str) else given
            listed = entries if isinstance(entries, list | tuple) else [entries]
            _check_count(listed, most)
            return parse_each(listed, section.load)

        super().__init__(parse)


def _check_count(entries: Collection[object], most: int) -> None:
    if len(entries) > most:
        raise ValueError(f"there may be at most {most:,} entries.")


_MOST_RUNS = 20
_MOST_SCENARIOS = 20
_MOST_SIZES = 500


class Bounds(Section):
    """A section that means nothing without one of its `min...` or `max...` keys."""

    def bound_names(self) -> list[str]:
        return [key for key in self.fields if key.startswith(("min", "max"))]

    @ma.validates_schema
    def _check_bounds(self, given: dict[str, Any], **_: object) -> None:
        *others, last = self.bound_names()
        if given.keys().isdisjoint(self.bound_names()):
            choices = f"{', '.join(others)} or {last}" if others else last
            raise ma.ValidationError(f"there is no bound. Give {choices}.")
        if "min" in given and "max" in given and given["min"] > given["max"]:
            raise ma.ValidationError("min is above max, so nothing could pass.")


def _limit_section(unit: Unit) -> Section:
    class LimitSection(Bounds):
        record = policy.Limit
        shorthand = "max"

        max = ParsedField(partial(parse_amount, unit=unit))
        min = ParsedField(partial(parse_amount, unit=unit))
        max_increase = ParsedField(partial(parse_change, unit=unit))
        max_decrease = ParsedField(partial(parse_change, unit=unit))
        allow_partial = ParsedField(parse_boolean)
        level = ParsedField(values.parse_level)

    return LimitSection()


class LimitsByFigure(Section):
    """Its keys are the names of the figures."""

    record = dict
    key_noun = "metric"

    def spell_out(self, value: object) -> object:
        if not isinstance(value, Mapping):
            return value or {}
        return {name: {} if is_null(limit) else limit for name, limit in value.items()}

    @ma.post_load(pass_original=True)
    def _build(self, values: dict[str, object], typed: Any = None, **_: object) -> object:
        """Keeps the order in which the limits were typed, which is the order of a verdict's results."""
        return {name.lower(): values[name.lower()] for name in typed} if values else {}


def limits_section(figures: Mapping[str, Figure]) -> Section:
    fields: dict[str, ma.fields.Field[Any]] = {
        name: Subsection(_limit_section(figure.unit)) for name, figure in figures.items()
    }
    section: Any = LimitsByFigure.from_dict(fields)()
    assert isinstance(section, Section)
    return section


class TargetSection(Section):
    record = policy.RequiredTarget
    shorthand = "target"

    target = ParsedField(str)
    macs_share = ParsedField(parse_share)
    level = ParsedField(values.parse_level)

    @ma.validates_schema
    def _check_target(self, given: dict[str, Any], **_: object) -> None:
        if "target" not in given:
            raise ma.ValidationError("an entry names no target. Write it like {target: tensorrt}.")


class ForbiddenSection(Section):
    record = policy.Forbidden

    code = ParsedField(values.parse_code)
    op_type = ParsedField(values.parse_operator)
    severity = ParsedField(values.parse_severity)
    level = ParsedField(values.parse_level)

    def spell_out(self, value: object) -> object:
        if isinstance(value, Mapping):
            return value
        is_operator = isinstance(value, str) and values.reads_as_operator(value.strip())
        return {"op_type" if is_operator else "code": value}

    @ma.validates_schema
    def _check_subject(self, given: dict[str, Any], **_: object) -> None:
        if len(given.keys() - {"level"}) != 1:
            raise ma.ValidationError("each entry takes either a code or an op_type or a severity.")


class OutputsSection(Bounds):
    record = policy.OutputLimits

    min_cosine = ParsedField(parse_share)
    max_relative_error = ParsedField(parse_share)
    min_agreement = ParsedField(parse_share)
    min_kept = ParsedField(parse_share)
    level = ParsedField(values.parse_level)


class AccuracySection(Bounds):
    record = policy.AccuracyLimits
    shorthand = "min"

    min = ParsedField(parse_share)
    max_drop = ParsedField(parse_share)
    level = ParsedField(values.parse_level)


class LatencySection(Bounds):
    record = policy.LatencyLimits
    shorthand = "max"

    max = ParsedField(parse_milliseconds)
    max_increase = ParsedField(parse_percentage)
    level = ParsedField(values.parse_level)


class MemorySection(Bounds):
    record = policy.MemoryLimits
    shorthand = "max"

    max = ParsedField(partial(parse_amount, unit="bytes"))
    level = ParsedField(values.parse_level)


class RunSection(Section):
    record = policy.RunRule

    runner = ParsedField(values.parse_name)
    samples = ParsedField(values.parse_name)
    scenario = ParsedField(values.parse_scenario_name)
    against = ParsedField(values.parse_address)
    task = ParsedField(values.parse_task)
    outputs = Subsection(OutputsSection())
    expected = Subsection(OutputsSection())
    accuracy = Subsection(AccuracySection())
    latency = Subsection(LatencySection())
    peak_memory = Subsection(MemorySection())
    level = ParsedField(values.parse_level)

    def spell_out(self, value: object) -> object:
        return {} if value in NOTHING else value


class ScenarioSection(Section):
    record = policy.ScenarioRule

    dims = ByName(values.parse_input_name, ParsedField(parse_size), _MOST_SIZES)
    shapes = ByName(values.parse_input_name, ValueOrList(parse_shape), _MOST_SIZES)
    samples = ParsedField(values.parse_name)
    limits = Subsection(limits_section(FIGURES))
    # Last, since from here on the name hides the module.
    values = ByName(values.parse_input_name, ValueOrList(parse_value), _MOST_SIZES)

    def spell_out(self, value: object) -> object:
        if not isinstance(value, Mapping):
            return {} if value in NOTHING else value
        return {key: item for key, item in value.items() if key != "limits" or item not in NOTHING}


class PolicySection(Section):
    record = policy.Policy
    ignored = ("warnings",)

    baseline = ParsedField(values.parse_baseline)
    limits = Subsection(limits_section(FIGURES))
    targets = Entries(TargetSection())
    forbid = Entries(ForbiddenSection())
    run = Entries(RunSection(), most=_MOST_RUNS)
    scenarios = ByName(values.parse_scenario_name, Subsection(ScenarioSection()), _MOST_SCENARIOS)

    @ma.validates_schema
    def _check_scenarios(self, given: dict[str, Any], **_: object) -> None:
        scenarios = given.get("scenarios", {})
        for name, rule in scenarios.items():
            has_sizes = rule.dims or rule.shapes or rule.values or rule.samples
            if not has_sizes and name not in policy.AUTOMATIC_SCENARIOS:
                remedy = "Give it dims, shapes, values or samples. Only prefill and decode need none."
                raise ma.ValidationError({"scenarios": {name: [f"there are no sizes. {remedy}"]}})
        known = dict.fromkeys([*scenarios, *policy.AUTOMATIC_SCENARIOS])
        for rule in given.get("run", ()):
            if rule.scenario is not None:
                with reported_at("run.scenario"):
                    exactly_one_of(known, "scenario", rule.scenario)

    def spell_out(self, value: object) -> object:
        if not isinstance(value, Mapping):
            return value
        given = dict(value)
        if "run" in given:
            given["run"] = _run_entries(given["run"])
        for key in ("limits", "targets", "forbid", "scenarios"):
            if given.get(key) in NOTHING:
                given.pop(key, None)
        return given


def _run_entries(value: object) -> object:
    """An empty `run:` demands one run, and so does `run: true`. An empty list demands none."""
    if value in NOTHING or is_null(value):
        return [{}]
    if isinstance(value, str | bool) and str(value).lower() in BOOLEANS:
        return [{}] if parse_boolean(str(value)) else []
    return value
