"""How parameters are read: strictly, with messages that name the one at fault."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, get_args

import marshmallow as ma
from werkzeug.datastructures import MultiDict

from onnxray.registry.errors import Invalid
from onnxray.registry.records import AnalysisStatus, Window
from onnxray.registry.reports.stored import NODE_SORTS, TENSOR_SORTS, NodeQuery, TensorQuery
from onnxray.registry.search import SHORT_COMMIT, VersionQuery
from onnxray.report.compatibility import TargetVerdict
from onnxray.report.findings import FINDING_SEVERITIES, Severity
from onnxray.report.runs import RUN_FINDING_SEVERITIES
from onnxray.targets.catalog import miscased_operator
from onnxray.text.suggestions import suggestion

LARGEST_ID = 2**62


def _about(meaning: str, example: object = None) -> dict[str, Any]:
    return ({"description": meaning} if meaning else {}) | ({"examples": [example]} if example else {})


class Parameters(ma.Schema):
    """Takes no parameter. Subclasses add theirs, and load them into a typed value."""


class Text(ma.fields.String):
    def __init__(
        self, meaning: str = "", example: str | None = None, *, longest: int = 256, **options: Any
    ) -> None:
        checks = [ma.validate.Length(max=longest), *options.pop("checks", ())]
        super().__init__(validate=checks, metadata=_about(meaning, example), **options)

    def _deserialize(self, value: Any, *args: Any, **options: Any) -> str:
        text = super()._deserialize(value, *args, **options)
        if "\x00" in text:
            raise ma.ValidationError("Holds a NUL character.")
        return text


class TimeField(ma.fields.DateTime):
    """Also takes a date, and reads a time without an offset as UTC."""

    def _deserialize(self, value: Any, *args: Any, **options: Any) -> datetime:
        # An offset's "+" reaches us as a space unless the caller escaped it.
        text = value[:16] + value[16:].replace(" ", "+")
        try:
            time = datetime.fromisoformat(text.upper())
            return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        except (ValueError, OverflowError):
            raise ma.ValidationError(
                "Give a date or time such as 2026-01-31 or 2026-01-31T12:00:00Z."
            ) from None


def choice(choices: Sequence[str], meaning: str, **options: Any) -> ma.fields.String:
    def check(text: str) -> None:
        if text not in choices:
            raise ma.ValidationError(f"Must be one of {', '.join(choices)}.{suggestion(text, choices)}")

    return ma.fields.String(
        validate=check, metadata={"description": meaning, "enum": list(choices)}, **options
    )


def repeated(
    item: ma.fields.Field[Any], meaning: str, example: object, most: int = 64
) -> ma.fields.List[Any]:
    about = _about(f"{meaning} Repeatable.", [example])
    return ma.fields.List(item, validate=ma.validate.Length(max=most), metadata=about)


def whole(least: int, most: int, meaning: str, **options: Any) -> ma.fields.Integer:
    return ma.fields.Integer(validate=ma.validate.Range(least, most), metadata=_about(meaning), **options)


def wait_field(meaning: str, default: float = 0) -> ma.fields.Float:
    return ma.fields.Float(load_default=default, validate=ma.validate.Range(min=0), metadata=_about(meaning))


class SmallValue(ma.fields.Raw):
    """The value of a small input: a number, a boolean, a text, or a short list of them."""

    def _deserialize(self, value: Any, *args: Any, **options: Any) -> Any:
        items = value if isinstance(value, list) else [value]
        for item in items:
            if isinstance(item, str):
                Text(longest=1000).deserialize(item)
            elif not isinstance(item, int | float) or abs(item) >= 2**63:
                raise ma.ValidationError("Give a number, true or false, a text, or a list of them.")
        if len(items) > 64:
            raise ma.ValidationError("Give at most 64 elements, or send samples.")
        return value


def checked_by(parse: Callable[[Sequence[str]], Any], values: dict[str, Any], name: str) -> Any:
    """For a `post_load` whose parser raises ValueError."""
    try:
        return parse(values.pop(name, ()))
    except ValueError as error:
        raise ma.ValidationError(str(error), name) from error


class Paged(Parameters):
    """Loads a window, and whatever `rest` makes of the other parameters."""

    limit = whole(1, 1000, "How many items to give.", load_default=100)
    offset = whole(0, 2**31 - 1, "How many items to skip.", load_default=0)

    def rest(self, values: dict[str, Any]) -> Any:
        return values

    @ma.post_load
    def _split(self, values: dict[str, Any], **_: Any) -> tuple[Window, Any]:
        window = Window(values.pop("limit"), values.pop("offset"), values.pop("cursor", None))
        return window, self.rest(values)


def load_query(schema: ma.Schema, given: MultiDict[str, str]) -> Any:
    """A blank value counts as none, since that is what an unset variable or an empty form field sends."""
    values: dict[str, Any] = {}
    for name, texts in given.lists():
        field = schema.fields.get(name)
        texts = [text for text in texts if text or name == "sha256"]  # A check must not switch itself off.
        if field is None or isinstance(field, ma.fields.List):
            values[name] = texts
        elif len(set(texts)) > 1:
            raise Invalid("invalid_parameter", f"{name} is given more than once.")
        elif texts:
            values[name] = texts[0]
    return load(schema, values)


def load(schema: ma.Schema, values: Mapping[str, Any]) -> Any:
    for name in values:
        if name not in schema.fields:
            advice = suggestion(name, schema.fields) or f" This takes {', '.join(schema.fields) or 'none'}."
            raise Invalid("unknown_parameter", f"There is no parameter {name[:100]!r}.{advice}")
    try:
        return schema.load(values)
    except ma.ValidationError as error:
        faults = [f"{name}: {_first(messages)}" for name, messages in error.messages_dict.items()]
        raise Invalid("invalid_parameter", " ".join(faults)) from error


def _first(messages: Any) -> str:
    while not isinstance(messages, str):
        messages = next(iter(messages.values() if isinstance(messages, dict) else messages))
    return messages


def _sort(fields: tuple[str, ...]) -> ma.fields.String:
    choices = [sign + field for field in fields for sign in ("", "-")]
    return choice(choices, "A leading `-` sorts downward.", load_default="id")


def _spelt_right(op_type: str) -> None:
    if known := miscased_operator(op_type):
        raise ma.ValidationError(
            f"Case matters: write {known}, or DOMAIN::{op_type} for an operator of your own."
        )


class ModelSearch(Paged):
    q = Text("Part of the name, in any case.")

    def rest(self, values: dict[str, Any]) -> str | None:
        return values.get("q")


class VersionSearch(Paged):
    cursor = whole(0, LARGEST_ID, "Where the page before ended. `next` carries it.")
    q = Text(
        "Words, or their first three letters or more, of the name, label, commit, branch and tag values."
    )
    status = choice(get_args(AnalysisStatus), "Where its analysis stands.")
    branch = Text("A branch that pushed it, first or again.", "main")
    commit = Text(f"In full, or its first {SHORT_COMMIT} characters or more.")
    tag = repeated(Text(longest=1200), "`KEY=VALUE`, or `KEY` for any value. All must match.", "team=search")
    since = TimeField(metadata={"description": "Uploaded at this time or later. A date will do."})
    until = TimeField(metadata={"description": "Uploaded before this time. A date will do."})
    op_type = repeated(
        Text(checks=[_spelt_right]), "An operator, or `DOMAIN::OPERATOR`. All must be used.", "GridSample"
    )
    finding = repeated(
        choice(sorted(FINDING_SEVERITIES | RUN_FINDING_SEVERITIES), "A code."),
        "All must be found, by the analysis or by a run.",
        "dead_node",
    )
    target = Text("A target's id. Needs `verdict`.")
    verdict = choice(get_args(TargetVerdict), "On `target`.")

    def rest(self, values: dict[str, Any]) -> VersionQuery:
        return VersionQuery(**values)


class HistorySearch(VersionSearch):
    format = choice(
        ("json", "csv"),
        "CSV gives all versions, or with `limit` or `scenario` a page and a Link header for the next.",
        load_default="json",
    )
    scenario = Text("Give the figures at this scenario's sizes. They are null where a version has none.")
    wait = wait_field("Seconds to hold the answer for a scenario's figures that are being computed.")

    def rest(self, values: dict[str, Any]) -> Any:
        options = {name: values.pop(name, None) for name in ("format", "scenario", "wait")}
        return options, VersionQuery(**values)


class _InModules(Paged):
    q = Text("Part of the name, in any case.")
    module = Text("A module's path. What lies inside it matches too.", longest=2000)


class NodeSearch(_InModules):
    op_type = repeated(
        Text(checks=[_spelt_right]), "Any may match. A `DOMAIN::` before it sets `domain`.", "MatMul"
    )
    domain = Text("The default domain is `ai.onnx`.")
    graph = whole(0, LARGEST_ID, "A subgraph's id. The main graph is 0.")
    dead = ma.fields.Boolean(metadata={"description": "Whether no output depends on the node."})
    target = Text("A target's id: only the nodes that its issues name.")
    issue = whole(0, LARGEST_ID, "With `target`: only the nodes of the issue at this position, from 0.")
    sort = _sort(NODE_SORTS)

    def rest(self, values: dict[str, Any]) -> NodeQuery:
        if "issue" in values and "target" not in values:
            raise ma.ValidationError("Name its target too.", "issue")
        split = [op_type.rpartition("::") for op_type in values.get("op_type", ())]
        for domain, _, _ in split:
            if domain and values.setdefault("domain", domain) != domain:
                raise ma.ValidationError("Ask for one domain at a time.", "op_type")
        values["op_type"] = [name for _, _, name in split]
        return NodeQuery(**values)


class TensorSearch(_InModules):
    dtype = repeated(Text(), "Any may match.", "float32")
    encoding = choice(("raw", "typed", "external", "sparse"), "How it is stored.")
    kind = choice(("initializer", "constant"), "Where it is stored.")
    saving = Text("The code of one of the version's savings: all the tensors that it is about.")
    id = repeated(whole(0, LARGEST_ID, ""), "A tensor's id. Any may match.", 0)
    sort = _sort(TENSOR_SORTS)

    def rest(self, values: dict[str, Any]) -> TensorQuery:
        return TensorQuery(**values)


class FindingSearch(Paged):
    severity = choice(get_args(Severity), "Only findings of this severity.")

    def rest(self, values: dict[str, Any]) -> str | None:
        return values.get("severity")
