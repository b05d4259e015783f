"""The marshmallow parts that validate a typed document: a policy or a target.

Letter case does not matter in keys and fixed words. A list stops at its first error, since suggesting the
nearest name is too slow to do for a whole wrong file.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import marshmallow as ma

from onnxray.text.cleaning import clean_text
from onnxray.text.suggestions import nearest_hint
from onnxray.text.typed_files import BOOLEANS, COMMA_HINT, DocumentError, plain_characters

T = TypeVar("T")

_LONGEST_VALUE = 500
_LISTED_CHOICES = 12


class Section(ma.Schema):
    """A mapping with known keys, which loads as a `record`. A key whose value is null counts as left out."""

    record: ClassVar[Callable[..., Any]]  # It may raise ValueError.
    key_noun = "key"
    shorthand: ClassVar[str | None] = None  # The key that a lone value stands for.
    ignored: ClassVar[tuple[str, ...]] = ()  # Keys that our own answers add, so that those can be sent back.

    def spell_out(self, value: object) -> object:
        """Returns the mapping that a shorthand stands for."""
        if self.shorthand is None or isinstance(value, Mapping):
            return value
        return {self.shorthand: value}

    @ma.pre_load
    def _check_keys(self, value: object, **_: object) -> dict[str, object]:
        if isinstance(value, Mapping):
            with reported_at():
                value = with_known_keys(value, self.fields, self.key_noun, self.ignored)
        value = self.spell_out(value)
        if not isinstance(value, Mapping):
            keys = ", ".join(self.fields)
            raise ma.ValidationError(f'expected lines of "{self.key_noun}: value", with {keys}.')
        return {key: item for key, item in value.items() if not is_null(item)}

    @ma.post_load
    def _build(self, values: dict[str, object], **_: object) -> object:
        with reported_at():
            return type(self).record(**values)


class Parsed(ma.fields.Field[Any]):
    """A value of any form. `parse` reads it, and raises ValueError with the remedy."""

    def __init__(self, parse: Callable[[Any], object]) -> None:
        super().__init__()
        self.parse = parse

    def _deserialize(self, value: object, *_: object, **__: object) -> object:
        with reported_at():
            return self.parse(value)


class ParsedField(Parsed):
    """One value, whose text `parse` reads."""

    def __init__(self, parse: Callable[[str], object]) -> None:
        super().__init__(lambda value: parse(text_of(value)))


class Subsection(Parsed):
    def __init__(self, section: Section) -> None:
        super().__init__(section.load)


def validate(section: Section, document: Any, name: str) -> Any:
    """Returns the document's record. Raises DocumentError with one mistake and its place, or else `name`."""
    try:
        return section.load(document)
    except ma.ValidationError as error:
        messages: Any = error.messages
    keys: list[str] = []
    entries = []
    while isinstance(messages, dict):
        key, messages = next(iter(messages.items()))
        if isinstance(key, int):
            entries.append(f"entry {key} of {keys[-1]}")
        elif key != ma.exceptions.SCHEMA:
            keys.append(key)
    which = f" ({', '.join(entries)})" if entries else ""
    raise DocumentError(clean_text(f"{'.'.join(keys) or name}{which}: {messages[0]}"))


@contextmanager
def reported_at(place: str | int | None = None) -> Iterator[None]:
    """Reports the block's mistakes to marshmallow, under a key or an entry's number if one is given."""
    try:
        yield
    except (ValueError, ma.ValidationError) as error:
        messages = error.messages if isinstance(error, ma.ValidationError) else [str(error)]
        raise ma.ValidationError(messages if place is None else {place: messages}) from None


def parse_each(entries: Collection[Any], parse: Callable[[Any], T]) -> list[T]:
    """Parses a list. A mistake says which entry it is in, if there are several."""
    parsed = []
    for number, entry in enumerate(entries, start=1):
        with reported_at(number if len(entries) > 1 else None):
            parsed.append(parse(entry))
    return parsed


def with_known_keys(
    given: Mapping[Any, T], valid: Collection[str], noun: str, ignored: Iterable[str] = ()
) -> dict[str, T]:
    """Returns the mapping with each key as the valid name that it spells. Raises ValueError."""
    by_name = {}
    for key, item in given.items():
        if not isinstance(key, str):
            raise ValueError(f"a {noun} must be text.")
        if key.lower() in ignored:
            continue
        if key[:1].isdigit():
            raise ValueError(f'"{key[:100]}" is not a {noun}. {COMMA_HINT}')
        if ":" in key or "=" in key:
            raise ValueError(f'write "{key[:100]}" with a colon and a space after the {noun}.')
        name = one_of(valid, noun, key)
        if name in by_name:
            raise ValueError(f'"{name}" is given twice, in different letter case. Merge the two.')
        by_name[name] = item
    return by_name


def one_of(valid: Collection[str], noun: str, text: str) -> str:
    """Returns the valid name that the text spells in any letter case. Raises ValueError with the nearest."""
    same_letters = [] if text in valid else [name for name in valid if name.lower() == text.lower()]
    return same_letters[0] if len(same_letters) == 1 else exactly_one_of(valid, noun, text)


def exactly_one_of(valid: Collection[str], noun: str, text: str) -> str:
    """Like `one_of`, for names in which letter case matters."""
    if text not in valid:
        choices = f" Valid: {', '.join(valid)}." if 0 < len(valid) <= _LISTED_CHOICES else ""
        raise ValueError(f'unknown {noun} "{text[:100]}".{nearest_hint(text, valid)}{choices}')
    return text


def parse_boolean(text: str) -> bool:
    return BOOLEANS[one_of(BOOLEANS, "value", text)]


def text_of(value: object) -> str:
    """Returns the text of a single value. Raises ValueError."""
    if not isinstance(value, str | int | float):
        raise ValueError("expected one value, not a list or a mapping.")
    if isinstance(value, int) and value.bit_length() > _LONGEST_VALUE:
        raise ValueError("the number is too large.")
    text = plain_text(str(value))
    if len(text) > _LONGEST_VALUE:
        raise ValueError(f"the value is longer than {_LONGEST_VALUE} characters.")
    # An unset CI variable leaves a blank, which must not switch its rule off.
    if not text:
        raise ValueError("the value is missing.")
    return text


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, str) and plain_text(value) in ("null", "~"))


def plain_text(text: str) -> str:
    return clean_text(plain_characters(text).strip())
