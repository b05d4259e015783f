"""Readers of single values in a target's definition. Each error says where the value stands."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.dtypes import DTYPES, canonical_type
from onnxray.targets.catalog import known_operators
from onnxray.targets.spec import OpsetRange, TargetError, short_name
from onnxray.text.suggestions import nearest_hint

_CHECKED_DOMAINS = (DEFAULT_DOMAIN, "ai.onnx.ml", "com.microsoft")
_LARGEST_COUNT = 1_000_000
_OPERATOR = re.compile(r"(?:([\w.-]*)::?)?(\w[\w.-]*)")


def expected(where: str, what: str, value: object) -> NoReturn:
    raise TargetError(f"{where}: expected {what}, not {json.dumps(value, ensure_ascii=False)[:60]}.")


def choice(value: object, where: str, noun: str, valid: Collection[str]) -> str:
    """Returns the valid name that `value` spells, in whatever letter case."""
    if not isinstance(value, str):
        expected(where, f"the name of a {noun}", value)
    if value in valid:
        return value
    same_letters = [name for name in valid if name.lower() == value.lower()]
    if len(same_letters) != 1:
        raise TargetError(f'{where}: unknown {noun} "{value[:100]}".{nearest_hint(value, valid)}')
    return same_letters[0]


def mapping(value: object, where: str) -> dict[str, Any]:
    """Returns a mapping without its null fields, which mean "not known"."""
    if not isinstance(value, Mapping):
        expected(where, "a mapping", value)
    return {key: item for key, item in value.items() if item is not None}


def fields(value: object, where: str, names: Collection[str]) -> dict[str, Any]:
    """Like `mapping`, where each key must be one of `names`."""
    if not isinstance(value, Mapping):
        expected(where, "a mapping", value)
    return mapping(respelled(value, where, "field", names), where)


def respelled(given: Mapping[str, Any], where: str, noun: str, valid: Collection[str]) -> dict[str, Any]:
    """Returns the mapping with each key as the valid name that it spells."""
    by_name = {}
    for key, item in given.items():
        name = choice(key, where, noun, valid)
        if name in by_name:
            raise TargetError(f'{where}: "{name}" is given twice, in different letter case. Merge the two.')
        by_name[name] = item
    return by_name


def items(value: object) -> list[Any]:
    """Returns the items of a list. A single value stands for a list of one."""
    return [item for item in value if item is not None] if isinstance(value, list) else [value]


def text(value: object, where: str) -> str:
    if not isinstance(value, str | int | float) or isinstance(value, bool) or len(str(value)) > 500:
        expected(where, "text of up to 500 characters", value)
    return str(value)


def flag(value: object, where: str) -> bool:
    if not isinstance(value, bool):
        expected(where, "true or false", value)
    return value


def count(value: object, where: str) -> int:
    if not isinstance(value, int | float) or isinstance(value, bool) or value % 1 or value < 0:
        expected(where, "a whole number, 0 or more", value)
    if value > _LARGEST_COUNT:
        expected(where, f"a whole number up to {_LARGEST_COUNT:,}", value)
    return int(value)


def opset_range(value: object, where: str) -> OpsetRange:
    if not isinstance(value, list) or len(value) != 2:
        expected(where, "[lowest, highest], such as [11, 17] or [11, null]", value)
    low, high = (None if end is None else count(end, where) for end in value)
    if low is not None and high is not None and low > high:
        expected(where, "the lower opset first", value)
    return low, high


def dtypes(value: object, where: str) -> frozenset[str]:
    names = set()
    for item in items(value):
        if not isinstance(item, str):
            expected(where, "the name of a type", item)
        for spelling in [item] if "(" in item else item.split(","):
            names.add(canonical_type(spelling) or choice(spelling.strip(), where, "type", DTYPES))
    if not names:
        expected(where, "at least one type", value)
    return frozenset(names)


def operators(value: object, where: str) -> list[str]:
    """A list of names, or text that holds them between commas, semicolons, spaces or lines."""
    names = []
    for item in items(value):
        if not isinstance(item, str):
            expected(where, "the name of an operator", item)
        names += [operator(name, where) for name in re.split(r"[\s,;]+", item) if name]
    return names


def domain(name: str) -> str:
    """Returns a well-known domain in its own letter case, and any other as it is."""
    return name.lower() if name.lower() in _CHECKED_DOMAINS else name


def operator(name: str, where: str) -> str:
    """Returns the name as "domain::op_type". Names in a team's own domain are taken as they are."""
    parts = _OPERATOR.fullmatch(name)
    if parts is None or len(name) > 200:
        expected(where, "an operator such as Conv or com.microsoft::Gelu", name)
    key = f"{parts[1] or DEFAULT_DOMAIN}::{parts[2]}"
    known = known_operators()
    in_standard_domain = f"{domain(parts[1] or DEFAULT_DOMAIN)}::{parts[2]}"
    if in_standard_domain in known:
        return in_standard_domain
    if parts[1] and parts[1] not in _CHECKED_DOMAINS:
        return key
    elsewhere = sorted(other for other in known if other.endswith(f"::{parts[2]}"))
    hint = nearest_hint(short_name(key), [short_name(other) for other in elsewhere or known])
    raise TargetError(f'{where}: unknown operator "{name}".{hint} Write a custom one as your.domain::Name.')
