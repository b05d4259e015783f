"""The lists and mappings of a policy."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import marshmallow as ma

from onnxray.text.schema import (
    Parsed,
    Section,
    is_null,
    parse_each,
    plain_text,
    reported_at,
    text_of,
)
from onnxray.text.typed_files import COMMA_HINT

NOTHING = (None, "", "~", "null")


class ValueOrList(Parsed):
    """A value that may also be typed as a flat list. `parse` then reads it as "[1,2]"."""

    def __init__(self, parse: Callable[[str], object]) -> None:
        def parse_either(value: object) -> object:
            return parse(
                f"[{','.join(map(text_of, value))}]" if isinstance(value, list | tuple) else text_of(value)
            )

        super().__init__(parse_either)


class ByName(Parsed):
    """A mapping from names of the author's choice. `parse_name` raises ValueError with the remedy."""

    def __init__(self, parse_name: Callable[[str], str], item: ma.fields.Field[Any], most: int) -> None:
        def parse(given: object) -> dict[str, object]:
            if not isinstance(given, Mapping):
                raise ValueError('expected lines of "name: value".')
            _check_count(given, most)
            parsed = {}
            for key, value in given.items():
                name = parse_name(plain_text(str(key)))
                if value in NOTHING and (":" in name or "=" in name):
                    raise ValueError(f'write "{name[:100]}" with a colon and a space after the name.')
                if value in NOTHING and name.isdigit():
                    raise ValueError(f'"{name[:100]}" is not a name. {COMMA_HINT}')
                with reported_at(name):
                    parsed[name] = item.deserialize("" if is_null(value) else value)
            return parsed

        super().__init__(parse)


class Entries(Parsed):
    """A list of sections. One section alone, or names between commas, will also do."""

    def __init__(self, section: Section, most: int = 2000) -> None:
        def parse(given: object) -> list[object]:
            entries = given.split(",") if isinstance(given, str) else given
            listed = entries if isinstance(entries, list | tuple) else [entries]
            _check_count(listed, most)
            return parse_each(listed, section.load)

        super().__init__(parse)


def _check_count(entries: Collection[object], most: int) -> None:
    if len(entries) > most:
        raise ValueError(f"there may be at most {most:,} entries.")
