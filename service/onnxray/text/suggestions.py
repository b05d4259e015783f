"""What someone may have meant by a name that does not exist."""

import difflib
from collections.abc import Iterable


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    """Returns a sentence to append, or "" if no valid name is near."""
    near = _nearest(wrong, valid, however_far=False)
    return "" if near is None else f" Did you mean {near}?"


def nearest_hint(wrong: str, valid: Iterable[str]) -> str:
    """Returns a sentence to append that names the nearest valid name, however far off it is."""
    near = _nearest(wrong, valid, however_far=True)
    return "" if near is None else f' The nearest is "{near}".'


def _nearest(wrong: str, valid: Iterable[str], *, however_far: bool) -> str | None:
    by_lower_case = {name.lower(): name for name in valid}
    typed = wrong.lower()[:100]
    nearest = difflib.get_close_matches(typed, by_lower_case, n=1)
    if however_far and not nearest:
        # By likeness alone a short name is far from its long form, as "ops" is from "operators".
        abbreviations = [name for name in by_lower_case if _abbreviates(name, typed)]
        nearest = difflib.get_close_matches(typed, abbreviations or by_lower_case, n=1, cutoff=0)
    return by_lower_case[nearest[0]] if nearest else None


def _abbreviates(short: str, long: str) -> bool:
    """Whether the two start alike, and `short` is `long` with letters left out."""
    letters = iter(long)
    return short[:2] == long[:2] and all(letter in letters for letter in short)
