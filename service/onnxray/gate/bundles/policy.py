"""A bundle's policy: an ordinary one for every part, with rules for the total and for parts by pattern.

Its scenarios apply to the parts that have their sizes.
"""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Literal, TypeVar, cast

from msgspec.structs import replace

from onnxray.compare.figures import FIGURES
from onnxray.gate.language.schema import NOTHING, ByName, PolicySection, limits_section
from onnxray.gate.policy import (
    Forbidden,
    Limit,
    Policy,
    RequiredTarget,
    RunRule,
    ScenarioRule,
    needed_scenarios,
)
from onnxray.gate.policy_parser import check_target_names, parse_policy
from onnxray.report.base import Record
from onnxray.report.structure import Summary
from onnxray.text.schema import ParsedField, Subsection, one_of

# The figures that add up over the parts, whatever their input sizes.
TOTAL_FIGURES = {name: FIGURES[name] for name in ("file_bytes", "parameter_count", "node_count")}
_MOST_PATTERNS = 100
T = TypeVar("T")


class PartRules(Record, omit_defaults=True):
    """What a pattern adds for its parts. A limit or scenario replaces that of its name, and `run` replaces `run`."""

    limits: dict[str, Limit] = {}
    targets: list[RequiredTarget] = []
    forbid: list[Forbidden] = []
    run: list[RunRule] | None = None
    scenarios: dict[str, ScenarioRule] = {}


class BundlePolicy(Policy):
    total: dict[str, Limit] = {}
    parts: dict[str, PartRules] = {}  # By pattern. A later one goes over an earlier one.
    fit: Literal["fail", "warn", "off"] = "fail"  # If a part's output does not fit another's input.

    def for_part(self, part: str) -> Policy:
        """Returns the ordinary policy that this part is judged by."""
        policy = Policy(**{name: getattr(self, name) for name in Policy.__struct_fields__})
        for pattern, rules in self.parts.items():
            if matches(pattern, part):
                _merge_into(rules, policy)
        return policy


def matches(pattern: str, part: str) -> bool:
    return any(fnmatchcase(part, each.strip()) for each in pattern.split(","))


def _merge_into(rules: PartRules, policy: Policy) -> None:
    """Adds a pattern's rules to a part's policy, in place of those on the same subject."""
    policy.limits = policy.limits | rules.limits
    policy.scenarios = policy.scenarios | rules.scenarios
    targets = {each.target for each in rules.targets}
    policy.targets = [each for each in policy.targets if each.target not in targets] + rules.targets
    forbidden = set(map(_subject, rules.forbid))
    policy.forbid = [each for each in policy.forbid if _subject(each) not in forbidden] + rules.forbid
    if rules.run is not None:
        policy.run = rules.run


def _subject(forbidden: Forbidden) -> str | None:
    return forbidden.code or forbidden.op_type or forbidden.severity


def _parse_pattern(text: str) -> str:
    if not re.fullmatch(r"[\w.*?-]{1,128}( *, *[\w.*?-]{1,128}){0,20}", text, re.ASCII):
        raise ValueError(
            f'"{text[:100]}" is not a pattern. Use parts\' names with * and ?, such as "*_int8". '
            'The part in int8/encoder.onnx is called "int8.encoder".'
        )
    return text


def _parse_fit(text: str) -> str:
    return one_of(("fail", "warn", "off"), "level", text)


class _PartSection(PolicySection):
    record = PartRules  # type: ignore[assignment]

    class Meta:
        exclude = ("baseline",)

    def spell_out(self, value: object) -> object:
        return super().spell_out(value or {})


class _BundleSection(PolicySection):
    record = BundlePolicy

    total = Subsection(limits_section(TOTAL_FIGURES))
    parts = ByName(_parse_pattern, Subsection(_PartSection()), _MOST_PATTERNS)
    fit = ParsedField(_parse_fit)

    def spell_out(self, value: object) -> object:
        given = super().spell_out(value)
        if not isinstance(given, dict):
            return given
        empty = [key for key in ("total", "parts") if given.get(key) in NOTHING]
        return {key: item for key, item in given.items() if key not in empty}


def parse_bundle_policy(source: bytes | str, known_targets: Collection[str] | None = None) -> BundlePolicy:
    """Reads YAML or JSON. Raises PolicyError."""
    policy = cast(BundlePolicy, parse_policy(source, known_targets, _BundleSection))
    if known_targets is not None:
        for rules in policy.parts.values():
            check_target_names(Policy(targets=rules.targets), known_targets)
    return policy


def with_own_scenarios(policy: Policy, part: Summary, parts: Collection[Summary]) -> Policy:
    """Returns a part's policy without the sizes, scenarios and their runs that only other parts can have.

    What no part has is kept, so that a misspelt name fails its scenario.
    """
    narrowed = {name: _narrowed(rule, part, parts) for name, rule in needed_scenarios(policy).items()}
    own = {name: rule for name, rule in narrowed.items() if rule is not None}
    return replace(
        policy,
        scenarios={name: own[name] for name in policy.scenarios if name in own},
        run=[rule for rule in policy.run if rule.scenario is None or rule.scenario in own],
    )


def without_other_steps(policy: Policy, own: Collection[str], in_release: Collection[str]) -> Policy:
    """Returns a decoder's policy without the automatic scenario that it leaves to another part.

    An export often has one file for `prefill` and one for `decode`. `own` names the part's automatic scenarios, and
    `in_release` those of all parts.
    """
    if not own:
        return policy
    automatic = [name for name, rule in needed_scenarios(policy).items() if _is_automatic(rule)]
    others = {name for name in automatic if name in in_release and name not in own}
    return replace(
        policy,
        scenarios=_without(policy.scenarios, others),
        run=[rule for rule in policy.run if rule.scenario not in others],
    )


def _is_automatic(rule: ScenarioRule) -> bool:
    return not _has_sizes(rule) and rule.samples is None


def _has_sizes(rule: ScenarioRule) -> bool:
    return bool(rule.dims or rule.shapes or rule.values)


def _narrowed(rule: ScenarioRule, part: Summary, parts: Collection[Summary]) -> ScenarioRule | None:
    """Returns the scenario without the sizes that only other parts have, or None if it is wholly theirs."""
    if not _has_sizes(rule):
        is_for_others = not _has_cache(part) and any(map(_has_cache, parts))
        return None if is_for_others and rule.samples is None else rule
    foreign = {name for each in parts for name in _names(each)} - _names(part)
    own = replace(
        rule,
        dims=_without(rule.dims, foreign),
        shapes=_without(rule.shapes, foreign),
        values=_without(rule.values, foreign),
    )
    return own if _has_sizes(own) else None


def _has_cache(part: Summary) -> bool:
    return part.kv_cache_bytes_per_token is not None


def _names(part: Summary) -> set[str]:
    return {*part.dims, *(port.name for port in part.inputs)}


def _without(sizes: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: size for name, size in sizes.items() if name not in names}
