"""Revisions of what people edit, by which an edit notices that another came first."""

import hashlib
from collections.abc import Callable

import msgspec

from onnxray.registry.errors import Changed

# Whether the caller expects this revision. It is given None for something that does not exist.
Expectation = Callable[[str | None], bool]


def revision_of(content: object) -> str:
    stored = msgspec.json.decode(msgspec.json.encode(content))  # As it will be read back, with text for keys.
    return hashlib.sha256(msgspec.json.encode(stored, order="sorted")).hexdigest()[:16]


def require_expected(is_expected: Expectation, revision: str | None, noun: str, name: str) -> None:
    if not is_expected(revision):
        state = "deleted" if revision is None else "created or changed"
        raise Changed(
            f"{noun}_changed",
            f"Someone has {state} the {noun} {name} since you read it. Keep a copy of your edit, and reload.",
        )
