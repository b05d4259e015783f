"""A bundle's policy: an ordinary one for every part, with rules for the total and for parts by pattern."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Literal, cast

from onnxray.compare.figures import FIGURES
from onnxray.gate.language.fields import NOTHING, ByName
from onnxray.gate.language.schema import PolicySection, limits_section
from onnxray.gate.policy import Forbidden, Limit, Policy, RequiredTarget, RunRule, ScenarioRule
from onnxray.gate.policy_parser import check_target_names, parse_policy
from onnxray.report.base import Record
from onnxray.text.schema import Subsection, Value, one_of

# The figures that add up over the parts, whatever their input sizes.
TOTAL_FIGURES = {name: FIGURES[name] for name in ("file_bytes", "parameter_count", "node_count")}
_MOST_PATTERNS = 100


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
    fit = Value(_parse_fit)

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
