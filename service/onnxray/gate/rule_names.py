"""The names of rules. Verdicts and acceptances store them as text, which only `RuleName` writes and reads."""

import re
from functools import lru_cache
from typing import NamedTuple

from onnxray.compare.figures import FIGURES
from onnxray.gate.language.values import CODES, SCENARIO_NAME
from onnxray.gate.policy import BOUNDS, BREAKING_CHANGE, RELATIVE_BOUNDS, RUN_LIMITS, PolicyError
from onnxray.report.runs import RUN_FINDING_SEVERITIES
from onnxray.text.cleaning import clean_text
from onnxray.text.suggestions import nearest_hint

# By section: how the subject is written after it, and how it is read.
_SUBJECTS = {
    "limits": ("", ""),
    "total": ("", ""),
    "fit": ("", ""),
    "scenarios": (".{}", rf"\.(?P<subject>{SCENARIO_NAME})"),
    "targets": (".{}", r"\.(?P<subject>.+)"),
    "forbid": (".{}", r"\.(?P<subject>.+)"),
    "parts": ("[{}]", r"\[(?P<subject>.+)\]"),
    "run": ("{}", r"(?P<subject>(\[[^\]]+\])?(#\d+)?)"),
}
_FIGURE_LIMITS = [f"{figure}.{bound}" for figure in FIGURES for bound in BOUNDS]
# By section: the limits that its rules can name. The other sections name none.
_LIMITS = {
    "limits": _FIGURE_LIMITS,
    "total": _FIGURE_LIMITS,
    "scenarios": ["", *(f"limits.{limit}" for limit in _FIGURE_LIMITS)],
    "run": ["", *(f"{section}.{bound}" for section, bound in RUN_LIMITS)],
}
_BUNDLE_SECTIONS = ("total", "fit", "parts")
_AGAINST = re.compile(r"(?<=[\[,]against=)[^,\]]+")


class RuleName(NamedTuple):
    """A rule's place in its policy, such as `decoder:run[runner=phone].latency.max`."""

    section: str  # The key at the top of the policy.
    subject: str = ""  # A scenario, a target, what is forbidden, a pattern of parts, or a run's choices.
    limit: str = ""  # The keys below that, such as "latency.max".
    part: str | None = None  # Of a bundle.

    def __str__(self) -> str:
        part = "" if self.part is None else f"{self.part}:"
        subject = _SUBJECTS[self.section][0].format(self.subject) if self.subject else ""
        return part + self.section + subject + (f".{self.limit}" if self.limit else "")

    @property
    def compares(self) -> bool:
        """Whether the rule judges a change from the baseline. A run that names its `against` does not."""
        if self.section == "forbid":
            return self.subject == BREAKING_CHANGE
        is_relative = self.limit.endswith(RELATIVE_BOUNDS) or self.limit.startswith("outputs.")
        return is_relative and self.against is None

    @property
    def forbids_run_findings(self) -> bool:
        by_severity = self.subject.startswith("severity.")
        return self.section == "forbid" and (by_severity or self.subject in RUN_FINDING_SEVERITIES)

    @property
    def against(self) -> str | None:
        """The MODEL or MODEL@REF that a run's rule names to compare with."""
        found = _AGAINST.search(self.subject) if self.section == "run" else None
        return found[0] if found else None

    def with_against(self, address: str) -> "RuleName":
        return self._replace(subject=_AGAINST.sub(lambda _: address, self.subject))

    @classmethod
    @lru_cache(maxsize=4096)  # A bundle's verdict asks for each rule's name once for each part.
    def parse(cls, text: str) -> "RuleName":
        """Reads a name that was stored or typed. Text that is no rule's name comes back whole, as the section."""
        for part in (r"(?P<part>[\w.-]+):", ""):
            for section, (_, subject) in _SUBJECTS.items():
                if found := re.fullmatch(rf"{part}{section}{subject}(\.(?P<limit>[\w.]+))?", text, re.DOTALL):
                    return cls(section, **{key: value for key, value in found.groupdict().items() if value})
        return cls(text)


def check_rule_name(rule: str) -> None:
    """Raises PolicyError unless a model's verdict could have a rule of this name."""
    name = RuleName.parse(rule)
    if name.part is not None or name.section in _BUNDLE_SECTIONS or not _exists(name):
        raise _unknown(rule)


def check_bundle_rule_name(rule: str) -> None:
    """Raises PolicyError unless a bundle's verdict could have a rule of this name."""
    name = RuleName.parse(rule)
    if name.part is None and name.section not in _BUNDLE_SECTIONS:
        shown = clean_text(rule[:100])
        raise PolicyError(f'No verdict of a bundle has a rule named "{shown}". A part\'s is PART:RULE.')
    if name.part is not None:
        check_rule_name(str(name._replace(part=None)))
    elif not _exists(name):
        raise _unknown(rule, figures_under="total")


def _exists(name: RuleName) -> bool:
    # Only a finding's code has an underscore and no capital, and the codes are known.
    if name.section == "forbid" and re.fullmatch(r"[a-z0-9]*_[a-z0-9_]*", name.subject):
        return name.subject in CODES
    return name.section in _SUBJECTS and name.limit in _LIMITS.get(name.section, [""])


def _unknown(rule: str, figures_under: str = "limits") -> PolicyError:
    known = [
        RuleName(section, limit=limit) for section in (figures_under, "run") for limit in _LIMITS[section]
    ]
    known += [RuleName("forbid", code) for code in CODES]
    hint = nearest_hint(rule, [str(name) for name in known])
    return PolicyError(f'No verdict has a rule named "{clean_text(rule[:100])}".{hint}')
