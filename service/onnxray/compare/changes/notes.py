"""One change in a few words, such as `[2, 2] → [1, 1]`."""

import json
from collections.abc import Callable

from onnxray.compare.changes.nodes import TREE_NODES
from onnxray.compare.records import Change, ChangedWeight
from onnxray.report.base import Json
from onnxray.report.dtypes import DTYPES_BY_CODE
from onnxray.text.units import format_percent, format_shape

_LONGEST_VALUE = 80

_LONGEST_LIST = 16


def weight_note(change: ChangedWeight) -> str:
    details = []
    if "dtype" in change.aspects:
        details.append(f"{change.base.dtype} → {change.head.dtype}")
    if "shape" in change.aspects:
        details.append(f"{format_shape(change.base.shape)} → {format_shape(change.head.shape)}")
    if change.distance:
        details.append(f"moved by about {format_percent(change.distance)}")
    return ", ".join(details) or "other values"


def attribute_note(op_type: str, name: str, change: Change, show: Callable[[Json], str] | None = None) -> str:
    """`show` spells a whole value; by default it is shortened."""
    base, head = change.base, change.head
    if (op_type, name) == ("Cast", "to") and all(code in list(DTYPES_BY_CODE) for code in (base, head)):
        return f"{DTYPES_BY_CODE[base].name} → {DTYPES_BY_CODE[head].name}"
    if op_type.startswith("TreeEnsemble") and name == TREE_NODES:
        return f"{base:,} → {head:,}" if base != head else f"still {base:,}, with other splits or values"
    lengths = [each.get("length") if isinstance(each, dict) else None for each in (base, head)]
    if lengths[0] is not None and lengths[0] == lengths[1]:
        return f"differs within its {lengths[0]:,} elements"
    if isinstance(base, list) and isinstance(head, list) and len(base) == len(head) > _LONGEST_LIST:
        places = [index for index, pair in enumerate(zip(base, head, strict=True)) if pair[0] != pair[1]]
        if places:
            first = change_note(Change(base[places[0]], head[places[0]]))
            return f"differs in {len(places):,} of {len(base):,} elements, first at {places[0]:,}: {first}"
    return f"{show(base)} → {show(head)}" if show else change_note(change)


def change_note(change: Change) -> str:
    return f"{_value(change.base)} → {_value(change.head)}"


def _value(value: Json) -> str:
    if isinstance(value, dict) and "shape" in value:
        content = _value(value["value"]) if value.get("value") is not None else (value.get("hash") or "?")[:8]
        return f"{content} ({value.get('dtype')} {format_shape(value['shape'])})"
    if isinstance(value, dict) and "length" in value:
        return f"{value['length']:,} elements"
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return f"{_value(value[:3])[:-1]}, …] ({len(value):,} elements)"
    if isinstance(value, float):
        return f"{value:.8g}"
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "…"
