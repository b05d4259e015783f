"""Figures and lists as people read them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

SMALLEST_PERCENT = 0.01


def format_bytes(count: float | None) -> str:
    """Decimal units, as in "90.4 MB"."""
    return _scaled(count, (" B", " kB", " MB", " GB", " TB", " PB"))


def format_count(count: float | None) -> str:
    """As in "637" or "1.43 G"."""
    return _scaled(count, ("", " k", " M", " G", " T", " P"))


def format_percent(share: float) -> str:
    """Writes the size of a share as a percentage, without ever rounding it to nothing."""
    percent = abs(share) * 100
    if 0 < percent < SMALLEST_PERCENT:
        return f"under {SMALLEST_PERCENT}%"
    if percent >= 100:
        return f"{percent:,.0f}%"
    return f"{percent:.3g}%" if percent >= 1 else f"{percent:.2g}%"


def format_shape(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "unknown rank"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Iterable[object], conjunction: str = "or") -> str:
    """As in "a, b or c"."""
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def first_few(names: Sequence[str], most: int) -> str:
    """As in "a, b and 3 more"."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def _scaled(count: float | None, units: tuple[str, ...]) -> str:
    if count is None:
        return "unknown"
    step = 0
    while abs(count) >= 999.5 and step < len(units) - 1:
        count /= 1000
        step += 1
    digits = 0 if step == 0 or abs(count) >= 99.95 else 1 if abs(count) >= 9.995 else 2
    return f"{count:.{digits}f}{units[step]}"


def format_milliseconds(milliseconds: float) -> str:
    if milliseconds >= 999.5:
        return f"{milliseconds / 1000:,.2f} s"
    return f"{milliseconds:.3g} ms" if milliseconds >= 0.001 else "under 0.001 ms"


def format_cosine(cosine: float | None) -> str:
    """Shows as many decimals as it takes to tell the figure from 1, up to 7."""
    if cosine is None:
        return "unknown"
    decimals = next((count for count in (4, 5, 6) if 1 - cosine >= 10 ** (1 - count)), 7)
    return "1" if cosine == 1 else f"{min(cosine, 0.9999999):.{decimals}f}"


def format_share(share: float | None) -> str:
    if share is None:
        return "unknown"
    if 0 < share < 1e-6:
        return "under 0.0001%"
    return f"{100 * share:,.0f}%" if share >= 0.9995 else f"{100 * share:.3g}%"


def format_portion(share: float | None) -> str:
    """Writes a part of a whole as a percentage, without ever rounding it to all or nothing."""
    if share is None:
        return "unknown"
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{round(share * 100, 1):g}%"
