"""Reads a team's own target, which is an operator list or a built-in target plus changes, and writes one."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from onnxray.targets.catalog import builtin_targets, ort_cpu_targets
from onnxray.targets.spec import ORT_CPU_PREFIX, Target, TargetError, describe_target, short_name
from onnxray.text.cleaning import clean_text
from onnxray.text.suggestions import nearest_hint
from onnxray.text.typed_files import BOOLEANS, DocumentError, load_document

MAX_DEFINITION_BYTES = 512 * 1024
_MAX_VALUES = 100_000  # YAML's aliases can multiply a small file.
_MAX_DEPTH = 10
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_TEXT_FIELDS = ("id", "title", "version", "caveat", "caveats", "advice", "commit")
_WORDS = {**BOOLEANS, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_DECIMAL = re.compile(r"-?[0-9]{1,18}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?")
_LAST = ("failures", "ops")


def load_target(id_or_path: str) -> Target:
    """Returns a built-in target, or the one that a file defines, named after the file."""
    builtin = builtin_targets()
    if id_or_path in builtin:
        return builtin[id_or_path]
    path = Path(id_or_path)
    try:
        with path.open("rb") as file:
            source = file.read(MAX_DEFINITION_BYTES + 1)
    except (FileNotFoundError, ValueError):  # A name with a NUL in it is a ValueError.
        if id_or_path.lower() in builtin:
            return builtin[id_or_path.lower()]
        hint = "" if path.suffix in (".yaml", ".yml", ".json", ".txt") else nearest_hint(id_or_path, builtin)
        raise TargetError(f'"{id_or_path}" is neither a built-in target nor a file.{hint}') from None
    except OSError as error:
        raise TargetError(f'"{id_or_path}" cannot be read: {error.strerror}.') from None
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", path.stem).strip("._-")[:50] or "target"
    return parse_target(source, f"own-{name}" if _is_reserved(name) else name)


def read_definition(text: str | bytes) -> dict[str, Any]:
    """Reads YAML, JSON or a list of operators into a mapping that JSON can hold and `parse_target` takes."""
    try:
        return _as_mapping(load_document(text, MAX_DEFINITION_BYTES))
    except DocumentError as error:
        raise TargetError(str(error)) from None


def parse_target(definition: str | bytes | Mapping[str, Any] | list[Any], id: str) -> Target:
    """Returns the target that a definition describes, or raises a TargetError that names the mistake."""
    if not _ID.fullmatch(id):
        raise TargetError("A target's id is up to 64 letters, digits, dots, dashes and underscores.")
    if _is_reserved(id):
        raise TargetError(
            f'"{id}" is kept for a built-in target. Choose another id, and build on it with `extends`.'
        )
    # Imported here, since marshmallow would slow every analysis that needs only the built-in targets.
    from onnxray.targets.definition.schema import read_fields

    fields = read_fields(
        read_definition(definition) if isinstance(definition, str | bytes) else _as_mapping(definition)
    )
    base = builtin_targets()[fields["extends"]] if "extends" in fields else Target(id, id)
    removed, own_ops = fields.get("remove", frozenset()), fields.get("ops", {})
    _check_removal(base, removed, extends="extends" in fields)
    if both := removed & own_ops.keys():
        raise TargetError(f"{short_name(min(both))} is under both `ops` and `remove`. Keep one.")
    kept_ops = {key: entries for key, entries in base.ops.items() if key not in removed}
    # What was measured is the base, not the team's changes.
    own = {"title": id, "basis": "documented", **fields, "id": id, "ops": kept_ops | own_ops}
    if base.probes:  # Its limits on an operator stand under `failures`, and the team's entries replace them.
        inherited = {key: entries for key, entries in base.failures.items() if key not in own_ops}
        own["failures"] = inherited | fields.get("failures", {})
    if "caveats" in fields:
        own["caveats"] = tuple(dict.fromkeys((*base.caveats, *fields["caveats"])))
    return _consistent(replace(base, **own), fields)


def _check_removal(base: Target, removed: frozenset[str], *, extends: bool) -> None:
    unlisted = removed - base.ops.keys()
    if unlisted and not extends:
        raise TargetError("remove: there is nothing to remove from. Name a built-in target in `extends`.")
    # ONNX Runtime also runs operators that it does not list, by their function bodies.
    takes_unlisted = base.onnx_runtime or base.fallback or not base.complete
    if unlisted and not takes_unlisted:
        raise TargetError(f"remove: {base.id} does not have {short_name(min(unlisted))}.")


def _is_reserved(id: str) -> bool:
    return id in builtin_targets() or re.fullmatch(rf"{ORT_CPU_PREFIX}[0-9]+\.[0-9]+", id) is not None


def _consistent(target: Target, given: Mapping[str, Any]) -> Target:
    """Returns the target with the fallback that its kind implies. Raises TargetError if its fields conflict."""
    if not target.ops:
        raise TargetError("The target has no operators. List them under `ops`, or name a base in `extends`.")
    if target.kind == "runtime":
        if "fallback" in given:
            raise TargetError("fallback: only a target with `kind: delegate` falls back to the CPU.")
        return replace(target, fallback=None)
    for name in ("max_ir_version", "max_domain_opsets", "tested_opset_range"):
        if given.get(name):
            raise TargetError(
                f"{name}: a delegate has no such limit of its own; its `fallback` loads the model."
            )
    return replace(target, fallback=target.fallback or ort_cpu_targets()[-1].id, onnx_runtime=False)


def _as_mapping(document: object) -> dict[str, Any]:
    if isinstance(document, str | list):
        document = {"ops": document}
    if not isinstance(document, Mapping):
        raise TargetError("The target is empty. List operators under `ops`, or name a base in `extends`.")
    mapping: dict[str, Any] = _typed(document, iter(range(_MAX_VALUES)), 0, as_text=False)
    return mapping


def _typed(value: object, budget: Iterator[int], depth: int, *, as_text: bool) -> Any:
    """Turns text that spells a number, a flag or null into one, except in fields such as `version: 1.10`."""
    if next(budget, None) is None or depth > _MAX_DEPTH:
        raise TargetError("The target is too large or nested too deeply. Is this the right file?")
    if isinstance(value, Mapping):
        mapping = {}
        for key, item in value.items():
            name = _as_text(key)
            mapping[name] = _typed(item, budget, depth + 1, as_text=name.lower() in _TEXT_FIELDS)
        return mapping
    if isinstance(value, list | tuple):
        return [_typed(item, budget, depth + 1, as_text=as_text) for item in value]
    text = _as_text(value)
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if as_text:
        return None if text in ("null", "~", "") else text
    if _DECIMAL.fullmatch(text):
        return int(text) if _INTEGER.fullmatch(text) else float(text)
    return _WORDS.get(text.lower(), text)


def _as_text(value: object) -> str:
    try:
        return clean_text(str(value)).strip()
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        raise TargetError("The target holds a number that is far too long.") from None


def as_definition(target: Target) -> dict[str, Any]:
    """Returns the fields that differ from their defaults, in the order of `Target`."""
    facts, blank = describe_target(target), describe_target(Target("", ""))
    return {name: facts[name] for name in Target.__struct_fields__ if facts[name] != blank[name]}


def one_per_line(facts: dict[str, Any]) -> str:
    """Returns JSON with a line for each field and each operator, so that a new release reads as a small diff."""
    lines = (
        f"{json.dumps(name)}:"
        + (one_per_line(value) if name in _LAST else json.dumps(value, separators=(",", ":")))
        for name, value in facts.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}"
