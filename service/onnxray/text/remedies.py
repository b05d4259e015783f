"""Advice that offers several remedies, any one of which will do."""


def either(*remedies: str | None) -> str:
    """Joins remedies, as in "Remove it. Or run a fix." Each opens with a verb, and empty ones are left out."""
    given = [remedy for remedy in remedies if remedy]
    later = [f"Or {remedy[0].lower()}{remedy[1:]}" for remedy in given[1:]]
    return " ".join(given[:1] + later)
