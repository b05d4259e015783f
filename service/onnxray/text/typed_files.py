"""A YAML or JSON file that someone typed, as nested mappings, lists and text.

Every scalar stays text, since YAML's own typing would read the label 1.10 as 1.1 and 010 as 8.
"""

import codecs
import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

# What editors and web pages put in the place of plain characters.
_TYPOGRAPHY = str.maketrans(
    {"\u00a0": " ", "\u202f": " ", "\u2009": " ", "“": '"', "”": '"', "‘": "'", "’": "'"}
    | dict.fromkeys("\u200b\ufeff\x1a", "")
)
BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
COMMA_HINT = "A comma ends a value inside { }: write numbers as 1500000 or 1.5MB."


class DocumentError(ValueError):
    """The text is not YAML or JSON, or does not have the expected keys and values."""


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _without_repeats(self.construct_pairs(node, deep))


def load_document(source: bytes | str, max_bytes: int) -> object:
    if len(source) > max_bytes:
        raise DocumentError(f"The file may be at most {max_bytes // 1024} KiB. Is this the right one?")
    text = plain_characters(decode_text(source) if isinstance(source, bytes) else source)
    try:
        try:
            return json.loads(text, parse_float=str, parse_int=str, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError:
            return yaml.load(_as_yaml(text), _TextLoader)
    except yaml.MarkedYAMLError as error:
        raise DocumentError(_explain(error, text)) from None
    except yaml.YAMLError:
        raise DocumentError("The file holds control characters. Save it as plain UTF-8 text.") from None
    except RecursionError:
        raise DocumentError("The file is nested too deeply.") from None
    except DocumentError:
        raise
    except (ValueError, OverflowError):  # PyYAML hands escapes and directives to chr() and int() unchecked.
        raise DocumentError(
            "The file is not valid YAML or JSON: a \\U escape or a %YAML version is out of range."
        ) from None


def plain_characters(text: str) -> str:
    """Returns the text with plain quotes and spaces in place of typographic ones."""
    return text.translate(_TYPOGRAPHY)


def _as_yaml(text: str) -> str:
    if "\t" in text:
        text = re.sub(r"(?<![ \t])[ \t]+(?=\r|\n|\Z)", "", text)
    # To YAML a plain list of names is one long value, which a comment would end.
    bare = re.sub(r"#[^\r\n]*", "", text)
    return bare if re.fullmatch(r"(?:[\w\s.,;]|::)*", bare) else text


def decode_text(source: bytes) -> str:
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return source.decode("utf-16", "replace")
    # Every key and value is ASCII, so another encoding can differ only in comments and spaces.
    try:
        return source.decode()
    except UnicodeDecodeError:
        return source.decode("cp1252", "replace")


def _without_repeats(pairs: Iterable[tuple[object, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise DocumentError("A key of the file is a list or a mapping. Is a {{ variable }} left in it?")
        if key in mapping:
            remedy = COMMA_HINT if key[:1].isdigit() else "Merge the two."
            raise DocumentError(f'The file gives "{key[:100]}" twice in one place. {remedy}')
        mapping[key] = value
    return mapping


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
    problem = error.problem or "it cannot be read"
    if "'\\t'" in problem:
        problem = "there is a tab, and YAML takes only spaces"
    elif "'`'" in problem:
        problem = "there is a backtick. Remove the lines of a Markdown fence"
    elif re.search(r"^ */[/*]", text, re.MULTILINE):
        problem += ". A comment starts with #, not with //"
    elif "another document" in problem:
        problem = "a second document starts, and only one is read"
    return f"The file is not valid YAML or JSON{line}: {problem}."
