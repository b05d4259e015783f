"""What every template can call. Each format gives plain text, which the template escapes."""

import json
from datetime import UTC, datetime

from flask import Flask, g

from onnxray import __version__
from onnxray.compare.figures import FIGURES
from onnxray.registry.access import Scope
from onnxray.registry.bundles import reading
from onnxray.registry.hiding import visible_address
from onnxray.render.run import comparison_in_words, worst_first
from onnxray.render.shapes import ShapeText
from onnxray.report.base import Json
from onnxray.report.input_sizes import InputSizes
from onnxray.text.units import (
    format_bytes,
    format_cosine,
    format_count,
    format_milliseconds,
    format_portion,
    format_shape,
    format_share,
    plural,
)
from onnxray.web.context import current_catalog
from onnxray.web.dashboard import common
from onnxray.web.dashboard.charts import delta_between, delta_of, why_incomparable
from onnxray.web.dashboard.runs import has_moved, run_standing

TRACKED_FIGURES = ("file_bytes", "parameter_count", "macs", "peak_activation_bytes")

_PERIODS = (("day", 86400), ("hour", 3600), ("minute", 60))
_DAYS_BEFORE_A_DATE = 14


def register(app: Flask) -> None:
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.filters.update(
        bytes=format_bytes,
        scaled=format_count,
        shape=format_shape,
        plural=plural,
        exact=exact,
        share=format_portion,
        number=number,
        ago=ago,
        literal=literal,
        dims=dims,
        milliseconds=format_milliseconds,
        cosine=format_cosine,
        percent=format_share,
        in_words=comparison_in_words,
        has_moved=has_moved,
        worst_first=worst_first,
    )
    app.jinja_env.globals.update(
        FIGURES=FIGURES,
        ShapeText=ShapeText,
        HEADLINE_FIGURES=(*TRACKED_FIGURES, "node_count"),
        onnxray_version=__version__,
        delta_of=delta_of,
        delta_between=delta_between,
        why_incomparable=why_incomparable,
        may=may,
        may_see=lambda address: visible_address(g.access, address),
        run_standing=run_standing,
        api_url=common.api_url,
        bundle_of=lambda version: reading.bundle_of(current_catalog(), version),
        diff_url=common.diff_url,
        node_url=common.node_url,
        this_page=common.this_page,
        version_api_url=common.version_api_url,
        version_url=common.version_url,
    )


def may(scope: Scope) -> bool:
    """Whether to offer a control. The API decides for itself."""
    return "access" in g and bool(g.access.allows(scope))


def exact(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def ago(time: datetime) -> str:
    passed = datetime.now(UTC) - time
    if passed.days >= _DAYS_BEFORE_A_DATE:
        return f"{time:%Y-%m-%d}"
    for noun, seconds in _PERIODS:
        if passed.total_seconds() >= seconds:
            return f"{plural(int(passed.total_seconds() // seconds), noun)} ago"
    return "just now"


def literal(value: Json) -> str:
    """An attribute's value."""
    if isinstance(value, float):
        return f"{value:.8g}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict) and "shape" in value:
        content = "" if value.get("value") is None else f" = {literal(value['value'])}"
        return f"{value.get('dtype')} {format_shape(value['shape'])}{content}"
    if isinstance(value, dict) and "first" in value:
        return f"{literal(value['first'])}… ({exact(value.get('length'))} long)"
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def dims(sizes: dict[str, int]) -> str:
    return InputSizes(sizes).describe()
