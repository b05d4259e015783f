"""Advice in words."""

import re


def either(*remedies: str | None) -> str:
    """Joins remedies, as in "Remove it. Or run a fix." Each opens with a verb, and empty ones are left out."""
    given = [remedy for remedy in remedies if remedy]
    later = [f"Or {remedy[0].lower()}{remedy[1:]}" for remedy in given[1:]]
    return " ".join(given[:1] + later)


def plain_advice(advice: str) -> str:
    """Returns the advice with quotes for its code marks, which a verdict's Markdown would show as they are."""
    return re.sub(r"`([^`]+)`", r'"\1"', advice)
