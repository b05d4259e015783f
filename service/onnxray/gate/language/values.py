"""The names and words of a policy. Each parser raises ValueError with the remedy."""

import re

from onnxray.gate.policy import AUTO, BRANCH_PREFIX, BREAKING_CHANGE, PREVIOUS
from onnxray.report.findings import FINDING_SEVERITIES, SEVERITIES
from onnxray.report.runs import RUN_FINDING_SEVERITIES, TASK_CHOICES
from onnxray.targets.catalog import miscased_operator, operator_table
from onnxray.targets.definition.schema import parse_operator_key
from onnxray.text.names import LABEL, MODEL_NAME
from onnxray.text.schema import exactly_one_of, one_of

CODES = (BREAKING_CHANGE, *FINDING_SEVERITIES, *RUN_FINDING_SEVERITIES)
SCENARIO_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"  # Without dots, which part a rule's name.


def parse_baseline(text: str) -> str:
    if text.startswith(BRANCH_PREFIX):
        text = BRANCH_PREFIX + text.removeprefix(BRANCH_PREFIX).strip()
    if text == "latest":
        raise ValueError(f'"latest" is the very version that a build checks. Use "{AUTO}" or "{PREVIOUS}".')
    if text == BRANCH_PREFIX or re.search(r"\s", text):
        raise ValueError(f'"{text}" is not an alias, a label, "{AUTO}", "{PREVIOUS}" or "branch:NAME".')
    return text


def parse_level(text: str) -> str:
    return one_of(("fail", "warn"), "level", text)


def parse_severity(text: str) -> str:
    return one_of(SEVERITIES, "severity", text)


def parse_task(text: str) -> str:
    return one_of(TASK_CHOICES, "task", text)


def parse_code(text: str) -> str:
    return one_of(CODES, "code", text)


def parse_name(text: str) -> str:
    """The name of a runner or of a set of samples."""
    if not re.fullmatch(LABEL, text):
        raise ValueError(
            f'"{text}" is not a name. Use up to 128 letters, digits, dots, dashes and underscores.'
        )
    return text


def parse_scenario_name(text: str) -> str:
    if not re.fullmatch(SCENARIO_NAME, text):
        raise ValueError(
            f'"{text[:100]}" is not a name. Use up to 64 letters, digits, dashes and underscores.'
        )
    return text


def parse_input_name(text: str) -> str:
    """The name of an input, or of one of its dimensions."""
    if not text or len(text) > 500 or not text.isprintable():
        raise ValueError("a name must be printable, and from 1 to 500 characters long.")
    return text


def parse_address(text: str) -> str:
    if not re.fullmatch(f"{MODEL_NAME}(@{LABEL})?", text):
        raise ValueError(f'"{text}" is neither a model\'s name nor MODEL@REF.')
    return text


def reads_as_operator(text: str) -> bool:
    """Whether an entry of `forbid` is meant as an operator rather than as a finding's code."""
    is_one_word = "_" not in text and " " not in text
    return "::" in text or (is_one_word and (text[:1].isupper() or miscased_operator(text) is not None))


def parse_operator(text: str) -> str:
    domain, separator, name = text.rpartition("::")
    if separator and name and domain not in ("", "ai.onnx"):
        return parse_operator_key(text)  # It knows ONNX Runtime's own domains too.
    try:
        return exactly_one_of([known.rpartition("::")[2] for known in operator_table()], "operator", name)
    except ValueError as error:
        raise ValueError(f"{error} Write an operator of another domain as DOMAIN::NAME.") from None
